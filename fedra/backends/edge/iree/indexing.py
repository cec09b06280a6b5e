"""Keeps IREE's gathers and scatters inside their tensors, on a driver or a worker.

StableHLO says that a gather clamps an index that is out of range, and that a scatter drops it. JAX
and `tf.math.unsorted_segment_sum` rely on that. IREE would read or write other memory instead.
"""

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from fedra.backends import mlir
from fedra.backends.mlir_text import dimension_numbers


def _new_context() -> Any:
    context = ir.Context()
    context.allow_unregistered_dialects = True
    return context


BUILDER = mlir.Builder(ir, _new_context)


def kept_in_bounds(module: str) -> str:
    if "stablehlo.gather" not in module and "stablehlo.scatter" not in module:
        return module
    return BUILDER.edited(module, _rewrite_all)


def _rewrite_all(root: Any) -> None:
    for name, rewrite in (("gather", _clamp_gather), ("scatter", _divert_scatter)):
        for op in list(mlir.operations_named(root, f"stablehlo.{name}")):
            with ir.InsertionPoint(op):
                rewrite(op)


def _clamp_gather(gather: Any) -> None:
    source, indices = gather.operands
    numbers = dimension_numbers(gather.attributes["dimension_numbers"])
    window = list(gather.attributes["slice_sizes"])
    if axes := numbers.get("start_index_map"):
        last = [source.type.shape[axis] - window[axis] for axis in axes]
        gather.operands[1] = _clamped(_widened(indices), last, numbers)


def _divert_scatter(scatter: Any) -> None:
    """Sends the updates that are out of range to a margin, which is cut off afterwards."""
    count = len(scatter.results)
    operands = list(scatter.operands)
    targets, indices, updates = operands[:count], operands[count], operands[count + 1]
    numbers = dimension_numbers(scatter.attributes["scatter_dimension_numbers"])
    if not (axes := numbers.get("scatter_dims_to_operand_dims")):
        return
    shape = targets[0].type.shape
    single = [*numbers.get("inserted_window_dims", ()), *numbers.get("input_batching_dims", ())]
    sizes = (updates.type.shape[axis] for axis in numbers.get("update_window_dims", ()))
    window = [1 if axis in single else next(sizes) for axis in range(len(shape))]
    margin = [window[axis] if axis in axes else 0 for axis in range(len(shape))]

    indices = _widened(indices)
    clamped = _clamped(indices, [shape[axis] - window[axis] for axis in axes], numbers)
    spare = _for_each_index(indices, [shape[axis] for axis in axes], numbers)
    fits = BUILDER.equal(indices, clamped)
    scatter.operands[count] = BUILDER.op("select", indices.type, fits, indices, spare)
    for promise in ("indices_are_sorted", "unique_indices"):
        scatter.attributes[promise] = ir.BoolAttr.get(False)

    zeros, ones = mlir.array([0] * len(shape)), mlir.array([1] * len(shape))
    for position, (target, result) in enumerate(zip(targets, scatter.results, strict=True)):
        element = target.type.element_type
        wider = BUILDER.tensor([a + b for a, b in zip(shape, margin, strict=True)], element)
        zero = BUILDER.constant(BUILDER.tensor([], "i32"), 0)
        zero = BUILDER.op("convert", BUILDER.tensor([], element), zero)
        padding = {"edge_padding_low": zeros, "edge_padding_high": mlir.array(margin)}
        scatter.operands[position] = BUILDER.op(
            "pad", wider, target, zero, interior_padding=zeros, **padding
        )
        result.set_type(wider)
        bounds = {"start_indices": zeros, "limit_indices": mlir.array(shape), "strides": ones}
        cut = BUILDER.op("slice", target.type, result, **bounds)
        cut.owner.move_after(scatter)
        result.replace_all_uses_except(cut, cut.owner.operation)


def _widened(indices: Any) -> Any:
    return BUILDER.op("convert", BUILDER.tensor(indices.type.shape, "i64"), indices)


def _clamped(indices: Any, last: Sequence[int], numbers: dict[str, list[int]]) -> Any:
    highest = _for_each_index(indices, last, numbers)
    return BUILDER.op("clamp", indices.type, BUILDER.constant(indices.type, 0), indices, highest)


def _for_each_index(indices: Any, index: Sequence[int], numbers: dict[str, list[int]]) -> Any:
    """A tensor like `indices`, in which every index is the given one."""
    if len(index) == 1:
        return BUILDER.constant(indices.type, index[0])
    vector = BUILDER.constant(BUILDER.tensor([len(index)], "i64"), list(index))
    along = mlir.array(numbers.get("index_vector_dim", [0]))
    return BUILDER.op("broadcast_in_dim", indices.type, vector, broadcast_dimensions=along)
