"""Traces JAX functions into StableHLO leaves through `jax.export`, on the driver."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import export
from jax import numpy as jnp
from jax._src.export.shape_poly import dim_as_value_p
from jax.interpreters import mlir

from fedra.arrays.extensions import mixed_bits
from fedra.arrays.graph import Graph, Node
from fedra.backends.xla import array_graphs, array_ops
from fedra.errors import TypeCheckError
from fedra.formats import stablehlo_modules
from fedra.formats.effects import STABLEHLO_FORMAT
from fedra.ir.leaf import require_local_data
from fedra.language import jax_checks, jax_sizes, leaves
from fedra.language.arguments import Arguments, name_of
from fedra.language.python_draws import warn_of_python_draws
from fedra.language.tracing import Closure, Traced, current_leaf, in_leaf
from fedra.types import FunctionType, StructType, TensorType, Type, containers, dtypes
from fedra.types.relations import member_of, require_assignable
from fedra.types.tensors import to_tensor

_64_BIT_DTYPES = ("int64", "uint64", "float64", "complex128")
_HOW_TO_DRAW = "To draw anew, use jax.random with a seed that is an argument, or tf.random."

# JAX's caches are keyed by this. A function that JAX has cached would not capture its values again.
_pass_key = jax.make_user_context()

# A symbolic size is an int32 in one mode and an int64 in the other, and a leaf may use both. JAX
# would lower the size only once, as its cache does not tell them apart.
mlir.register_lowering(dim_as_value_p, mlir._lowerings[dim_as_value_p].rule, cacheable=False)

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
    """Traces a function, in JAX's 64-bit mode if it takes or captures a 64-bit tensor.

    Code that must not see that change runs in `users_own_mode`.
    """
    name, own = name_of(function), arguments.parameter or StructType([])
    require_local_data(own, f"The jax_computation {name}")
    tensors = [_require_numeric_tensor(atom, name) for atom in own.atoms]
    scope, result_types = _Scope(tensors), []

    def main(*arrays: Any) -> list[Any]:
        scope.tracers = dict(zip(scope.captured, arrays[len(tensors) :], strict=False))
        parameter = leaves.nested(own, arrays[: len(tensors)])
        values = arguments.unpack(parameter, containers.elements_of)
        flat: list[Any] = []
        with jax.enable_x64(scope.is_wide), jax_sizes.refusing_guesses():
            result_types.append(_flatten(arguments.invoke(function, values), flat, name))
        return flat

    with warn_of_python_draws(function, _HOW_TO_DRAW), in_leaf(scope):
        module = _exported_when_settled(main, scope)
    if module.calling_convention_version != stablehlo_modules.CALLING_CONVENTION:
        raise TypeCheckError(
            f"Fedra reads version {stablehlo_modules.CALLING_CONVENTION} of JAX's calling "
            "convention. Set jax_export_calling_convention_version to that."
        )
    signature = FunctionType(arguments.parameter, result_types[-1])
    payload = stablehlo_modules.without_locations(module.mlir_module_serialized)
    rerun = functools.partial(_rerun, function, arguments)
    return leaves.closure_of(name, signature, STABLEHLO_FORMAT, payload, scope.captured, rerun)


def key_of(seed: Any, number: Any) -> Any:
    """A key for `jax.random`, from an `int64[2]` seed and a number."""
    words = jax.lax.bitcast_convert_type(mixed_bits(mixed_bits(seed[0]) + seed[1]), "uint32")
    with users_own_mode():
        return jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), number)


def seeding(seed: Any, number: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext(key_of(seed, number))


def _rerun(
    function: Callable[..., Any], arguments: Arguments, closure: Closure, atoms: Sequence[Any]
) -> Sequence[Any]:
    scope, flat = _Scope([TensorType(atom.dtype) for atom in atoms]), list[Any]()
    scope.runs_graphs = True
    with in_leaf(scope), jax.disable_jit(), jax.enable_x64(scope.is_wide):
        inputs = list(map(jnp.asarray, atoms))
        scope.tracers = leaves.captured_in(closure, inputs)
        own = leaves.nested(arguments.parameter or StructType([]), inputs)
        result = arguments.invoke(function, arguments.unpack(own, containers.elements_of))
        _flatten(result, flat, name_of(function))
    return list(map(np.asarray, flat))


def users_own_mode() -> contextlib.AbstractContextManager[Any]:
    """A block in a traced function, in which JAX's 64-bit mode is as the user has set it.

    Fedra's own code calls a user's model in it, so that `jnp.zeros(3)` there stays float32 even if
    the leaf has 64-bit arguments. Pass only 32-bit arrays into the block.
    """
    scope = current_leaf.get()
    return jax.enable_x64(scope.user_has_x64 if isinstance(scope, _Scope) else jax.enable_x64.value)


def from_numpy(array: Any) -> Any:
    return jnp.asarray(array)


def run_graph(graph: Graph, arguments: Sequence[Any]) -> list[Any]:
    """Computes an array graph with JAX's ops. It refuses a check that it cannot settle now."""
    if reason := array_graphs.why_not(graph):
        raise jax_checks.UnsuitableGraphError(f"JAX needs to know shapes, but {reason}")
    if isinstance(scope := current_leaf.get(), _Scope):
        scope.note_graph()
    facts = jax_checks.Facts()

    def apply(node: Node, operands: list[Any]) -> Any:
        facts.note(node, operands)
        if node.primitive == "checked":
            return operands[0]
        return array_ops.OPS[node.primitive](*operands, **node.options)

    with array_ops.exact_types():
        return list(map(jnp.asarray, graph.evaluate(apply, map(jnp.asarray, arguments))))


def _exported_when_settled(main: Callable[..., Any], scope: "_Scope") -> export.Exported:
    """Traces `main` again for as long as a pass finds something that it had to know beforehand."""
    while True:
        known = scope.findings
        try:
            # JAX narrows arguments, and some ops as it lowers them, unless it is in 64-bit mode.
            with jax.enable_x64(scope.is_wide or scope.runs_graphs):
                module = _exported(main, [*scope.parameters, *scope.captured.values()])
        except Exception:
            if scope.findings == known:
                raise
        else:
            if scope.findings == known:
                return module


def _exported(main: Callable[..., Any], inputs: Sequence[TensorType]) -> export.Exported:
    def attempt(shares_sizes: bool) -> export.Exported:
        specs = list(_specs(inputs, shares_sizes))
        with _pass_key(object()):
            return export.export(jax.jit(main, keep_unused=True), platforms=["cpu"])(*specs)

    try:
        return attempt(shares_sizes=False)
    except (TypeError, ValueError):
        # The code may need unknown sizes of different tensors to be equal.
        if sum(None in (tensor.shape or ()) for tensor in inputs) < 2:
            raise
        return attempt(shares_sizes=True)


class _StartAgainError(Exception):
    """A signal that this pass is in the wrong mode, so that the rest of it would be of no use."""


class _Scope:
    """The JAX leaf that is being traced.

    Attributes:
        captured: The type of each value of the enclosing computation that it has used so far.
        tracers: The inputs that stand for those that were known when this pass began.
        runs_graphs: Whether it computes an array graph, which may use 64-bit types inside.
    """

    def __init__(self, parameters: Sequence[TensorType]) -> None:
        self.parameters = parameters
        self.user_has_x64: bool = jax.enable_x64.value
        self.captured: dict[Traced, TensorType] = {}
        self.tracers: dict[Traced, Any] = {}
        self.runs_graphs = False

    @property
    def is_wide(self) -> bool:
        """Whether the function runs in JAX's 64-bit mode."""
        inputs = (*self.parameters, *self.captured.values())
        return self.user_has_x64 or any(x.dtype.name in _64_BIT_DTYPES for x in inputs)

    @property
    def findings(self) -> tuple[int, bool]:
        return len(self.captured), self.runs_graphs

    def note_graph(self) -> None:
        if not (self.runs_graphs or self.is_wide):
            self.runs_graphs = True
            raise _StartAgainError

    def call(self, closure: Closure, argument: Any) -> Any:
        try:
            return leaves.call_array_leaf(closure, argument, _to_array, run_graph)
        except jax_checks.UnsuitableGraphError as error:
            raise TypeCheckError(
                f"A jax_computation cannot call {closure.function.name}: {error.message}. "
                "Call it from a federated_computation."
            ) from None

    def capture(self, value: Traced) -> Any:
        if value in self.tracers:
            return self.tracers[value]
        type_ = leaves.type_to_capture(value)
        if type_.static_shape is None or type_.dtype == dtypes.STRING:
            raise TypeCheckError(
                f"A jax_computation can capture only numbers of a fixed shape, not {type_}. "
                "Pass it as an argument."
            )
        was_wide, self.captured[value] = self.is_wide, type_
        if self.is_wide and not was_wide:
            raise _StartAgainError
        with jax.enable_x64(True):  # This stands in for the value until the next pass.
            return jnp.zeros(type_.static_shape, type_.dtype)


class _Opaque(Traced):
    """A traced value that JAX does not look into, as it knows only the exact class `Traced`."""


def _open_traced(value: Traced) -> tuple[list[Any], None]:
    """Lets a JAX function take a value to capture, as it can take only arrays and trees."""
    scope = current_leaf.get()
    if not isinstance(scope, _Scope):
        return [_Opaque(value._trace, value._number, value.type_signature)], None
    return [_captured_whole(value, scope)], None


jax.tree_util.register_pytree_node(Traced, _open_traced, lambda _, children: children[0])


def _captured_whole(value: Traced, scope: _Scope) -> Any:
    """A traced tensor as an array of the leaf, or a traced struct as a container of arrays."""
    type_ = member_of(value.type_signature)
    if not isinstance(type_, StructType):
        return scope.capture(value)
    return containers.build_for_leaf(type_, [_captured_whole(field, scope) for field in value])


def _with_captures(tree: Any) -> Any:
    """The same value, with the leaf's own arrays in place of any that are traced outside it."""
    return jax.tree.map(lambda array: array, tree)


def _to_array(value: Any, type_: Type, where: str) -> Any:
    """An argument of a called computation, checked against the type that it declares."""
    assert isinstance(type_, TensorType)
    parts = jax.tree.leaves(value)
    if not any(isinstance(x, jax.Array) or export.is_symbolic_dim(x) for x in parts):
        return to_tensor(value, type_, where)
    with jax.enable_x64(True):
        array = jnp.asarray(_with_captures(value))
        if array.weak_type:  # It comes from a Python number, so it has no dtype of its own.
            array = array.astype(jnp.result_type(array, type_.dtype))
    require_assignable(type_, _type_of(array), where)
    return array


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
    if isinstance(value, Traced):
        value = _with_captures(value)
    if (fields := containers.fields_of(value)) is not None:
        elements = [(key, _flatten(field, flat, name)) for key, field in fields]
        return StructType(elements, container=containers.container_of(value))
    is_number = isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex)
    if not (is_number or export.is_symbolic_dim(value)):
        raise TypeCheckError(f"{name} returns a {type(value).__name__}. Return arrays of numbers.")
    flat.append(value if isinstance(value, jax.Array) else jnp.asarray(value))
    return _type_of(flat[-1])


def _type_of(array: Any) -> TensorType:
    return TensorType(
        array.dtype, [size if isinstance(size, int) else None for size in array.shape]
    )
