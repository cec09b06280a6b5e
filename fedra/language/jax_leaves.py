"""Traces JAX functions into StableHLO leaves through `jax.export`, on the driver."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax import export
from jax import numpy as jnp

from fedra.errors import TypeCheckError
from fedra.formats import stablehlo_modules
from fedra.formats.effects import STABLEHLO_FORMAT
from fedra.ir.leaf import Leaf, require_local_data
from fedra.language.arguments import Arguments, name_of
from fedra.language.python_draws import warn_of_python_draws
from fedra.language.tracing import Closure, Traced, current_leaf
from fedra.types import FunctionType, StructType, TensorType, Type, containers, dtypes

_64_BIT_DTYPES = ("int64", "uint64", "float64", "complex128")
_HOW_TO_DRAW = "To draw anew, use jax.random with a seed that is an argument, or tf.random."

jax.tree_util.register_pytree_node(
    containers.Record,
    lambda record: (tuple(record.values()), tuple(record)),
    lambda names, values: containers.Record(zip(names, values, strict=True)),
)
jax.tree_util.register_pytree_node(
    containers.Numbers,
    lambda numbers: (tuple(numbers), None),
    lambda _, values: containers.Numbers(values),
)


def trace_leaf(function: Callable[..., Any], arguments: Arguments) -> Closure:
    name, parameter_type = name_of(function), arguments.parameter or StructType([])
    require_local_data(parameter_type, f"The jax_computation {name}")
    tensors = [_require_numeric_tensor(atom, name) for atom in parameter_type.atoms]
    result_types = []

    def main(*arrays: Any) -> list[Any]:
        parameter = containers.nest(parameter_type, iter(arrays), containers.build_for_leaf)
        values = arguments.unpack(parameter, containers.elements_of)
        flat: list[Any] = []
        with warn_of_python_draws(function, _HOW_TO_DRAW):
            result_types.append(_flatten(arguments.invoke(function, values), flat, name))
        return flat

    def exported(shares_sizes: bool) -> export.Exported:
        specs = list(_specs(tensors, shares_sizes))
        return export.export(jax.jit(main, keep_unused=True), platforms=["cpu"])(*specs)

    needs_64_bits = any(tensor.dtype.name in _64_BIT_DTYPES for tensor in tensors)
    token = current_leaf.set(_Scope())
    try:
        # Otherwise JAX would narrow 64-bit arguments to 32 bits.
        with jax.enable_x64(jax.enable_x64.value or needs_64_bits):
            try:
                module = exported(shares_sizes=False)
            except (TypeError, ValueError):
                # The code may need unknown sizes of different tensors to be equal.
                if sum(None in (tensor.shape or ()) for tensor in tensors) < 2:
                    raise
                module = exported(shares_sizes=True)
    finally:
        current_leaf.reset(token)
    if module.calling_convention_version != stablehlo_modules.CALLING_CONVENTION:
        raise TypeCheckError(
            f"Fedra reads version {stablehlo_modules.CALLING_CONVENTION} of JAX's calling "
            "convention. Set jax_export_calling_convention_version to that."
        )
    signature = FunctionType(arguments.parameter, result_types[-1])
    payload = stablehlo_modules.without_locations(module.mlir_module_serialized)
    return Closure(Leaf(name, signature, STABLEHLO_FORMAT, payload), signature)


class _Scope:
    """The JAX leaf that is being traced. Unlike a TensorFlow leaf, it cannot capture values."""

    def call(self, closure: Closure, argument: Any) -> NoReturn:
        raise TypeCheckError(f"A jax_computation cannot call {closure.function.name}.")

    def capture(self, value: Traced) -> NoReturn:
        raise TypeCheckError(
            f"A jax_computation cannot use {value!r} from outside itself. Pass it as an argument."
        )


def _require_numeric_tensor(atom: Type, name: str) -> TensorType:
    if not isinstance(atom, TensorType) or atom.dtype == dtypes.STRING or atom.shape is None:
        raise TypeCheckError(
            f"The jax_computation {name} takes tensors of numbers whose rank is known, not {atom}. "
            "Use a tf_computation for that, or sequence_reduce to go through a sequence."
        )
    return atom


def _specs(tensors: Sequence[TensorType], shares_sizes: bool) -> Iterator[Any]:
    """JAX's spec for each tensor. An unknown size is a symbol of its own, or one for its axis."""
    scope = export.SymbolicScope()
    for number, tensor in enumerate(tensors):
        owner = "" if shares_sizes else f"_of_{number}"
        sizes = [
            f"axis_{axis}{owner}" if size is None else str(size)
            for axis, size in enumerate(tensor.shape or ())
        ]
        shape = export.symbolic_shape(",".join(sizes), scope=scope)
        yield jax.ShapeDtypeStruct(shape, tensor.dtype)


def _flatten(value: Any, flat: list[Any], name: str) -> Type:
    """Appends the arrays in a result to `flat`, and returns the result's type."""
    if (fields := containers.fields_of(value)) is not None:
        elements = [(key, _flatten(field, flat, name)) for key, field in fields]
        return StructType(elements, container=containers.container_of(value))
    if isinstance(value, Traced):
        _Scope().capture(value)
    is_number = isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex)
    if not (is_number or export.is_symbolic_dim(value)):
        raise TypeCheckError(f"{name} returns a {type(value).__name__}. Return arrays of numbers.")
    array = jnp.asarray(value)
    flat.append(array)
    shape = [size if isinstance(size, int) else None for size in array.shape]
    return TensorType(array.dtype, shape)
