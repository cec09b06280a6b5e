"""Functions of PyTorch that the driver must see whole, before they are broken into ATen's ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from fedra.backends.torch.own_ops import GATES
from fedra.errors import TypeCheckError
from fedra.language.torch_capture.recorder import NeedsFixedSizesError, Recorder

_RECURRENT = {getattr(torch, kind): kind for kind in GATES}


class Rewrites(TorchFunctionMode):
    """A function mode that records a recurrent layer as one op, and a few functions as others."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _RECURRENT:
            return self._recurrent(_RECURRENT[function], *args)
        function = _REWRITES.get(function, function)
        try:
            return function(*args, **(kwargs or {}))
        except NeedsFixedSizesError:
            # PyTorch has a slower version in Python of most such functions.
            with enable_python_dispatcher():
                return function(*args, **(kwargs or {}))

    def _recurrent(self, kind: str, steps: Any, state: Any, weights: Any, *settings: Any) -> Any:
        if not isinstance(settings[0], bool):
            raise TypeCheckError(
                "The code runs a recurrent layer on a packed sequence, whose shapes depend on the "
                "data. Run it on the padded one, and pick each row's last step with gather."
            )
        has_biases, layers, dropout, is_training, is_bidirectional, has_rows_first = settings
        states = state if kind == "lstm" else [state]
        directions, count = 1 + is_bidirectional, len(weights) // layers
        steps, last_states = steps.transpose(0, 1) if has_rows_first else steps, []
        for layer in range(layers):
            if layer:
                steps = torch.dropout(steps, dropout, is_training)
            own = [x[layer * directions : (layer + 1) * directions] for x in states]
            inputs = steps, *own, *weights[layer * count : (layer + 1) * count]
            needed = [torch.is_grad_enabled() and x.requires_grad for x in inputs]
            steps, *last = _Layer.apply(self._recorder, kind, has_biases, needed, *inputs)
            last_states.append(last)
        outputs = steps.transpose(0, 1) if has_rows_first else steps
        return outputs, *map(torch.cat, zip(*last_states, strict=True))


class _Layer(torch.autograd.Function):
    """One recurrent layer. Its forward and backward passes only add their nodes to the graph."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        recorder, kind, has_biases, needed, *inputs = arguments
        steps, states = inputs[0], inputs[1 : 3 if kind == "lstm" else 2]
        width = states[0].shape[0] * states[0].shape[2]
        outputs = [steps.new_zeros((*steps.shape[:2], width)), *map(torch.zeros_like, states)]
        node = kind, inputs, has_biases, needed
        *values, pullback = recorder.add_node("fedra.recurrent_layer", node, len(outputs) + 1)
        context.recorded = recorder, pullback, inputs, needed
        return tuple(map(recorder.bind, outputs, values))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Sequence[torch.Tensor | None]:
        recorder, pullback, inputs, needed = context.recorded
        values = recorder.add_node("fedra.pull_back", (pullback, gradients), len(inputs))
        found = [
            recorder.bind(torch.zeros_like(x), value) if is_needed else None
            for x, value, is_needed in zip(inputs, values, needed, strict=True)
        ]
        return None, None, None, None, *found


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """On fake tensors, PyTorch's own would give zeros for a label that is out of range."""
    if num_classes < 0:
        raise TypeCheckError("one_hot cannot count the classes from the data. Give num_classes.")
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter(-1, tensor[..., None], 1)


def _weight_norm(direction: torch.Tensor, length: torch.Tensor, axis: int = 0) -> torch.Tensor:
    others = [other for other in range(direction.ndim) if other != axis]
    return direction * (length / direction.square().sum(others, keepdim=axis >= 0).sqrt())


def _lstm_cell(x: torch.Tensor, state: Any, *weights: Any) -> tuple[torch.Tensor, torch.Tensor]:
    hidden, cell = state
    admitted, kept, update, shown = torch.add(*_gate_inputs(x, hidden, *weights)).chunk(4, 1)
    cell = kept.sigmoid() * cell + admitted.sigmoid() * update.tanh()
    return shown.sigmoid() * cell.tanh(), cell


def _gru_cell(x: torch.Tensor, hidden: torch.Tensor, *weights: Any) -> torch.Tensor:
    new, old = (part.chunk(3, 1) for part in _gate_inputs(x, hidden, *weights))
    reset, kept = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    return torch.lerp((new[2] + reset * old[2]).tanh(), hidden, kept)


def _gate_inputs(x: torch.Tensor, hidden: torch.Tensor, *weights: Any) -> tuple[Any, Any]:
    return linear(x, *weights[::2]), linear(hidden, *weights[1::2])


def _embedding_bag(bags: torch.Tensor, table: torch.Tensor, **options: Any) -> torch.Tensor:
    is_plain = all(options[name] is None for name in ("offsets", "padding_idx", "max_norm"))
    if not is_plain or options["scale_grad_by_freq"] or options["mode"] == "max":
        raise TypeCheckError(
            "An EmbeddingBag must sum or average a matrix of indices, with no other option. "
            "Use an Embedding, and pool its rows yourself."
        )
    rows, weights = torch.nn.functional.embedding(bags, table), options["per_sample_weights"]
    rows = rows if weights is None else rows * weights[..., None]
    return rows.sum(1) if options["mode"] == "sum" else rows.mean(1)


def _bilinear(x: torch.Tensor, y: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> Any:
    product = (torch.tensordot(x, weight, ([-1], [1])) * y[..., None, :]).sum(-1)
    return product if bias is None else product + bias


def _distances(x: torch.Tensor, y: torch.Tensor, p: float = 2.0, **_: Any) -> torch.Tensor:
    return torch.linalg.vector_norm(x[..., :, None, :] - y[..., None, :, :], p, -1)


_REWRITES: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.one_hot: _one_hot,
    torch.nn.functional.embedding_bag: _embedding_bag,
    torch.nn.functional.hardshrink: lambda x, lambd=0.5: x.masked_fill(x.abs() <= lambd, 0),
    torch.nn.functional.softshrink: lambda x, lambd=0.5: x - x.clamp(-lambd, lambd),
    torch.bilinear: _bilinear,
    torch.cdist: _distances,
    torch._weight_norm: _weight_norm,
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
    torch.rnn_tanh_cell: lambda *operands: torch.add(*_gate_inputs(*operands)).tanh(),
    torch.rnn_relu_cell: lambda *operands: torch.add(*_gate_inputs(*operands)).relu(),
}
