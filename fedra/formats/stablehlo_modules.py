"""Reads the payload of a StableHLO leaf, on the driver or on a worker. Reading needs JAX.

The payload is a portable artifact whose `main` takes and returns the leaf's tensors in order. Its
sizes may be symbolic, under version 10 of JAX's calling convention.
"""

import importlib.util
import re
from collections.abc import Iterator, Sequence
from typing import Any

from fedra.errors import BackendError, FormatError
from fedra.extras import how_to_install
from fedra.ir.leaf import Effect
from fedra.types import TensorType

CALLING_CONVENTION = 10

# An op that is not listed counts as external, as feeds, sends and collectives should.
_PURE_OPS = """
abs add and atan2 batch_norm_grad batch_norm_inference batch_norm_training bitcast_convert broadcast
broadcast_in_dim case cbrt ceil cholesky clamp compare complex composite concatenate constant
convert convolution cosine count_leading_zeros divide dot dot_general dynamic_broadcast_in_dim
dynamic_conv dynamic_gather dynamic_iota dynamic_pad dynamic_reshape dynamic_slice
dynamic_update_slice exponential exponential_minus_one fft floor gather get_dimension_size
get_tuple_element if imag iota is_finite log log_plus_one logistic map maximum minimum multiply
negate not optimization_barrier or pad popcnt power real real_dynamic_slice reduce reduce_precision
reduce_window remainder reshape return reverse rng_bit_generator round_nearest_afz
round_nearest_even rsqrt scatter select select_and_scatter shift_left shift_right_arithmetic
shift_right_logical sign sine slice sort sqrt subtract tan tanh transpose triangular_solve tuple
while xor
"""
_EFFECTS = {
    **dict.fromkeys(["builtin.module", "func.call", "func.func", "func.return"], Effect.NONE),
    **{f"stablehlo.{op}": Effect.NONE for op in _PURE_OPS.split()},
    "stablehlo.rng": Effect.RANDOM,
}
# A custom call runs whatever the process has registered under its name, Python callbacks included.
_PURE_CALLS = re.compile(
    r"shape_assertion|ApproxTopK|lapack_[a-z]+_ffi|mhlo\.(a(cos|sin|tan)h?|cosh|erf|sinh|tan|topk)"
    r"|stablehlo\.dynamic_(approx_top_k|reduce_window|rng_bit_generator|top_k)"
)


def effectful_ops(payload: bytes) -> dict[str, Effect]:
    if importlib.util.find_spec("jax") is None:
        return {f"StableHLO (which only JAX can check. {how_to_install('xla')})": Effect.EXTERNAL}
    found = {}
    for op in _operations(parse(payload).operation):
        if op.name != "stablehlo.custom_call":
            found[op.name] = _EFFECTS.get(op.name, Effect.EXTERNAL)
        elif not _PURE_CALLS.fullmatch(target := op.attributes["call_target_name"].value):
            found[f"the custom call {target}"] = Effect.EXTERNAL
    return {op: effect for op, effect in found.items() if effect}


def has_loops(payload: bytes) -> bool:
    """Whether a module has a loop. Without JAX to read it, the answer is a cautious yes."""
    if importlib.util.find_spec("jax") is None:
        return True
    return any(op.name == "stablehlo.while" for op in _operations(parse(payload).operation))


def parse(payload: bytes) -> Any:
    from jax.extend import mlir
    from jax.interpreters.mlir import make_ir_context

    try:
        with make_ir_context():
            return mlir.deserialize_portable_artifact(payload)
    except (RuntimeError, ValueError):
        raise FormatError(
            "A leaf is damaged, or from a newer JAX: it cannot be read as StableHLO."
        ) from None


def without_locations(payload: bytes) -> bytes:
    """The same module without the file paths and line numbers of the code that was traced."""
    from jax.extend import mlir
    from jaxlib.mlir.dialects import stablehlo
    from jaxlib.mlir.passmanager import PassManager

    module = parse(payload)
    PassManager.parse("builtin.module(strip-debuginfo)", module.context).run(module.operation)
    age = stablehlo.StablehloCompatibilityRequirement.WEEK_4
    version = stablehlo.get_version_from_compatibility_requirement(age)
    return mlir.serialize_portable_artifact(module, version)


def with_static_shapes(payload: bytes, inputs: Sequence[TensorType]) -> str:
    """The text of the module for inputs of fixed shapes, with all its symbolic sizes worked out.

    It raises `BackendError` if the shapes break an assertion of the module, such as that two sizes
    are equal.
    """
    from jax.extend import mlir
    from jax.interpreters.mlir import ir, module_to_bytecode

    module = parse(payload)
    with module.context, ir.Location.unknown():
        _add_static_main(module, inputs)
        try:
            refined = mlir.refine_polymorphic_shapes(
                module_to_bytecode(module),
                enable_shape_assertions=True,
                validate_static_shapes=True,
                enable_shardy=True,
            )
        except RuntimeError as error:
            reason = "the shapes of the arguments do not suit the leaf"
            raise BackendError(reason, detail=str(error).partition("\n")[0][:800]) from None
        return str(ir.Module.parse(refined))


def _add_static_main(module: Any, inputs: Sequence[TensorType]) -> None:
    """Puts a `main` with fixed shapes around the one that the module has."""
    from jax.interpreters.mlir import dtype_to_ir_type, ir
    from jaxlib.mlir.dialects import func, stablehlo

    symbols = ir.SymbolTable(module.operation)
    inner, name = symbols["main"], "symbolic_main"
    while name in symbols:
        name += "_"
    symbols.set_symbol_name(inner, name)
    inner.attributes["sym_visibility"] = ir.StringAttr.get("private")
    types = [ir.RankedTensorType.get(x.shape, dtype_to_ir_type(x.dtype)) for x in inputs]
    main = func.FuncOp("main", (types, inner.type.results), ip=ir.InsertionPoint(module.body))
    with ir.InsertionPoint(main.add_entry_block()):
        pairs = zip(inner.type.inputs, main.arguments, strict=True)
        arguments = [x if x.type == type_ else stablehlo.convert(type_, x) for type_, x in pairs]
        func.ReturnOp(func.CallOp(inner, arguments).results)


def _operations(root: Any) -> Iterator[Any]:
    pending = [root]
    while pending:
        op = pending.pop()
        yield op
        pending += [inner.operation for region in op.regions for block in region for inner in block]
