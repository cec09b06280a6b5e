"""Runs a PyTorch module as a pure function of its weights and a batch, for the driver to trace."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fedra.aggregators.tensors import flatten, map_tensors
from fedra.errors import TypeCheckError
from fedra.formats.aten import graphs
from fedra.ir.leaf import Leaf
from fedra.language import torch_leaves
from fedra.language.computation import Computation, PolymorphicComputation
from fedra.language.front_ends import TORCH
from fedra.language.python_draws import warn_of_python_draws
from fedra.language.torch_capture import draws
from fedra.learning.mean_metrics import Counted, MeanMetrics, Scored, to_scored
from fedra.learning.model import Descent, Forward, Weights, example_of, map_weights
from fedra.learning.penalties import Penalty
from fedra.learning.torch.losses import BatchLoss
from fedra.learning.torch.stand_in import StandIn
from fedra.types import Type, torch_tensors

# The seed and the number of the batch come before the weights among a leaf's inputs.
_FIRST_WEIGHT = 2


class TorchObjective(MeanMetrics):
    """The objective of a `TorchModel`."""

    framework = TORCH

    def __init__(
        self,
        module: torch.nn.Module,
        names: Weights,
        tensors: Weights,
        batch_loss: BatchLoss,
        batch: Type,
    ) -> None:
        self._stand_in, self._batch_loss = StandIn(module, flatten(names)), batch_loss
        self._tensors = tensors
        self.weight_count = sum(x.numel() for x in flatten(tensors))
        floats = {x.dtype for x in module.parameters() if x.is_floating_point()}
        # Data for a module that is all in 16 bits arrives as float32.
        self._float_dtype = floats.pop() if len(floats) == 1 else None
        self._leaves: dict[Penalty | None, Computation] = {}
        example = map_tensors(torch_leaves.from_numpy, example_of(batch))
        with warn_of_python_draws(module, "To draw anew each time, use torch.rand."):
            changed = self._stand_in.changed_by(
                self._initial(), functools.partial(self._loss, example)
            )
        self._changed, first = changed, len(names.trainable)
        self.moving = tuple(position - first for position in changed if position >= first)
        self.assigned = tuple(position for position in changed if position < first)
        self._find_metrics(batch, any(x.dtype.itemsize == 2 for x in module.parameters()))

    def training_leaf(self, penalty: Penalty | None) -> Computation:
        def differentiate(
            seed: Any, number: Any, weights: Any, batch: Any, values: Any, scale: Any, factor: Any
        ) -> Descent:
            trainable = tuple(weight.detach().requires_grad_() for weight in weights.trainable)
            current = Weights(trainable, weights.non_trainable)
            with draws.seeded(seed, number):
                references = [self._outputs(x, batch) for x in self.references_of(penalty, weights)]
                with self._stand_in.with_weights(current, True) as module:
                    loss, metrics, outputs = self._loss(batch, module)
                    total = loss
                    if penalty is not None:
                        rows = map_tensors(self._as_taken, batch)
                        total = loss + penalty(trainable, rows, outputs, references).to(loss.dtype)
                    # The module keeps its weights until now, since checkpointing runs parts again.
                    gradients = _gradients(total, trainable)
                    after = [x.detach() for x in self._stand_in.weights()]
            moving = tuple(after[len(trainable) + position] for position in self.moving)
            assigned = tuple(after[position] for position in self.assigned)
            return Descent(
                Forward(loss.detach(), moving, self._in_order(metrics), assigned), gradients
            )

        if penalty is not None:
            return self._as_leaf(differentiate)
        return self._leaves.setdefault(None, self._as_leaf(differentiate))

    def scoring_leaf(self) -> Computation:
        def score_batch(seed: Any, number: Any, weights: Any, batch: Any, values: Any) -> Forward:
            with draws.seeded(seed, number), self._stand_in.with_weights(weights, False) as module:
                loss, metrics, _ = self._loss(batch, module)
            return Forward(loss.detach(), (), self._in_order(metrics))

        return self._as_leaf(score_batch)

    def draws_in(self, scoring: Computation) -> bool:
        assert isinstance(scoring.definition, Leaf)
        nodes = graphs.runnable(scoring.definition).graph.nodes
        return any(graphs.Reference(0) in node.references for node in nodes)

    def _as_leaf(self, function: Callable[..., Any]) -> Computation:
        examples = dict(enumerate(flatten(self._initial()), _FIRST_WEIGHT))
        tracer = functools.partial(torch_leaves.trace_leaf, examples=examples, is_for_batches=True)
        return PolymorphicComputation(function, tracer)

    def _initial(self) -> Weights:
        return map_weights(lambda x: x.detach().cpu(), self._tensors)

    def _try_batch(self, batch: Any, draw: int, training: bool) -> tuple[Any, Mapping[str, Any]]:
        weights = self._stand_in.with_copies(self._initial(), self._changed)
        with (
            torch.random.fork_rng(devices=[]),
            self._stand_in.with_weights(weights, training) as module,
        ):
            torch.default_generator.manual_seed(draw)
            loss, metrics, _ = self._loss(map_tensors(torch_leaves.from_numpy, batch), module)
        return torch_tensors.to_numpy(loss), {
            k: map_tensors(torch_tensors.to_numpy, x) for k, x in metrics.items()
        }

    def _outputs(self, weights: Weights, batch: Any) -> Any:
        with torch.no_grad(), self._stand_in.with_weights(weights, False) as module:
            return self._loss(batch, module).outputs

    def _loss(self, batch: Any, module: torch.nn.Module) -> Scored:
        """Unless the user's function gives outputs, they are those of the module's first call."""
        calls: list[Any] = []
        with module.register_forward_hook(lambda _module, _inputs, output: calls.append(output)):
            result = self._batch_loss(module, map_tensors(self._as_taken, batch))
        loss, metrics, outputs = to_scored(result, lambda x: torch.is_tensor(x) and not x.ndim)
        metrics = {name: _detached(name, metric) for name, metric in metrics.items()}
        is_given = not isinstance(outputs, tuple) or bool(outputs)
        return Scored(loss, metrics, outputs if is_given else next(iter(calls), ()))

    def _as_taken(self, column: torch.Tensor) -> torch.Tensor:
        """A column in the dtype that PyTorch's layers and losses take."""
        if column.is_floating_point():
            return column.to(self._float_dtype or column.dtype)
        return column if column.dtype in (torch.bool, torch.uint8) else column.long()


def _detached(name: str, metric: Any) -> Any:
    if isinstance(metric, Counted):
        count = metric.number
        count = count if torch.is_tensor(count) else torch.full((), count, dtype=torch.float64)
        return Counted(_detached(name, metric.mean), count.detach())
    if not torch.is_tensor(metric):
        raise TypeCheckError(f"The metric {name!r} must be a tensor. Leave out .item().")
    return metric.detach()


def _gradients(loss: torch.Tensor, trainable: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    found = torch.autograd.grad(loss, trainable, allow_unused=True) if loss.requires_grad else ()
    if all(gradient is None for gradient in found):
        raise TypeCheckError(
            "The loss does not depend on the module's trainable parameters. Compute it with the "
            "module that your function is given, and do not detach it."
        )
    return tuple(() if gradient is None else gradient for gradient in found)
