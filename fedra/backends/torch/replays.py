"""Replays stretches of a tape without Python's global lock, on a driver or a worker.

Each call to PyTorch lets go of the lock and takes it again. With small tensors, two shards then
spend longer on handing it over than on their work. So once a stretch has been played a few times on
tensors of the same layout, the kernels that it calls are recorded, and PyTorch's own interpreter
calls them from then on. They are the same kernels in the same order, so no result changes.

The guards looked at the shapes during the recording. Their checks of values are part of it.
"""

import collections
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from fedra.backends.eager.engine import Run
from fedra.backends.eager.tape import Play
from fedra.backends.protocol import Cancellation
from fedra.errors import ExecutionError

# A recording takes about as long as this many plays save.
_PLAYS_BEFORE_RECORDING = 8
# A tape that has earned one recording is in steady use, so its other layouts will come again too.
_PLAYS_BEFORE_ANOTHER = 2
_MOST_LAYOUTS = 256
_NO_CONDITIONS = torch.empty(0, dtype=torch.bool, device="cpu")

# What these give may differ between calls whose operands have the same layout, by more than the
# values in a tensor: they give Python a value, choose a shape, draw numbers, or take data from it.
_UNSTEADY_TAGS = frozenset(
    [
        torch.Tag.data_dependent_output,
        torch.Tag.dynamic_output_shape,
        torch.Tag.nondeterministic_seeded,
    ]
)
_UNSTEADY_OPS = ("aten::lift_fresh", "aten::as_strided")
# The interpreter knows these by their positions.
_MEMORY_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)


class Replayer:
    """Plays a tape, or its recording for the layout of the arguments. Threads may share it."""

    def __init__(self, play: Play, piles: Collection[int] = ()) -> None:
        self._play, self._piles = play, piles
        self._plays: collections.Counter[Any] = collections.Counter()
        self._settled: dict[Any, Play] = {}

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if (layout := self._layout_of(arguments)) is None:
            return self._play(arguments)
        if settled := self._settled.get(layout):
            return settled(arguments)
        if layout in self._plays or len(self._plays) < _MOST_LAYOUTS:
            self._plays[layout] += 1
            due = _PLAYS_BEFORE_ANOTHER if self._settled else _PLAYS_BEFORE_RECORDING
            if self._plays[layout] >= due:
                self._settled[layout] = self._play  # No other thread is to record it meanwhile.
                results, self._settled[layout] = _record(self._play, arguments)
                return results
        return self._play(arguments)

    def _layout_of(self, arguments: Sequence[Any]) -> tuple[Any, ...] | None:
        """The shapes and the strides, or None unless each argument is a tensor or the run."""
        layout: list[Any] = []
        for at, x in enumerate(arguments):
            if type(x) is torch.Tensor:
                # The kernels that a pile goes to take any number of rows.
                layout += x.shape[1:] if at in self._piles else x.shape, x.stride()
            elif not isinstance(x, Run):
                return None
        return tuple(layout)


class _Check(NamedTuple):
    message: str
    error: type[ExecutionError]


@attrs.define(eq=False)
class _RecordedRun(Run):
    """A run that keeps its checks apart, so that each can fail with its own message."""

    conditions: list[torch.Tensor] = attrs.Factory(list)
    checks: list[_Check] = attrs.Factory(list)

    def put_off(self, passed: Any, message: str, error: type[ExecutionError]) -> None:
        self.conditions.append(passed)
        self.checks.append(_Check(message, error))


def _record(play: Play, arguments: Sequence[Any]) -> tuple[Sequence[Any], Play]:
    """Plays a tape. Returns its results, and what to call for such arguments in future."""
    run = next((x for x in arguments if isinstance(x, Run)), None)
    cancellation = run.cancellation if run else Cancellation()
    recorded = _RecordedRun(cancellation, puts_off_checks=True, is_recorded=True)
    # One tensor may be given in two places this time, and not the next, so each gets an alias.
    own = [recorded if x is run else x.detach() for x in arguments]
    with _Recorder([x for x in own if x is not recorded]) as recorder:
        results = play(own)
        # They go in one tensor, since Python hands the global lock over for each that it frees.
        passed = torch.stack(recorded.conditions) if recorded.checks else _NO_CONDITIONS
    checks, count = recorded.checks, len(results)
    _look_at(checks, passed)
    function = recorder.function_giving([*results, passed])
    if function is None:
        return results, play

    def replay(arguments: Sequence[Any]) -> Sequence[Any]:
        try:
            # The optimizer could change the rounding, and no kernel needs autograd's bookkeeping.
            with torch.jit.optimized_execution(False), torch._C._AutoDispatchBelowADInplaceOrView():
                given = function(*[x for x in arguments if not isinstance(x, Run)])
        except RuntimeError:
            play(arguments)  # This raises the right kind of error, which the interpreter hides.
            raise
        _look_at(checks, given[count])
        return given[:count]

    return results, replay


def _look_at(checks: Sequence[_Check], passed: torch.Tensor) -> None:
    for check, has_passed in zip(checks, passed.tolist(), strict=True):
        if not has_passed:
            raise check.error(check.message)


class _Recorder(TorchDispatchMode):
    """Writes the kernels that are called within it into a graph for PyTorch's interpreter."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._graph: Any = torch._C.Graph()
        self._values = WeakIdKeyDictionary()
        self._constants: dict[Hashable, Any] = {}
        self._is_faithful = True
        for tensor in inputs:
            self._values[tensor] = self._graph.addInput()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise PyTorch would import its compiler here, which takes a worker a second."""
        return False

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        try:
            self._is_faithful = self._is_faithful and self._add(op, args, kwargs or {}, result)
        except TypeError:  # A graph cannot hold every constant, such as an integer of 2**63.
            self._is_faithful = False
        return result

    def function_giving(self, results: Sequence[Any]) -> Callable[..., Any] | None:
        """A function that gives some results and then its own inputs, or None.

        It is None if the function might not do what the tape does.
        """
        if not self._is_faithful:
            return None
        # The interpreter would wait for the global lock to drop an input, which Python has too.
        kept = [*map(self._value_of, results), *self._graph.inputs()]
        packed = self._append("prim::TupleConstruct", kept).output()
        packed.setType(torch._C.TupleType([torch._C.TensorType.get()] * len(kept)))
        self._graph.registerOutput(packed)
        # Both know which ops write to their operands, and neither changes a kernel.
        torch._C._jit_pass_cse(self._graph)
        torch._C._jit_pass_dce(self._graph)
        return torch._C._create_function_from_graph("replay", self._graph)

    def _add(self, op: Any, args: Sequence[Any], kwargs: Any, result: Any) -> bool:
        """Adds a call to the graph, and says whether that could be done."""
        if torch.is_grad_enabled() or (kernel := _kernel_of(op)) is None:
            return False
        rest = [kwargs.get(name, default) for name, default in kernel.defaults[len(args) :]]
        operands = list(map(self._value_of, [*args, *rest], kernel.types))
        node = self._append(kernel.name, operands, kernel.outputs)
        outputs = result if isinstance(result, tuple) else (result,)
        for tensor, value in zip(outputs, node.outputs(), strict=False):
            if tensor is not None:
                self._values[tensor] = value
        # The interpreter chooses among overloads by the operands' types. For a plain number in the
        # place of a tensor, it rightly chooses the one that takes a scalar.
        chosen = node.schema()
        return chosen == kernel.schema or (chosen != "(no schema)" and _has_number(args, kernel))

    def _value_of(self, x: Any, declared: Any = None) -> Any:
        if isinstance(x, torch.Tensor):
            return self._values.get(x) or self._constant(x)
        if isinstance(x, torch.memory_format):
            return self._constant(_MEMORY_FORMATS.index(x))
        if not isinstance(x, list | tuple):
            return self._constant(x)
        if x and all(type(each) is int for each in x):  # It need not be built anew in each call.
            return self._constant(list(x))
        is_optional = isinstance(declared, torch._C.OptionalType)
        packed = self._append("prim::ListConstruct", list(map(self._value_of, x))).output()
        return packed.setType(declared.getElementType() if is_optional else declared)

    def _constant(self, x: Any) -> Any:
        if (key := _key_of(x)) not in self._constants:
            self._constants[key] = self._graph.insertConstant(x)
            # Without a mark, PyTorch would merge constants that compare equal, such as 0 and -0.
            self._constants[key].node().i_("mark", len(self._constants))
        return self._constants[key]

    def _append(self, name: str, operands: Sequence[Any], outputs: int = 1) -> Any:
        return self._graph.insertNode(self._graph.create(name, operands, outputs))


class _Kernel(NamedTuple):
    """What an op's schema says. Reading that takes longer than the rest of recording a call."""

    name: str
    schema: str
    defaults: Sequence[tuple[str, Any]]
    types: Sequence[Any]
    outputs: int


@functools.cache
def _kernel_of(op: Any) -> _Kernel | None:
    """None for an op that cannot be recorded."""
    if op is torch.ops.aten._unsafe_view.default:  # Its schema hides that it shares memory.
        op = torch.ops.aten.view.default
    schema = op._schema
    gives_tensors = all(str(each.type) == "Tensor" for each in schema.returns)
    if schema.name in _UNSTEADY_OPS or not _UNSTEADY_TAGS.isdisjoint(op.tags) or not gives_tensors:
        return None
    defaults = [(each.name, each.default_value) for each in schema.arguments]
    types = [each.type for each in schema.arguments]
    return _Kernel(schema.name, str(schema), defaults, types, len(schema.returns))


def _key_of(constant: Any) -> Hashable:
    """It is equal only for constants that no kernel can tell apart."""
    if not isinstance(constant, torch.Tensor):
        return repr(constant)
    return WeakIdRef(constant) if constant.ndim else (constant.dtype, repr(constant.item()))


def _has_number(args: Sequence[Any], kernel: _Kernel) -> bool:
    pairs = zip(args, kernel.types, strict=False)
    return any(isinstance(x, int | float) and str(type_) == "Tensor" for x, type_ in pairs)
