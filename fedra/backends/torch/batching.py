"""Runs an op of a PyTorch leaf for a group of clients at once, on a driver or a worker.

A *batched* operand has one more axis in front, with an entry for each client. Each rule takes the
function that runs the op for one client, the run, the operands, and which of those are batched.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch._C import _functorch
from torch._functorch.vmap import lazy_load_decompositions

from fedra.backends.eager.engine import Run
from fedra.backends.torch import guards, signatures
from fedra.backends.torch.devices import dtype_of
from fedra.formats.aten.graphs import Node

Play = Callable[..., Sequence[Any]]
Rule = Callable[[Play, Run, Sequence[Any], Sequence[bool]], Sequence[Any]]

_SOFTMAXES = (
    "_softmax.default",
    "_softmax_backward_data.default",
    "_log_softmax.default",
    "_log_softmax_backward_data.default",
)
# The float32 numbers that fit in the widest register of a processor.
_VECTOR_WIDTH = 16
# ATen's numbers for what is made of the losses of a batch's rows.
_EACH, _MEAN, _SUM = range(3)


def rule_for(call: Node) -> Rule:
    if call.op in _SOFTMAXES and not call.keywords:
        return functools.partial(_softmax, call)
    if call.op in _LOSSES and not call.keywords:
        return functools.partial(_LOSSES[call.op], call)
    return _RULES.get(call.op, _by_vmap)


def _by_vmap(play: Play, run: Run, operands: Sequence[Any], are_batched: Sequence[bool]) -> Any:
    """This uses the steps inside `torch.vmap`, whose own Python takes longer than most ops do."""
    count = len(operands[are_batched.index(True)])
    guards.require(all(len(x) == count for x in itertools.compress(operands, are_batched)))
    inner = Run(run.cancellation, puts_off_checks=True)  # Nothing in there can look at a check.
    lazy_load_decompositions()
    level = _functorch._vmap_increment_nesting(count, "error")
    try:
        pairs = zip(operands, are_batched, strict=True)
        own = play(inner, *(_functorch._add_batch_dim(x, 0, level) if b else x for x, b in pairs))
        passed, *results = (
            None if x is None else _functorch._remove_batch_dim(x, level, count, 0)
            for x in (inner.passed, *own)
        )
    finally:
        _functorch._vmap_decrement_nesting()
    if passed is not None:
        guards.check(run, passed, "A check failed.")
    return results


def _softmax(
    call: Node, play: Play, run: Run, operands: Sequence[Any], are_batched: Sequence[bool]
) -> Any:
    """The kernel is slow over a last axis that does not fill a vector, so that axis goes first."""
    (*_, axis, setting), x = call.arguments, operands[0]
    is_last = all(are_batched) and x.ndim > 1 and axis in (-1, x.ndim - 2)
    if not (is_last and x.is_cpu and x.shape[-1] < _VECTOR_WIDTH):
        return _by_vmap(play, run, operands, are_batched)
    guards.require(all(each.shape == x.shape for each in operands))
    moved = (each.movedim(-1, 0) for each in operands)
    setting = setting if isinstance(setting, bool) else dtype_of(setting)
    return [signatures.overload_of(call.op)(*moved, 0, setting).movedim(0, -1)]


def _loss(
    call: Node, play: Play, run: Run, operands: Sequence[Any], are_batched: Sequence[bool]
) -> Any:
    """The kernel gets the rows of all the clients. Within `vmap`, twenty ops would stand for it."""
    _, _, class_weights, how, ignored = call.arguments
    if not (all(are_batched) and _is_plain_loss(operands[0], class_weights, how, ignored)):
        return _by_vmap(play, run, operands, are_batched)
    scores, labels = operands
    guards.require(labels.shape == scores.shape[:2])
    losses, _ = _guarded(call, run, scores.flatten(0, 1), labels.flatten(), None, _EACH, ignored)
    counts = (labels != ignored).sum(1, dtype=scores.dtype)
    sums = losses.view(labels.shape).sum(1)
    return sums / counts if how == _MEAN else sums, counts


def _loss_gradient(
    call: Node, play: Play, run: Run, operands: Sequence[Any], are_batched: Sequence[bool]
) -> Any:
    *_, class_weights, how, ignored, _ = call.arguments
    if not (all(are_batched[1:]) and _is_plain_loss(operands[1], class_weights, how, ignored)):
        return _by_vmap(play, run, operands, are_batched)
    gradient, scores, labels, counts = operands
    guards.require(labels.shape == scores.shape[:2] and counts.shape == labels.shape[:1])
    guards.require(gradient.shape == (counts.shape if are_batched[0] else ()))
    shares = gradient / counts if how == _MEAN else gradient
    of_rows = (x.flatten(0, 1) for x in (shares[..., None].expand(labels.shape), scores, labels))
    return [_guarded(call, run, *of_rows, None, _EACH, ignored, counts[0]).view(scores.shape)]


def _is_plain_loss(scores: Any, class_weights: Any, how: Any, ignored: Any) -> bool:
    """Whether a loss is the mean or the sum over a batch, and weighs all classes alike."""
    is_plain = class_weights is None and how in (_MEAN, _SUM) and type(ignored) is int
    return is_plain and scores.ndim == 3


def _guarded(call: Node, run: Run, *operands: Any) -> Any:
    return guards.GUARDS[call.op](signatures.overload_of(call.op), run, *operands)


def _entrywise(play: Play, run: Run, operands: Sequence[Any], are_batched: Sequence[bool]) -> Any:
    """For an op on tensors of one shape, which `vmap` would run for each client, with a warning."""
    guards.require(len({x.shape[own:] for x, own in zip(operands, are_batched, strict=True)}) == 1)
    shape = operands[are_batched.index(True)].shape
    return play(run, *(x.expand(shape) for x in operands))


def _fill(play: Play, run: Run, operands: Sequence[Any], are_batched: Sequence[bool]) -> Any:
    """`vmap` has no rule for filling with a tensor, but has one for choosing between two."""

    def choose(_: Run, x: Any, mask: Any, value: Any) -> list[Any]:
        guards.require(value.ndim == 0)
        return [value.where(mask, x)]

    needs_cast = operands[0].dtype != operands[2].dtype  # The op refuses a value that overflows.
    return _by_vmap(play if needs_cast else choose, run, operands, are_batched)


def _size(play: Play, run: Run, operands: Sequence[Any], are_batched: Sequence[bool]) -> Any:
    x, *rest = operands
    return play(run, x[0], *rest)


def _check(play: Play, run: Run, operands: Sequence[Any], are_batched: Sequence[bool]) -> Any:
    return play(run, *operands)


def _attention(play: Play, run: Run, operands: Sequence[Any], are_batched: Sequence[bool]) -> Any:
    """The kernel treats each row by itself, so it gets the rows of all the clients."""
    count = len(operands[are_batched.index(True)])
    stacks = [x if own else x[None] for x, own in zip(operands, are_batched, strict=True)]
    guards.require(all(x.ndim == 5 and x.shape[1] == stacks[0].shape[1] for x in stacks[:3]))
    # A mask may have fewer axes.
    stacks = [x.reshape(len(x), *[1] * (5 - x.ndim), *x.shape[1:]) for x in stacks]
    rows = (x.expand(count, stacks[0].shape[1], -1, -1, -1).flatten(0, 1) for x in stacks)
    attended, pullback = play(run, *rows)
    return attended.unflatten(0, (count, -1)), pullback


def _pull_back(play: Play, run: Run, operands: Sequence[Any], are_batched: Sequence[bool]) -> Any:
    pullback, gradient = operands
    guards.require(all(are_batched))
    found = play(run, pullback, gradient.flatten(0, 1))
    return [None if x is None else x.unflatten(0, (len(gradient), -1)) for x in found]


_LOSSES = {"nll_loss_forward.default": _loss, "nll_loss_backward.default": _loss_gradient}
_RULES: dict[str, Rule] = {
    "masked_fill.Tensor": _fill,
    "mish_backward.default": _entrywise,
    "size.of": _size,
    "fedra.check": _check,
    "fedra.attention": _attention,
    "fedra.pull_back": _pull_back,
}
