"""Keeps IREE's gathers and scatters inside their tensors.

StableHLO says that a gather clamps an index that is out of range, and that a scatter drops it. JAX
and `tf.math.unsorted_segment_sum` rely on that. IREE would read or write other memory instead.
"""

import re
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from fedra.backends import mlir

_build = mlir.Builder(ir)


def kept_in_bounds(module: str) -> str:
    if "stablehlo.gather" not in module and "stablehlo.scatter" not in module:
        return module
    with ir.Context() as context, ir.Location.unknown():
        context.allow_unregistered_dialects = True
        parsed = ir.Module.parse(module)
        for name, rewrite in (("gather", _clamp_gather), ("scatter", _divert_scatter)):
            for op in list(mlir.operations_named(parsed.operation, f"stablehlo.{name}")):
                with ir.InsertionPoint(op):
                    rewrite(op)
        return str(parsed)


def _clamp_gather(gather: Any) -> None:
    source, indices = gather.operands
    numbers = _dimension_numbers(gather.attributes["dimension_numbers"])
    window = list(gather.attributes["slice_sizes"])
    if axes := numbers.get("start_index_map"):
        last = [source.type.shape[axis] - window[axis] for axis in axes]
        gather.operands[1] = _clamped(_widened(indices), last, numbers)


def _divert_scatter(scatter: Any) -> None:
    """Sends the updates that are out of range to a margin, which is cut off afterwards."""
    count = len(scatter.results)
    targets, (indices, updates, *_) = list(scatter.operands)[:count], list(scatter.operands)[count:]
    numbers = _dimension_numbers(scatter.attributes["scatter_dimension_numbers"])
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
    fits = _build.equal(indices, clamped)
    scatter.operands[count] = _build.op("select", indices.type, fits, indices, spare)
    for promise in ("indices_are_sorted", "unique_indices"):
        scatter.attributes[promise] = ir.BoolAttr.get(False)

    zeros, ones = mlir.array([0] * len(shape)), mlir.array([1] * len(shape))
    for position, (target, result) in enumerate(zip(targets, scatter.results, strict=True)):
        element = target.type.element_type
        wider = _build.tensor([a + b for a, b in zip(shape, margin, strict=True)], element)
        zero = _build.constant(_build.tensor([], "i32"), 0)
        zero = _build.op("convert", _build.tensor([], element), zero)
        padding = {"edge_padding_low": zeros, "edge_padding_high": mlir.array(margin)}
        scatter.operands[position] = _build.op(
            "pad", wider, target, zero, interior_padding=zeros, **padding
        )
        result.set_type(wider)
        bounds = {"start_indices": zeros, "limit_indices": mlir.array(shape), "strides": ones}
        cut = _build.op("slice", target.type, result, **bounds)
        cut.owner.move_after(scatter)
        result.replace_all_uses_except(cut, cut.owner.operation)


def _dimension_numbers(attribute: Any) -> dict[str, list[int]]:
    """IREE's bindings give this attribute only as text, without the fields that are empty or 0."""
    fields = re.findall(r"(\w+) = (\[[^\]]*\]|\d+)", str(attribute))
    return {name: [int(number) for number in re.findall(r"\d+", text)] for name, text in fields}


def _widened(indices: Any) -> Any:
    return _build.op("convert", _build.tensor(indices.type.shape, "i64"), indices)


def _clamped(indices: Any, last: Sequence[int], numbers: dict[str, list[int]]) -> Any:
    highest = _for_each_index(indices, last, numbers)
    return _build.op("clamp", indices.type, _build.constant(indices.type, 0), indices, highest)


def _for_each_index(indices: Any, index: Sequence[int], numbers: dict[str, list[int]]) -> Any:
    """A tensor like `indices`, in which every index is the given one."""
    if len(index) == 1:
        return _build.constant(indices.type, index[0])
    vector = _build.constant(_build.tensor([len(index)], "i64"), list(index))
    along = mlir.array(numbers.get("index_vector_dim", [0]))
    return _build.op("broadcast_in_dim", indices.type, vector, broadcast_dimensions=along)
