"""Compiles whole stages with XLA, on a driver or a worker.

A stage is compiled once for each way in which its arguments are padded.
"""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, cast

import attrs
import numpy as np

from fedra.backends.compiling import checked
from fedra.backends.protocol import Cancellation, CompileError, Executable
from fedra.backends.quick_sums import quick_sums
from fedra.backends.reuse import once_each
from fedra.backends.xla import padding
from fedra.backends.xla.padding import Layout, Padder
from fedra.cores import threads_per_op
from fedra.errors import ExecutionError, OutOfMemoryError
from fedra.ir.leaf import Leaf
from fedra.planner.lockstep import explaining, schedule
from fedra.planner.lockstep.explaining import WeightExplanation
from fedra.planner.lockstep.planning import why_not_rewrite
from fedra.planner.stages import ClientStage, ServerStage, Stage
from fedra.planner.steps import types_of
from fedra.types import TensorType, Type
from fedra.values import packing
from fedra.values.columns import Atom, Nested, Records, Reshaped, Stacked
from fedra.values.device_arrays import on_host

# Output columns have rows for at least this many clients, so that small shards share a program.
_LEAST_ROOM = 16
# Up to this many kinds of record, compiling takes too little time to warn of.
_FEW_KINDS = 16
# How large the partial aggregates of a group's clients may be, as a measure of their models.
_GROUP_BYTES = {"CPU": 2**19, "GPU": 2**28}
_MOST_GROUP = 64

_logger = logging.getLogger("fedra.backends")


class ModuleCompiler(Protocol):
    """The methods of the `XLA` backend that fusing uses."""

    @property
    def device(self) -> Sequence[str]: ...

    @property
    def holds_values(self) -> bool: ...

    @property
    def lockstep(self) -> bool: ...

    def memory(self) -> Any: ...

    def checked_form(self, leaf: Leaf) -> Leaf | None: ...

    def compile_module(self, module: str, is_serial: bool) -> bytes: ...

    def load_module(self, artifact: bytes) -> Executable: ...

    def artifact(
        self, name: str, digest: str, variant: Any, build: Callable[[], bytes]
    ) -> bytes: ...


@attrs.frozen(cache_hash=True)
class _Variant:
    """The facts about a call that a stage is compiled for. Another variant is another program.

    Attributes:
        layouts: The layout of each argument that is records, and None for each tensor.
        arrays: The dtype and shape of each array, after padding.
        room: For how many clients the output columns have rows.
        is_serial: Whether the program runs on one thread, because other shards use the other cores.
    """

    layouts: tuple[Layout | None, ...]
    arrays: tuple[tuple[np.dtype, tuple[int, ...]], ...]
    room: int
    is_serial: bool


def fuse_server_stage(stage: ServerStage, backend: ModuleCompiler) -> Executable:
    fused = _Fused(stage, backend, _evaluate)
    results = types_of(stage.block.results)
    types = types_of(stage.block.parameters)

    def run(arguments: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
        atoms = [
            _fitted(atom, type_.children[0].atoms, backend) if isinstance(atom, Records) else atom
            for atom, type_ in zip(arguments, types, strict=True)
        ]
        return checked(fused(atoms, 0, cancellation), results)

    return run


def fuse_client_stage(stage: ClientStage, backend: ModuleCompiler) -> Executable:
    from fedra.backends.xla import client_loops

    lanes, size = len(stage.state), group_size(stage, backend)
    exact = _Fused(stage, backend, client_loops.one_by_one)
    quick = _Fused(stage, backend, client_loops.summing_quickly)
    in_groups = functools.partial(client_loops.in_groups, size=size)
    together = _Fused(stage, backend, in_groups, f"in groups of {size}")
    has_quick_sums = not stage.outputs and quick_sums(stage) is not None
    inputs = types_of(stage.inputs)

    def loop(fused: _Fused, arguments: Sequence[Any], cancellation: Cancellation) -> list[Atom]:
        count = arguments[-1].count
        room = padding.capacity(max(count, size, _LEAST_ROOM)) if stage.outputs else 0
        results = fused(arguments, room, cancellation)
        columns = [Stacked(rows[:count], np.arange(count)) for rows in on_host(results[lanes:])]
        return [*results[:lanes], Records(count, columns)]

    def run(arguments: Sequence[Any], cancellation: Cancellation) -> list[Atom]:
        *shared, records = arguments = [*arguments[:-1], _fitted(arguments[-1], inputs, backend)]
        if (order := schedule.order_for_fixed_groups(records, size)) is not None:
            try:
                *state, outputs = loop(together, [*shared, records.take(order)], cancellation)
                return [*state, cast("Records", outputs).take(np.argsort(order))]
            except (CompileError, OutOfMemoryError) as error:
                _logger.debug("The clients of %r go one by one. %s", stage, error)
        if has_quick_sums:
            are_finite, *results = quick(arguments, 0, cancellation)
            if np.asarray(are_finite):
                return [*results, Records(records.count, ())]
            del results  # The plain loop may need their memory.
        return loop(exact, arguments, cancellation)

    return run


def explained(stage: ClientStage, backend: ModuleCompiler) -> tuple[WeightExplanation, ...]:
    if group_size(stage, backend) > 1:
        why = "XLA has no factors, and takes groups only if it can batch each op of the leaves"
        return explaining.all_alike(stage, "lockstep", why)
    why = why_not_rewrite(stage) or explaining.TOO_LARGE
    return explaining.all_alike(stage, "one by one", why)


def group_size(stage: ClientStage, backend: ModuleCompiler) -> int:
    """How many clients take their steps together. It is a power of two, and 1 if none do."""
    if not backend.lockstep or why_not_rewrite(stage):
        return 1
    room = _GROUP_BYTES["GPU" if backend.holds_values else "CPU"] // max(stage.state_bytes, 1)
    return min(_MOST_GROUP, padding.capacity(room + 1) // 2) if room >= schedule.LEAST_GROUP else 1


def _fitted(records: Records, types: Sequence[Type], backend: ModuleCompiler) -> Records:
    """The same records, with only their own rows if the device cannot keep their whole tables."""
    if backend.holds_values and not all(map(backend.memory().has_room_for, _tables_of(records))):
        return packing.compact(records, types)
    return records


def _tables_of(records: Records) -> Iterator[np.ndarray]:
    for column in records.columns:
        if isinstance(column, Nested):
            yield from _tables_of(column.elements)
        elif not isinstance(column, Reshaped):
            yield column.data


def _evaluate(stage: ServerStage, machine: Any, atoms: list[Any], room: int) -> list[Any]:
    return stage.block.evaluate(machine, {}, atoms)


class _Fused:
    """A stage that is compiled for each variant of its arguments when that is first needed.

    Args:
        evaluate: Takes `(stage, machine, atoms, room)`, adds the stage's ops, and returns tensors.
        label: What tells it apart in the cache on disk. By default, its name does.
    """

    def __init__(
        self,
        stage: Stage,
        backend: ModuleCompiler,
        evaluate: Callable[..., list[Any]],
        label: str = "",
    ) -> None:
        self._padder = Padder(keeps_tables=backend.holds_values)
        name = f"stage {stage.index} of {stage.function.name}"

        def build(variant: _Variant) -> Executable:
            def translate() -> bytes:
                _warn_of_many_kinds(name, variant)
                module = _lowered(stage, evaluate, variant, backend)
                return backend.compile_module(module, variant.is_serial)

            key = (label or evaluate.__name__, variant)
            return backend.load_module(backend.artifact(name, stage.digest, key, translate))

        self._executable_for = once_each(build)

    def __call__(self, atoms: Sequence[Atom], room: int, cancellation: Cancellation) -> list[Any]:
        arrays: list[np.ndarray] = []
        layouts: list[Layout | None] = []
        for atom in atoms:
            if isinstance(atom, Records):
                layouts.append(self._padder.pad(atom, arrays))
            else:
                layouts.append(None)
                arrays.append(atom)
        shapes = tuple((array.dtype, array.shape) for array in arrays)
        variant = _Variant(tuple(layouts), shapes, room, threads_per_op.get() == 1)
        executable = self._executable_for(variant)
        cancellation.check()
        checks_passed, *results = executable(arrays, cancellation)
        if not np.asarray(checks_passed):
            raise ExecutionError("A check failed.")
        return results


def _warn_of_many_kinds(name: str, variant: _Variant) -> None:
    count = max(map(_most_kinds, variant.layouts), default=0)
    if count > _FEW_KINDS:
        _logger.warning(
            "XLA is compiling %s for %d sizes of batch, which can take minutes for a large model. "
            "With drop_remainder=True, as an argument of fit or of batch, there is only one size.",
            name,
            count,
        )


def _most_kinds(layout: Layout | str | None) -> int:
    if not isinstance(layout, Layout):
        return 0
    return max([len(layout.kinds), *map(_most_kinds, layout.columns)])


def _lowered(
    stage: Stage, evaluate: Callable[..., list[Any]], variant: _Variant, backend: ModuleCompiler
) -> str:
    from fedra.backends.xla import lowering
    from fedra.backends.xla.machine import StaticMachine, span_of

    def function(*tensors: Any) -> list[Any]:
        machine, remaining = StaticMachine(backend.checked_form), iter(tensors)
        atoms = [
            next(remaining) if layout is None else span_of(layout, remaining)
            for layout in variant.layouts
        ]
        results = evaluate(stage, machine, atoms, variant.room)
        return [machine.checks_passed, *results]

    inputs = [TensorType(*array) for array in variant.arrays]
    return lowering.lower(function, inputs, backend.device[0])
