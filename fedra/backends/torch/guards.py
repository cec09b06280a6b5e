"""Checks the operands that ATen's kernels would trust, on a driver or a worker.

Some kernels read or write wherever an index or a shape tells them to, and on a GPU a bad index ends
the process. So each such op is called through a guard, which takes the op, the run and the
operands. `signatures` has made sure that those are of the right kinds and in the right places.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fedra.backends.eager.engine import Run
from fedra.errors import ExecutionError, InvalidValueError

Op = Callable[..., Any]

GUARDS: dict[str, Op] = {}

_OUT_OF_RANGE = "An index or a label is out of range."


def check(
    run: Run, condition: Any, message: str, error: type[ExecutionError] = InvalidValueError
) -> None:
    """Fails the run, now or at its end, unless a condition holds for every entry."""
    passed = condition.all() if condition.ndim else condition
    if run.puts_off_checks:
        run.put_off(passed, message, error)
    elif not passed:
        raise error(message)


def require(condition: object, what: str = "The shapes of an op's operands do not agree.") -> None:
    if not condition:
        raise ValueError(what)


def require_sizes(count: int, *vectors: Any) -> None:
    """Each of these, unless it is absent, must have that many entries."""
    require(all(x is None or x.numel() == count for x in vectors))


def _within(run: Run, index: torch.Tensor, least: int, size: int) -> torch.Tensor:
    """The same indices if they are from `least` up to `size`. The op must use what this gives."""
    require(index.dtype in (torch.int32, torch.int64), "Indices must be int64 or int32.")
    if not index.numel():
        return index
    require(size > 0, "An empty tensor is indexed.")
    if not run.puts_off_checks:
        lowest, highest = torch.aminmax(index)
        if lowest.item() < least or highest.item() >= size:
            raise InvalidValueError(_OUT_OF_RANGE)
        return index
    safe = index.clamp(least, size - 1)
    check(run, safe == index, _OUT_OF_RANGE)
    return safe


def _guard(*ops: str) -> Callable[[Op], Op]:
    def register(guard: Op) -> Op:
        GUARDS.update(dict.fromkeys(ops, guard))
        return guard

    return register


def _requiring(*ops: str) -> Callable[[Op], Op]:
    """Registers a function that only looks at the operands' shapes, and raises if they are bad."""

    def register(inspect: Op) -> Op:
        @_guard(*ops)
        def guard(op: Op, run: Run, *operands: Any, **keywords: Any) -> Any:
            inspect(*operands, **keywords)
            return op(*operands, **keywords)

        return inspect

    return register


@_guard("embedding.default")
def _embedding(op: Op, run: Run, table: Any, index: Any, *rest: Any) -> Any:
    return op(table, _within(run, index, 0, table.shape[0]), *rest)


@_guard("embedding_dense_backward.default")
def _embedding_backward(op: Op, run: Run, gradient: Any, index: Any, rows: int, *rest: Any) -> Any:
    require(gradient.ndim and gradient.shape[:-1] == index.shape)
    return op(gradient, _within(run, index, 0, rows), rows, *rest)


@_guard("gather.default", "index_add.default", "index_select.default")
@_guard("scatter.src", "scatter.value", "scatter_add.default", "scatter_reduce.two")
def _along_axis(op: Op, run: Run, x: Any, axis: int, index: Any, *rest: Any, **named: Any) -> Any:
    return op(x, axis, _within(run, index, 0, x.shape[axis] if x.ndim else 1), *rest, **named)


@_guard("index.Tensor", "index_put.default")
def _advanced_index(op: Op, run: Run, x: Any, indices: Sequence[Any], *rest: Any) -> Any:
    safe, axis = [], 0
    for index in indices:
        is_mask = index is not None and index.dtype == torch.bool
        size = x.shape[axis] if axis < x.ndim else 0
        safe.append(index if index is None or is_mask else _within(run, index, -size, size))
        axis += index.ndim if is_mask else 1
    require(any(index is not None for index in safe))
    return op(x, safe, *rest)


def _labels(
    run: Run, scores: Any, labels: Any, weights: Any, ignored: int, kernel_looks: bool = True
) -> torch.Tensor:
    """The labels to use. `kernel_looks` says whether the CPU's kernel refuses a bad one itself."""
    axis = min(1, scores.ndim - 1)
    require(labels.shape == scores.shape[:axis] + scores.shape[axis + 1 :])
    require(labels.dtype == torch.int64, "Labels must be int64.")
    require_sizes(scores.shape[axis], weights)
    if kernel_looks and labels.is_cpu and (run.is_recorded or not run.puts_off_checks):
        return labels
    is_ignored = labels == ignored
    safe = _within(run, labels.masked_fill(is_ignored, 0), 0, scores.shape[axis])
    return safe.masked_fill(is_ignored, ignored)


@_guard("nll_loss_forward.default", "nll_loss2d_forward.default")
def _loss(op: Op, run: Run, scores: Any, labels: Any, weights: Any, how: int, ignored: int) -> Any:
    labels = _labels(run, scores, labels, weights, ignored)
    return _with_bad_labels_named(op, scores, labels, weights, how, ignored)


@_guard("nll_loss_backward.default", "nll_loss2d_backward.default")
def _loss_backward(op: Op, run: Run, gradient: Any, scores: Any, labels: Any, *rest: Any) -> Any:
    weights, how, ignored, total = rest
    require(gradient.shape == (labels.shape if how == 0 else ()) and total.numel() == 1)
    # Of these kernels, only the one for the mean or the sum of some rows' losses surely looks.
    labels = _labels(run, scores, labels, weights, ignored, how != 0 and scores.ndim == 2)
    return _with_bad_labels_named(op, gradient, scores, labels, *rest)


def _with_bad_labels_named(op: Op, *operands: Any) -> Any:
    try:
        return op(*operands)
    except IndexError as error:
        raise InvalidValueError(_OUT_OF_RANGE, detail=str(error)) from None


@_guard("max_pool2d_with_indices.default")
def _max_pooling(op: Op, run: Run, x: Any, *settings: Any) -> Any:
    return op(_with_channels_last(x), *settings)


def _with_channels_last(x: Any) -> Any:
    """A CPU works on many channels at once, but only if they lie side by side in memory.

    The results of a convolution or a pooling are then laid out in that way too.
    """
    if not (x.is_cpu and x.ndim == 4 and x.dtype == torch.float32):
        return x
    # With one channel, only the strides that this gives say which layout is meant.
    return x.to(memory_format=torch.channels_last)


def _pooling_backward(axes: int) -> Op:
    def guard(op: Op, run: Run, gradient: Any, x: Any, *rest: Any) -> Any:
        *settings, index = rest
        require(x.ndim in (axes + 1, axes + 2) and gradient.shape[:-axes] == x.shape[:-axes])
        require(index.shape == gradient.shape and index.dtype == torch.int64)
        return op(gradient, x, *settings, _within(run, index, 0, math.prod(x.shape[-axes:])))

    return guard


_guard("max_pool2d_with_indices_backward.default")(_pooling_backward(2))
_guard("adaptive_max_pool2d_backward.default")(_pooling_backward(2))
_guard("max_pool3d_with_indices_backward.default")(_pooling_backward(3))


@_guard("div.Scalar_mode", "div.Tensor_mode", "floor_divide.default")
@_guard("fmod.Scalar", "fmod.Tensor", "remainder.Scalar", "remainder.Tensor")
def _division(op: Any, run: Run, x: Any, y: Any, **named: Any) -> Any:
    """Dividing an integer by zero, or the least one by -1, makes a processor trap."""
    dtype = torch.result_type(x, y)
    is_exact = not dtype.is_floating_point and named.get("rounding_mode", "floor") is not None
    if not is_exact or (isinstance(y, int) and 0 < y <= torch.iinfo(dtype).max):
        return op(x, y, **named)
    divisor = (y if isinstance(y, torch.Tensor) else x.new_full((), y, dtype=dtype)).to(dtype)
    is_valid = (divisor != 0) & ((divisor != -1) | (x.to(dtype) != torch.iinfo(dtype).min))
    check(run, is_valid, "An integer is divided by zero, or the quotient does not fit.")
    return op.overloadpacket(x, divisor.where(is_valid, 1), **named).to(dtype)


@_requiring("arange.start_step")
def _range(start: float, end: float, step: float = 1, dtype: Any = None) -> None:
    """To count whole numbers, the kernel divides integers, which can trap as well."""
    if dtype is None or not dtype.is_floating_point:
        require(abs(start) + abs(end) + abs(step) < 2**62, "A range is too large.")
        require(dtype is None or abs(step) >= 1, "A range of integers has a step of less than 1.")


@_requiring("_log_softmax_backward_data.default", "_softmax_backward_data.default")
def _softmax_backward(gradient: Any, output: Any, *_: Any) -> None:
    require(gradient.shape == output.shape)


@_requiring("_adaptive_avg_pool2d_backward.default")
def _adaptive_pooling_backward(gradient: Any, x: Any) -> None:
    require(x.ndim in (3, 4) and gradient.shape[:-2] == x.shape[:-2] and x.numel())


@_requiring("avg_pool2d_backward.default")
def _average_backward(gradient: Any, x: Any, *_: Any) -> None:
    require(gradient.ndim == x.ndim and gradient.shape[:-2] == x.shape[:-2])


@_requiring("avg_pool3d_backward.default")
def _average_3d_backward(gradient: Any, x: Any, *_: Any) -> None:
    require(gradient.ndim == x.ndim and gradient.shape[:-3] == x.shape[:-3])


@_requiring("native_layer_norm_backward.default")
def _layer_norm_backward(
    gradient: Any, x: Any, shape: Any, mean: Any, scale: Any, *rest: Any
) -> None:
    weight, bias, wanted = rest
    require((weight is not None or not wanted[1]) and (bias is not None or not wanted[2]))
    require(gradient.shape == x.shape and 0 < len(shape) <= x.ndim)
    require_sizes(math.prod(x.shape[: -len(shape)]), mean, scale)
    require(mean.is_contiguous() and scale.is_contiguous())


@_guard("native_batch_norm_backward.default")
def _batch_norm_backward(op: Op, run: Run, gradient: Any, x: Any, *rest: Any) -> Any:
    weight, running_mean, running_variance, mean, scale, is_training, *_ = rest
    used = (mean, scale) if is_training else (running_mean, running_variance)
    require(gradient.shape == x.shape and x.ndim > 1 and x.numel())
    require(all(each is not None and each.ndim == 1 for each in used))
    require_sizes(x.shape[1], weight, running_mean, running_variance, *used)
    return op(gradient, x, *map(contiguous, rest[:5]), *rest[5:])


def _require_groups(x: Any, rows: int, channels: int, positions: int, groups: int) -> None:
    require(x.shape[:2] == (rows, channels) and math.prod(x.shape[2:]) == positions)
    require(groups > 0 and channels % groups == 0 and x.numel())


@_guard("native_group_norm.default")
def _group_norm(op: Op, run: Run, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    _require_groups(x, *rest[:4])
    require_sizes(x.shape[1], weight, bias)
    return op(*map(contiguous, (x, weight, bias)), *rest)


@_guard("native_group_norm_backward.default")
def _group_norm_backward(op: Op, run: Run, *operands: Any) -> Any:
    gradient, x, mean, scale, weight, *rest = operands
    _require_groups(x, *rest[:4])
    require(gradient.shape == x.shape)
    require_sizes(x.shape[0] * rest[3], mean, scale)
    require_sizes(x.shape[1], weight)
    return op(*map(contiguous, operands[:5]), *rest)


def contiguous(x: Any) -> Any:
    """An operand, which may be absent, for a kernel that takes no notice of its strides."""
    return None if x is None else x.contiguous()


def _convolved_shape(x: Any, weight: Any, *settings: Any) -> tuple[int, ...]:
    strides, padding, dilations, is_transposed, extra, groups = settings
    axes = x.ndim - 2
    require(
        0 < axes == weight.ndim - 2
        and groups > 0
        and weight.numel()
        and weight.shape[0] % groups == 0
    )
    require(x.shape[1] == (weight.shape[0] if is_transposed else weight.shape[1] * groups))
    per_axis = [
        each * axes if len(each) == 1 else each for each in (strides, padding, dilations, extra)
    ]
    sizes = []
    for size, width, stride, pad, dilation, more in zip(
        x.shape[2:], weight.shape[2:], *per_axis, strict=True
    ):
        require(
            0 < stride < 2**16 and 0 < dilation < 2**16 and 0 <= pad < 2**16 and 0 <= more < 2**16
        )
        reach = dilation * (width - 1) + 1
        if is_transposed:
            sizes.append((size - 1) * stride - 2 * pad + reach + more)
        else:
            sizes.append((size + 2 * pad - reach) // stride + 1)
    require(min(sizes) > 0)
    return x.shape[0], weight.shape[1] * groups if is_transposed else weight.shape[0], *sizes


@_guard("convolution.default")
def _convolution(op: Op, run: Run, x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    require_sizes(_convolved_shape(x, weight, *settings)[1], bias)
    return op(_with_channels_last(x), weight, bias, *settings)


@_guard("convolution_backward.default")
def _convolution_backward(op: Op, run: Run, gradient: Any, x: Any, weight: Any, *rest: Any) -> Any:
    require(gradient.shape == _convolved_shape(x, weight, *rest[1:-1]))
    return op(gradient, _with_channels_last(x), weight, *rest)


@_requiring("unfold_backward.default")
def _unfold_backward(gradient: Any, shape: Any, axis: int, size: int, step: int) -> None:
    require(gradient.shape == torch.empty(shape, device="meta").unfold(axis, size, step).shape)


def _padded_shape(x: Any, padding: Sequence[int]) -> list[int]:
    shape = list(x.shape)
    for axis, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        require(shape[-axis] + min(before, 0) + min(after, 0) > 0, "Padding crops a whole axis.")
        shape[-axis] += before + after
    return shape


@_requiring("reflection_pad1d.default", "reflection_pad2d.default")
@_requiring("replication_pad1d.default", "replication_pad2d.default")
def _padding(x: Any, padding: Sequence[int]) -> None:
    _padded_shape(x, padding)


@_requiring("reflection_pad1d_backward.default", "reflection_pad2d_backward.default")
@_requiring("replication_pad1d_backward.default", "replication_pad2d_backward.default")
def _padding_backward(gradient: Any, x: Any, padding: Sequence[int]) -> None:
    require(x.ndim - len(padding) // 2 in (1, 2))
    require(list(gradient.shape) == _padded_shape(x, padding))


def _require_scales(before: Sequence[int], after: Sequence[int], settings: Sequence[Any]) -> None:
    """Kernels find their entries by the scales, so those must be what gave the new sizes."""
    scales = settings[1:] if settings and isinstance(settings[0], bool) else settings
    for old, new, scale in zip(before[2:], after, scales, strict=False):
        require(
            scale is None or abs(old * scale - new) <= 1 <= 2 * old * scale, "A scale is wrong."
        )


@_requiring("upsample_bilinear2d.default", "upsample_linear1d.default")
@_requiring("upsample_nearest1d.default", "upsample_nearest2d.default")
def _upsampling(x: Any, sizes: Sequence[int], *settings: Any) -> None:
    _require_scales(x.shape, sizes, settings)


@_requiring("upsample_bilinear2d_backward.default", "upsample_linear1d_backward.default")
@_requiring("upsample_nearest1d_backward.default", "upsample_nearest2d_backward.default")
def _upsampling_backward(_: Any, sizes: Sequence[int], shape: Any, *settings: Any) -> None:
    _require_scales(shape, sizes, settings)


@_guard("diagonal_scatter.default", "select_scatter.default", "median.dim")
def _without_overlap(op: Op, run: Run, x: Any, *rest: Any) -> Any:
    """If `x` overlapped itself, so would a scatter's result, and a median would read beyond it."""
    return op(x.contiguous(), *rest)


@_guard("slice_scatter.default")
def _slice_scatter(op: Op, run: Run, x: Any, part: Any, axis: int = 0, *bounds: Any) -> Any:
    """For a group of clients, PyTorch takes neither a negative bound nor one beyond the end."""
    start, stop, step = (*bounds, None, None, None)[:3]
    start, stop, step = slice(start, stop, step).indices(x.shape[axis])
    return _without_overlap(op, run, x, part, axis, start, max(start, stop), step)
