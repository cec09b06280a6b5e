"""Traces Python functions into StableHLO leaves, through jax.export."""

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
from fedra.language.python_draws import warning_of_draws
from fedra.language.tracing import Closure, Traced, current_leaf
from fedra.types import FunctionType, StructType, TensorType, Type, containers, dtypes

_WIDE = ("int64", "uint64", "float64", "complex128")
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
    name, own = name_of(function), arguments.parameter or StructType([])
    require_local_data(own, f"The jax_computation {name}")
    tensors = [_checked(atom, name) for atom in own.atoms]
    result_types = []

    def main(*arrays: Any) -> list[Any]:
        parameter = containers.nest(own, iter(arrays), containers.build_for_leaf)
        values = arguments.unpack(parameter, containers.elements_of)
        flat: list[Any] = []
        with warning_of_draws(function, _HOW_TO_DRAW):
            result_types.append(_flatten(arguments.invoke(function, values), flat, name))
        return flat

    def exported(shares_sizes: bool) -> export.Exported:
        specs = list(_specs(tensors, shares_sizes))
        return export.export(jax.jit(main, keep_unused=True), platforms=["cpu"])(*specs)

    token = current_leaf.set(_Scope())
    try:
        # Otherwise JAX would narrow these arguments to 32 bits.
        with jax.enable_x64(jax.enable_x64.value or any(t.dtype.name in _WIDE for t in tensors)):
            try:
                module = exported(shares_sizes=False)
            except (TypeError, ValueError):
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
    def capture(self, value: Traced) -> NoReturn:
        raise TypeCheckError(
            f"A jax_computation cannot use {value!r} from outside itself. Pass it as an argument."
        )


def _checked(atom: Type, name: str) -> TensorType:
    if not isinstance(atom, TensorType) or atom.dtype == dtypes.STRING or atom.shape is None:
        raise TypeCheckError(
            f"The jax_computation {name} takes tensors of numbers whose rank is known, not {atom}. "
            "Use a tf_computation for that, or sequence_reduce to go through a sequence."
        )
    return atom


def _specs(tensors: Sequence[TensorType], shares_sizes: bool) -> Iterator[Any]:
    """Each unknown size is a symbol: its own, or one for that axis of all the tensors."""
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
    """Adds the arrays in a result to a list, and gives its type."""
    if (fields := containers.fields_of(value)) is not None:
        elements = [(key, _flatten(field, flat, name)) for key, field in fields]
        return StructType(elements, container=containers.container_of(value))
    if isinstance(value, Traced):
        _Scope().capture(value)
    is_number = isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex)
    if not (is_number or export.is_symbolic_dim(value)):
        raise TypeCheckError(f"{name} returns a {type(value).__name__}. Return arrays of numbers.")
    flat.append(array := jnp.asarray(value))
    return TensorType(
        array.dtype, [size if isinstance(size, int) else None for size in array.shape]
    )
