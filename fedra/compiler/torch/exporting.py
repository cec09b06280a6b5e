"""Has PyTorch export a user's module, and reads the result as named nodes, on the driver."""

import contextlib
import functools
import io
import itertools
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import OutputKind

from fedra.backends.protocol import summary_of
from fedra.compiler.calibration import samples
from fedra.compiler.failures import OTHER_OPS, ToolError, log_of
from fedra.compiler.torch import nodes
from fedra.compiler.torch.nodes import Call, Draft, Operand
from fedra.errors import TypeCheckError
from fedra.formats.tensorflow.nodes import Node
from fedra.language.torch_capture import checking
from fedra.language.torch_leaves import from_numpy
from fedra.learning.torch.model import require_plain
from fedra.learning.torch.stand_in import copy_of_structure
from fedra.types import StructType, TensorType, Type, containers, torch_tensors

aten = torch.ops.aten

# A view needs the strides that it was traced with. Fedra captures the others by these functions.
_EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten._native_batch_norm_legit_no_training.default: nodes.batch_norm,
    aten.lstm.input: torch.lstm,
    aten.gru.input: torch.gru,
    aten.rnn_tanh.input: torch.rnn_tanh,
    aten.rnn_relu.input: torch.rnn_relu,
}
_ANY_BATCH = 2**20
_MOST_TRIAL_ROWS = 4096
_WRAPPED = "module"
_ANY_TENSOR = TensorType("float32", None)
_FIXES = {
    "data-dependent": "It needs the contents of a tensor in Python. Use torch.where in place of "
    "`if`, .item() and boolean masks.",
    "constant": "It works for only one size of batch. Write x.shape[0] in place of len(x), or give "
    "an input_type with that size.",
}


def nodes_of(module: Any, parameter: Type) -> tuple[dict[str, Node], Type]:
    """The nodes of a module in evaluation mode, and a type with the structure of its result."""
    flat = _Flat(_for_evaluation(module), parameter)
    with torch.no_grad():
        # The user's own errors come out of this run, in the words that they know.
        flat(*_examples(parameter, nodes.EXAMPLE_ROWS))
    with _explaining_failure(flat), with_plain_kernels():
        program = export(flat, parameter.atoms).run_decompositions({})
    if not isinstance(module, ExportedProgram):
        _require_any_batch(program, type(module).__name__)
    found = _read(program)
    for rows in (1, 3, *_other_batch_sizes(program)):
        _require_alike(found, flat, _examples(parameter, rows))
    return found, flat.result


def export(module: Any, types: Sequence[Any], most_rows: int | None = None) -> ExportedProgram:
    """Exports a module of flat tensors. Only the first size of each may be unknown."""
    rows = Dim.DYNAMIC(min=1, max=most_rows) if most_rows else Dim.DYNAMIC
    sizes = tuple({0: rows} if None in type_.shape else None for type_ in types)
    examples = _examples(StructType(types), nodes.EXAMPLE_ROWS)
    with torch.no_grad(), quietly(), with_plain_kernels():
        return torch.export.export(module, tuple(examples), dynamic_shapes=(sizes,), strict=False)


def type_of(example: Any) -> TensorType:
    """The type of a tensor of an exported program, in which a symbolic size is unknown."""
    sizes = [size if isinstance(size, int) else None for size in example.shape]
    return TensorType(torch_tensors.dtype_of(example), sizes)


@contextlib.contextmanager
def with_plain_kernels() -> Iterator[None]:
    """PyTorch picks some kernels by the size of the batch, and the exporter would fix that size."""
    with torch.backends.nnpack.flags(enabled=False), torch.backends.mkldnn.flags(enabled=False):
        yield


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Drops the warnings that the exporters give about their own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


class _Flat(torch.nn.Module):
    """A module as one of flat tensors. A tuple or dict holds its arguments, as in training."""

    result: Type
    sizes: Sequence[Any] = ()

    def __init__(self, module: Any, parameter: Type) -> None:
        super().__init__()
        self.module, self._parameter = module, parameter

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        self.sizes = [size for tensor in tensors for size in tensor.shape[:1]]
        x = containers.nest(self._parameter, (tensor.clone() for tensor in tensors), _container)
        if isinstance(x, dict):
            result = self.module(**x)
        else:
            result = self.module(*x) if isinstance(x, tuple) else self.module(x)
        found: list[torch.Tensor] = []
        self.result = _structure_of(result, found)
        return tuple(found)


def _container(struct: StructType, fields: Sequence[Any]) -> Any:
    return dict(zip(struct.names, fields, strict=True)) if struct.is_named else tuple(fields)


def _structure_of(result: Any, found: list[torch.Tensor]) -> Type:
    """A type with the fields of a result, whose tensors are added to `found`."""
    if isinstance(result, torch.Tensor):
        found.append(result)
        return _ANY_TENSOR
    if (fields := containers.fields_of(result)) is None:
        raise TypeCheckError(
            f"The module returns a {type(result).__name__}, and a compiled file can return only "
            "tensors. Wrap it in a module that returns a tensor, or a tuple or dict of them."
        )
    return StructType([(name, _structure_of(field, found)) for name, field in fields])


def _for_evaluation(module: Any) -> Any:
    if isinstance(module, ExportedProgram):
        with quietly():
            return _with_own_buffers(module.module())
    require_plain(module)
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not tensor.is_cpu or (tensor.is_floating_point() and tensor.dtype != torch.float32):
            raise TypeCheckError(
                f"{name} is {tensor.dtype} on {tensor.device}, and the compiler needs float32 on "
                "the CPU. Pass module.float().cpu()."
            )
    return _with_own_buffers(copy_of_structure(module).eval())


def _with_own_buffers(copy: Any) -> Any:
    """A trial run must not move the user's statistics, even in a module that is then refused."""
    for inner in copy.modules():
        for name, buffer in list(inner.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(inner, name, buffer.clone())
    return copy


def _examples(parameter: Type, rows: int) -> list[torch.Tensor]:
    types = parameter.atoms
    return list(map(from_numpy, samples.made_up(types, [None] * len(types), rows)))


def _require_any_batch(program: ExportedProgram, name: str) -> None:
    """The exporter takes one side of a branch on the batch's size, and only notes that."""
    for sizes in program.range_constraints.values():
        if sizes.upper < _ANY_BATCH:
            raise TypeCheckError(
                f"{name} takes another path for a batch of more than {sizes.upper} rows. Take that "
                "branch out, or give an input_type with a fixed batch size."
            )


def _other_batch_sizes(program: ExportedProgram) -> list[int]:
    """A size of batch that breaks each of the exporter's assumptions, such as that it is not 8."""
    inputs = (step.meta.get("val") for step in program.graph.find_nodes(op="placeholder"))
    sizes = [x for tensor in inputs for x in getattr(tensor, "shape", ()) if not isinstance(x, int)]
    found: set[int] = set()
    for guard in sizes[0].node.shape_env.guards if sizes else ():
        assumed = guard.expr
        numbers = [abs(int(atom)) for atom in assumed.atoms() if atom.is_Integer]
        near = sorted({*range(2, 10), *(n + step for n in numbers for step in (-1, 0, 1))})
        for rows in (n for n in near if 1 < n <= _MOST_TRIAL_ROWS):
            if not assumed.subs(dict.fromkeys(assumed.free_symbols, rows)):
                found.add(rows)
                break
    return sorted(found)


def _require_alike(found: Mapping[str, Node], flat: _Flat, inputs: Sequence[torch.Tensor]) -> None:
    """The exporter does not see state that is kept in Python, nor a branch for one row."""
    given = dict(zip(nodes.ports(found, nodes.INPUT), inputs, strict=True))
    with torch.no_grad():
        results = nodes.run(found, given, nodes.ports(found, nodes.OUTPUT))
        if not checking.are_alike(results, flat(*inputs)):
            raise TypeCheckError(
                f"The graph that PyTorch exported of {type(flat.module).__name__} does not give "
                f"what the module does for a batch of {len(inputs[0])}. The module may branch on "
                "the size of the batch, keep state between calls, or draw "
                "random numbers in evaluation mode. Take that out, or give an input_type with a "
                "fixed batch size."
            )


def _read(program: ExportedProgram) -> dict[str, Node]:
    signature, draft = program.graph_signature, Draft({})
    for spec in signature.output_specs:
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            raise TypeCheckError(
                f"The module changes {_own_path(spec.target)} in evaluation mode, so each call "
                "would depend on those before it. Change it only if self.training is true, and "
                "call eval() before any torch.export.export."
            )
    stored = {**program.state_dict, **program.constants}
    targets = {spec.arg.name: spec.target for spec in signature.input_specs}
    made: dict[Any, Sequence[str]] = {}
    input_numbers = itertools.count()
    for step in program.graph.nodes:
        if step.op == "placeholder" and (target := targets[step.name]) is not None:
            path, _, name = _own_path(target).rpartition(".")
            made[step] = [draft.constant(f"{path}/{name}".lstrip("/"), stored[target])]
        elif step.op == "placeholder":
            name, call = f"{nodes.INPUT}_{next(input_numbers)}", Call(nodes.unchanged)
            made[step] = draft.add(name, nodes.INPUT, call, (), _dtypes_of(step)).outputs
        elif step.target is operator.getitem:
            made[step] = [made[step.args[0]][step.args[1]]]
        elif step.op == "call_function":
            made[step] = _add_call(draft, step, made).outputs
    for number, step in enumerate(program.graph.output_node().args[0]):
        call = Call(nodes.unchanged, (Operand(0),))
        draft.add(f"{nodes.OUTPUT}_{number}", nodes.OUTPUT, call, made[step], _dtypes_of(step))
    return draft.finish()


def _add_call(draft: Draft, step: Any, made: Mapping[Any, Sequence[str]]) -> Node:
    inputs: list[str] = []

    def operand(source: Any) -> Operand:
        inputs.append(made[source][0])
        return Operand(len(inputs) - 1)

    paths = [path for path, _ in (step.meta.get("nn_module_stack") or {}).values()]
    paths = [path for path in paths if path.startswith(_WRAPPED)]
    op = step.target.__name__.partition(".")[0].strip("_")
    op = "batch_norm" if "batch_norm" in op else op
    name = f"{_own_path(paths[-1] if paths else '')}/{op}".lstrip("/")
    if isinstance(step.target, torch._ops.HigherOrderOperator):
        raise TypeCheckError(
            f"The module has a loop or branch of PyTorch's at {name}, which Fedra cannot compile. "
            "Compute both sides, and choose with torch.where."
        )
    args, kwargs = torch.fx.node.map_arg((step.args, step.kwargs), operand)
    function = _EQUIVALENTS.get(step.target, step.target)
    call = Call(function, tuple(args), dict(kwargs), _shape_of(step))
    return draft.add(name, op, call, inputs, _dtypes_of(step))


def _own_path(path: str) -> str:
    """A path in the user's module, from one in the module that wraps it."""
    return path.removeprefix(_WRAPPED).removeprefix(".").replace(":", "_")


def _shape_of(step: Any) -> tuple[int, ...]:
    sizes = getattr(step.meta.get("val"), "shape", ())
    return tuple(size if isinstance(size, int) else size.node.hint or 1 for size in sizes)


def _dtypes_of(step: Any) -> list[str]:
    value = step.meta.get("val")
    values = value if isinstance(value, tuple | list) else [value]
    return [str(getattr(each, "dtype", "int64")).removeprefix("torch.") for each in values]


@contextlib.contextmanager
def _explaining_failure(flat: _Flat) -> Iterator[None]:
    """Tells a failure of the exporter by the submodule that was running, or that fixed a size."""
    running: list[str] = []
    fixed_a_size: list[str] = []

    def enter(place: str, *_: Any) -> None:
        look_at_sizes()
        running.append(place)

    def leave(*_: Any) -> None:
        look_at_sizes()
        running.pop()

    def look_at_sizes() -> None:
        if any(isinstance(n, torch.SymInt) and n.node.expr.is_number for n in flat.sizes):
            fixed_a_size.extend(running[-1:])

    said = io.StringIO()  # The exporter prints the whole graph before some errors.
    for path, inner in flat.module.named_modules():  # These are copies, so the hooks can stay.
        kind = type(inner).__name__
        place = f" in the layer {path} ({kind})" if path else f" in {kind}.forward"
        inner.register_forward_pre_hook(functools.partial(enter, place))
        inner.register_forward_hook(leave)
    try:
        with quietly(), contextlib.redirect_stderr(said):
            yield
    except Exception as error:  # PyTorch has many exception classes.
        where = next(iter(running[-1:] or fixed_a_size), "")
        fixes = (fix for sign, fix in _FIXES.items() if sign in str(error))
        raise ToolError(
            f"PyTorch's exporter failed{where}. {next(fixes, OTHER_OPS)}",
            log_of(error) + said.getvalue(),
            summary_of(error),
        ) from None
