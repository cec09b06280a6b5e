"""Compiles whole stages with XLA, once for each way in which their arguments are padded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from fedra.backends.compiling import checked
from fedra.backends.protocol import Cancellation, Executable
from fedra.backends.reuse import once_each
from fedra.backends.xla import padding
from fedra.backends.xla.padding import Layout, Padder
from fedra.cores import threads_per_op
from fedra.errors import ExecutionError
from fedra.planner.stages import ClientStage, ServerStage, Stage
from fedra.planner.steps import types_of
from fedra.types import TensorType
from fedra.values.columns import Atom, Records, Stacked

if TYPE_CHECKING:
    from fedra.backends.xla import XLA

_LEAST_ROOM = 16


@attrs.frozen(cache_hash=True)
class _Variant:
    """All that one compiled form of a stage is specific to.

    Attributes:
        layouts: For each argument, None if it is a tensor.
        room: For how many clients there are outputs.
        is_serial: Whether it has one core, beside other shards.
    """

    layouts: tuple[Layout | None, ...]
    arrays: tuple[tuple[np.dtype, tuple[int, ...]], ...]
    room: int
    is_serial: bool


def fuse_server_stage(stage: ServerStage, backend: XLA) -> Executable:
    fused = _Fused(stage, backend, _evaluate)
    results = types_of(stage.block.results)
    return lambda arguments, cancellation: checked(fused(arguments, 0, cancellation), results)


def fuse_client_stage(stage: ClientStage, backend: XLA) -> Executable:
    from fedra.backends.tensorflow.client_loops import are_trusted, quick_sums
    from fedra.backends.xla import client_loops

    cut = len(stage.state)
    exact = _Fused(stage, backend, client_loops.one_by_one)
    quick = _Fused(stage, backend, client_loops.summing_quickly)
    quick_lanes = {} if stage.outputs else quick_sums(stage)

    def run(arguments: Sequence[Any], cancellation: Cancellation) -> list[Atom]:
        count = arguments[-1].count
        if quick_lanes:
            results = quick(arguments, 0, cancellation)
            if are_trusted(results, quick_lanes):
                return [*results, Records(count, ())]
        room = padding.capacity(max(count, _LEAST_ROOM)) if stage.outputs else 0
        results = exact(arguments, room, cancellation)
        columns = [Stacked(column[:count], np.arange(count)) for column in results[cut:]]
        return [*results[:cut], Records(count, columns)]

    return run


def _evaluate(stage: ServerStage, machine: Any, atoms: list[Any], room: int) -> list[Any]:
    return stage.block.evaluate(machine, {}, atoms)


class _Fused:
    """Runs `evaluate(stage, machine, atoms, room)`, which gives tensors."""

    def __init__(self, stage: Stage, backend: XLA, evaluate: Callable[..., list[Any]]) -> None:
        self._padder = Padder()
        name = f"stage {stage.index} of {stage.function.name}"

        def build(variant: _Variant) -> Executable:
            def translate() -> bytes:
                module = _lowered(stage, evaluate, variant, backend)
                return backend.compile_module(module, variant.is_serial)

            key = (evaluate.__name__, variant)
            return backend.load_module(backend.artifact(name, stage.digest, key, translate))

        self._executable_for = once_each(build)

    def __call__(
        self, atoms: Sequence[Atom], room: int, cancellation: Cancellation
    ) -> list[np.ndarray]:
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
        is_sound, *results = executable(arrays, cancellation)
        if not is_sound:
            raise ExecutionError("A check failed.")
        return results


def _lowered(
    stage: Stage, evaluate: Callable[..., list[Any]], variant: _Variant, backend: XLA
) -> str:
    from fedra.backends import stablehlo
    from fedra.backends.xla.machine import StaticMachine, span_of

    def function(*tensors: Any) -> list[Any]:
        machine, remaining = StaticMachine(backend.checked_form), iter(tensors)
        atoms = [
            next(remaining) if layout is None else span_of(layout, remaining)
            for layout in variant.layouts
        ]
        results = evaluate(stage, machine, atoms, variant.room)
        return [machine.is_sound, *results]

    inputs = [TensorType(*array) for array in variant.arrays]
    leaves = [backend.checked_form(leaf) or leaf for leaf in stage.leaves]
    return stablehlo.lower(function, inputs, leaves, backend.precision)
