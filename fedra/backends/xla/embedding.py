"""Calls a TensorFlow or StableHLO leaf from JAX code that a driver or a worker traces.

The leaf is lowered by itself to a module with static shapes. When JAX lowers the code around it,
the module's functions are moved into JAX's own module.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.interpreters.mlir import ir

from fedra.backends import stablehlo
from fedra.backends.compiling import checked
from fedra.backends.xla import interpreting
from fedra.formats.effects import TENSORFLOW_FORMAT
from fedra.ir.leaf import Leaf
from fedra.planner.steps import SMALL_TENSOR
from fedra.types import TensorType
from fedra.types.relations import tensors_of


@attrs.frozen(eq=False, repr=False)
class _Module:
    """The text of a module, and JAX's types for the results of its `main`."""

    text: str
    results: Sequence[Any]


def call(leaf: Leaf, arguments: Sequence[Any]) -> list[Any]:
    """Adds a call of a leaf to the function that is being traced, and returns its outputs."""
    if leaf.format == TENSORFLOW_FORMAT and any(map(_may_be_shape, arguments)):
        from fedra.backends.tensorflow import lowering

        text = lowering.lower(leaf, [x if _may_be_shape(x) else _type_of(x) for x in arguments])
        arguments = [x for x in arguments if not _may_be_shape(x)]
    else:
        text = stablehlo.lower_leaf(leaf, list(map(_type_of, arguments)))
    return _call.bind(*arguments, module=_Module(text, _results_of(text, leaf)))


def _type_of(array: Any) -> TensorType:
    return TensorType(array.dtype, array.shape)


def _may_be_shape(array: Any) -> bool:
    """Whether an argument is a constant that TensorFlow may have to know, such as an axis."""
    return isinstance(array, np.ndarray) and array.dtype.kind == "i" and array.size <= SMALL_TENSOR


def _results_of(text: str, leaf: Leaf) -> Sequence[Any]:
    """The types of a module's results, which must suit the type that its leaf declares."""
    declared = tensors_of(leaf.type_signature.result)
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        found = ir.SymbolTable(module.operation)["main"].type.results
        dtypes = {mlir.dtype_to_ir_type(tensor.dtype): tensor.dtype for tensor in declared}
        results = [
            jax.core.ShapedArray(tuple(type_.shape), dtypes[type_.element_type]) for type_ in found
        ]
    return checked(results, declared)


def _lower_call(context: Any, *operands: Any, module: _Module) -> Sequence[Any]:
    outer = context.module_context
    inner = ir.Module.parse(module.text, outer.module.context)
    types = ir.SymbolTable(inner.operation)["main"].type.results
    name = mlir.merge_mlir_modules(outer.module, "leaf", inner, dst_symtab=outer.symbol_table)
    callee = {"callee": ir.FlatSymbolRefAttr.get(name)}
    return list(ir.Operation.create("func.call", types, list(operands), callee).results)


def _batch_call(operands: Sequence[Any], axes: Sequence[Any], module: _Module) -> Any:
    results = jax.vmap(interpreting.as_function(module.text), tuple(axes))(*operands)
    return results, [0] * len(results)


_call = Primitive("fedra_leaf")
_call.multiple_results = True
_call.def_abstract_eval(lambda *_, module: module.results)
mlir.register_lowering(_call, _lower_call)
batching.primitive_batchers[_call] = _batch_call
