"""Turns a loss and metrics of a module's output into a function of a batch, on the driver."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fedra.errors import MetricError, TypeCheckError
from fedra.learning.csv_log import require_distinct
from fedra.types import containers

BatchLoss = Callable[[torch.nn.Module, Any], Any]
Metric = Callable[[Any, Any], torch.Tensor]


def to_batch_loss(loss: Metric | None, metrics: Any, batch_loss: BatchLoss | None) -> BatchLoss:
    if batch_loss is not None:
        if loss is not None or metrics is not None:
            raise TypeError(
                "batch_loss gives the loss and the metrics. Leave out loss and metrics."
            )
        return batch_loss
    if not callable(loss) or isinstance(loss, type):
        raise TypeError(
            "A PyTorch module needs a function as its loss, such as loss=F.cross_entropy or "
            f"loss=nn.MSELoss(), but got {loss!r:.80}. Or give from_torch a batch_loss."
        )
    named = _by_name(metrics)

    def loss_and_metrics(module: torch.nn.Module, batch: Any) -> Any:
        x, y = _inputs_and_targets(batch)
        if isinstance(x, Mapping):
            output = module(**x)
        else:
            output = module(*x) if isinstance(x, tuple | list) else module(x)
        value = loss(output, y)
        with torch.no_grad():
            return value, {name: metric(output, y) for name, metric in named.items()}, output

    return loss_and_metrics


def _inputs_and_targets(batch: Any) -> tuple[Any, Any]:
    fields = containers.fields_of(batch) or []
    names = [name for name, _ in fields]
    if names not in ([None, None], ["x", "y"], ["y", "x"]):
        raise TypeCheckError(
            "With loss=, a PyTorch module needs batches of (x, y). Choose the columns with "
            ".select(x=..., y=...), or for other batches give from_torch a batch_loss."
        )
    x, y = (value for _, value in fields[:: -1 if names[0] == "y" else 1])
    is_small_label = isinstance(y, torch.Tensor) and y.dtype == torch.uint8
    return x, y.long() if is_small_label else y


def _by_name(metrics: Any) -> dict[str, Metric]:
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        listed = metrics if isinstance(metrics, list | tuple) else [metrics] if metrics else []
        pairs = [
            (x if isinstance(x, str) else getattr(x, "__name__", type(x).__name__), x)
            for x in listed
        ]
    require_distinct(name for name, _ in pairs)
    return {name: _to_metric(metric) for name, metric in pairs}


def _to_metric(metric: Any) -> Metric:
    if isinstance(metric, str) and metric in _NAMED:
        return _NAMED[metric]
    if not callable(metric) or hasattr(metric, "compute"):
        raise MetricError(
            f"{metric!r:.80} is not a metric that clients can add up. Use one of "
            f"{', '.join(_NAMED)}, or a function of the output and the targets that gives a mean "
            "over the batch's rows."
        )
    return metric


def _accuracy(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """For scores with the classes along axis 1, as `cross_entropy` takes them."""
    if output.ndim < 2 or output.shape[1] < 2:
        raise MetricError(
            "accuracy needs a score for each class. For a single logit, pass "
            'metrics={"accuracy": lambda output, y: ((output > 0) == (y > 0.5)).float().mean()}.'
        )
    labels = y.argmax(1) if y.ndim == output.ndim else y
    torch._assert_async(
        (labels >= 0).all(), "accuracy cannot leave out negative labels. Write it as a function."
    )
    return (output.argmax(1) == labels).double().mean()


def _errors(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """The shapes must agree but for a last axis of 1, since broadcasting would pair all rows."""
    if output.shape[1:].numel() != y.shape[1:].numel():
        raise MetricError("mae and mse need an output with the shape of the targets.")
    return output.double() - y.reshape(output.shape)


_NAMED: dict[str, Metric] = {
    "accuracy": _accuracy,
    "mae": lambda output, y: _errors(output, y).abs().mean(),
    "mse": lambda output, y: _errors(output, y).square().mean(),
}
