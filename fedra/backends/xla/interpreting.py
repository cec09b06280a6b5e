"""Replays a StableHLO module as JAX's own ops, on a driver or a worker, so that JAX can batch it.

The module must have static shapes. An op with no rule here raises `UnsuitableError`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.interpreters import mlir
from jax.interpreters.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from fedra.planner.lockstep.opened import UnsuitableError

_DTYPES = {
    "i1": np.bool_,
    "bf16": jnp.bfloat16,
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# With this mode, JAX adds nothing to what StableHLO does about an index that is out of range.
_AS_IT_IS = lax.GatherScatterMode.PROMISE_IN_BOUNDS


def as_function(text: str) -> Callable[..., list[Any]]:
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
    return functools.partial(_call, module, "main")


def _call(module: Any, name: str, *arguments: Any) -> list[Any]:
    function = ir.SymbolTable(module.operation)[name]
    return _run(module, function.regions[0], {}, *arguments)


def _run(module: Any, region: Any, outer: dict[Any, Any], *arguments: Any) -> list[Any]:
    (block,) = region.blocks
    values = outer | dict(zip(block.arguments, arguments, strict=True))
    *body, end = (view.operation for view in block)
    for op in body:
        operands = [values[operand] for operand in op.operands]
        regions = [functools.partial(_run, module, inner, values) for inner in op.regions]
        if op.name == "func.call":
            results = _call(module, op.attributes["callee"].value, *operands)
        else:
            results = _rule_for(op)(op, *regions, *operands)
        results = results if isinstance(results, list | tuple) else [results]
        values.update(zip(op.results, results, strict=True))
    return [values[operand] for operand in end.operands]


def _rule_for(op: Any) -> Callable[..., Any]:
    name = op.name.removeprefix("stablehlo.")
    if name not in _RULES:
        raise _refusal(op)
    return _RULES[name]


def _refusal(op: Any) -> UnsuitableError:
    return UnsuitableError(f"{op.name} runs for one client at a time")


def _shape(op: Any) -> tuple[int, ...]:
    return tuple(op.result.type.shape)


def _dtype(op: Any) -> np.dtype:
    if (name := str(op.result.type.element_type)) not in _DTYPES:
        raise _refusal(op)
    return np.dtype(_DTYPES[name])


def _numbers(op: Any, name: str) -> tuple[int, ...]:
    return tuple(op.attributes[name])


def _constant(op: Any) -> Any:
    value, dtype = op.attributes["value"], _dtype(op)
    if value.is_splat:
        return jnp.full(_shape(op), np.array(value.get_splat_value().value).astype(dtype))
    if dtype == jnp.bfloat16:
        raise _refusal(op)
    return jnp.asarray(np.array(value), dtype).reshape(_shape(op))


def _broadcast(op: Any, x: Any) -> Any:
    axes = _numbers(op, "broadcast_dimensions")
    return lax.broadcast_in_dim(x.transpose(np.argsort(axes).tolist()), _shape(op), sorted(axes))


def _compare(op: Any, x: Any, y: Any) -> Any:
    if "compare_type" in op.attributes and "TOTALORDER" in str(op.attributes["compare_type"]):
        raise _refusal(op)
    direction = stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value
    return getattr(lax, direction.lower())(x, y)


def _product(op: Any, x: Any, y: Any) -> Any:
    if "algorithm" in op.attributes:
        raise _refusal(op)
    axes = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    summed = axes.lhs_contracting_dimensions, axes.rhs_contracting_dimensions
    shared = axes.lhs_batching_dimensions, axes.rhs_batching_dimensions
    given = op.opview.precision_config or ()
    precision = tuple(lax.Precision[stablehlo.PrecisionAttr(each).value] for each in given)
    return lax.dot_general(x, y, (summed, shared), precision or None, _dtype(op))


def _reduce(op: Any, combine: Callable[..., Any], *operands: Any) -> Any:
    count = len(operands) // 2
    return lax.reduce(
        list(operands[:count]),
        list(operands[count:]),
        lambda left, right: combine(*left, *right),
        _numbers(op, "dimensions"),
    )


def _gather(op: Any, x: Any, indices: Any) -> Any:
    axes = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    parts = axes.offset_dims, axes.collapsed_slice_dims, axes.start_index_map
    shared = axes.operand_batching_dims, axes.start_indices_batching_dims
    numbers = lax.GatherDimensionNumbers(*map(tuple, (*parts, *shared)))
    indices = _as_vectors(op, indices, axes.index_vector_dim)
    return lax.gather(x, indices, numbers, _numbers(op, "slice_sizes"), mode=_AS_IT_IS)


def _scatter(op: Any, _: Any, *operands: Any) -> Any:
    """Only the scatter that adds, which is the gradient of a gather."""
    (block,) = op.regions[0].blocks
    *body, end = (view.operation for view in block)
    is_sum = [(x.name, set(x.operands)) for x in body] == [("stablehlo.add", set(block.arguments))]
    if not is_sum or list(end.operands) != [body[0].result]:
        raise _refusal(op)
    x, indices, updates = operands
    axes = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    parts = axes.update_window_dims, axes.inserted_window_dims, axes.scattered_dims_to_operand_dims
    shared = axes.input_batching_dims, axes.scatter_indices_batching_dims
    numbers = lax.ScatterDimensionNumbers(*map(tuple, (*parts, *shared)))
    indices = _as_vectors(op, indices, axes.index_vector_dim)
    return lax.scatter_add(x, indices, updates, numbers, mode=_AS_IT_IS)


def _as_vectors(op: Any, indices: Any, axis: int) -> Any:
    """JAX wants the parts of each index along the last axis."""
    if axis < indices.ndim - 1:
        raise _refusal(op)
    return indices[..., None] if axis == indices.ndim else indices


def _pad(op: Any, x: Any, fill: Any) -> Any:
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    return lax.pad(x, fill, list(zip(*(_numbers(op, name) for name in names), strict=True)))


def _while(op: Any, holds: Any, step: Any, *first: Any) -> Sequence[Any]:
    return lax.while_loop(lambda state: holds(*state)[0], lambda state: step(*state), list(first))


def _entrywise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, *operands: function(*operands)


def _arithmetic(function: Callable[..., Any], on_booleans: Any) -> Callable[..., Any]:
    return lambda op, x, y: (on_booleans if x.dtype == np.bool_ else function)(x, y)


_ENTRYWISE = """
    abs atan2 cbrt ceil clamp cosine=cos divide=div exponential=exp exponential_minus_one=expm1
    floor is_finite log log_plus_one=log1p logistic maximum=max minimum=min negate=neg power=pow
    remainder=rem rsqrt select shift_left shift_right_arithmetic shift_right_logical sign sine=sin
    sqrt subtract=sub tan tanh and=bitwise_and not=bitwise_not or=bitwise_or xor=bitwise_xor
"""
_RULES: dict[str, Callable[..., Any]] = {
    **{
        names[0]: _entrywise(getattr(jax.lax, names[-1]))
        for names in (pair.split("=") for pair in _ENTRYWISE.split())
    },
    "add": _arithmetic(lax.add, lax.bitwise_or),
    "multiply": _arithmetic(lax.mul, lax.bitwise_and),
    "bitcast_convert": lambda op, x: lax.bitcast_convert_type(x, _dtype(op)),
    "broadcast_in_dim": _broadcast,
    "compare": _compare,
    "concatenate": lambda op, *parts: lax.concatenate(parts, op.attributes["dimension"].value),
    "constant": _constant,
    "convert": lambda op, x: lax.convert_element_type(x, _dtype(op)),
    "dot_general": _product,
    "dynamic_slice": lambda op, x, *starts: lax.dynamic_slice(
        x, starts, _shape(op), allow_negative_indices=False
    ),
    "dynamic_update_slice": lambda op, x, part, *starts: lax.dynamic_update_slice(
        x, part, starts, allow_negative_indices=False
    ),
    "gather": _gather,
    "iota": lambda op: lax.broadcasted_iota(
        _dtype(op), _shape(op), op.attributes["iota_dimension"].value
    ),
    "pad": _pad,
    "reduce": _reduce,
    "reshape": lambda op, x: lax.reshape(x, _shape(op)),
    "reverse": lambda op, x: lax.rev(x, _numbers(op, "dimensions")),
    "scatter": _scatter,
    "slice": lambda op, x: lax.slice(
        x, *(_numbers(op, name) for name in ("start_indices", "limit_indices", "strides"))
    ),
    "transpose": lambda op, x: lax.transpose(x, _numbers(op, "permutation")),
    "while": _while,
}
