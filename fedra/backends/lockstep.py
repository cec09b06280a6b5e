"""Runs a shard with the planner's quicker variants of its stage, on a driver or a worker.

If a variant fails, the original stage runs the whole shard, and gives either the right result or
the right error.
"""

import functools
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np

from fedra.attributes import cached_property
from fedra.backends.protocol import Cancellation, Executable
from fedra.errors import BackendError, ExecutionError, OutOfMemoryError
from fedra.planner.lockstep import schedule
from fedra.planner.lockstep.opened import Opener, UnsuitableError
from fedra.planner.lockstep.planning import plan_lockstep
from fedra.planner.lockstep.plans import LockstepPlan, Variant
from fedra.planner.lockstep.schedule import Limits, Part
from fedra.planner.stages import ClientStage
from fedra.planner.steps import Block, types_of
from fedra.values import packing
from fedra.values.columns import Column, Groups, Records, Sliced, Stacked

_log = logging.getLogger("fedra.backends")


class Library(NamedTuple):
    """What a backend offers for lockstep.

    Attributes:
        compile_stage: Gives the executable of a stage, for records that are like an example.
        compile_block: Gives the executable of a block that has only array code.
    """

    open_leaf: Opener
    compile_stage: Callable[[ClientStage, Any], Executable]
    compile_block: Callable[[Block], Executable]
    limits: Limits


class Lockstep:
    """The executable of a client stage. Each variant is compiled when it is first needed."""

    def __init__(self, stage: ClientStage, library: Library) -> None:
        self._stage, self._library = stage, library
        self._open_leaf = functools.cache(library.open_leaf)
        self._plan_for = _once_each(self._new_plan, lambda variant: variant)
        self._executable = _once_each(self._new_executable, lambda key, _: key)
        self._parts_by_shapes = _once_each(
            self._new_parts, lambda records, limits: (schedule.shapes_of(records), limits)
        )
        # Each time that a group does not fit in memory, the largest size of one is halved.
        self._limits = library.limits
        # Masks change no result, but cost a pass over the factors. They wait until they are needed.
        self._masks = False

    def __call__(self, arguments: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
        *shared, records = arguments
        while True:
            masks, limits = self._masks, self._limits
            parts = self._parts_of(records, limits)
            if parts[0].variant is None:
                break
            try:
                return self._run_parts(parts, masks, shared, records, cancellation)
            except OutOfMemoryError:
                if parts[0].sizes is None:
                    break
                self._limits = limits._replace(most_in_group=parts[0].sizes.max() // 2)
            except (BackendError, ExecutionError) as error:
                if masks or not any(self._has_factors(part.variant) for part in parts):
                    _log.debug("The clients of %r go one by one. %s", self._stage, error)
                    break
                self._masks = True
        return self._executable((None, False), records)(arguments, cancellation)

    def _parts_of(self, records: Records, limits: Limits) -> list[Part]:
        # Too few clients for a group are divided in less time than it takes to read their shapes.
        is_few = records.count < schedule.LEAST_GROUP
        return (self._new_parts if is_few else self._parts_by_shapes)(records, limits)

    def _run_parts(
        self,
        parts: Sequence[Part],
        masks: bool,
        shared: Sequence[Any],
        records: Records,
        cancellation: Cancellation,
    ) -> list[Any]:
        stage, totals, outputs = self._stage, None, []
        given = dict(zip(stage.shared, shared, strict=True))
        for part in parts:
            variant = part.variant and part.variant._replace(masks=masks)
            clients = self._clients_in(part, records)
            executable = self._executable((variant, part.has_few_shapes), clients)
            *state, own = executable([*shared, clients], cancellation)
            if totals is not None:
                captured = (given[slot] for slot in stage.merge_shared)
                state = list(self._merge([*totals, *state, *captured], cancellation))
            totals = state
            if part.sizes is not None:
                columns = map(_ungrouped, own.columns, types_of(stage.outputs))
                own = Records(len(part.positions), columns)
            outputs.append(own)
        order = np.argsort(np.concatenate([part.positions for part in parts]))
        return [*(totals or ()), packing.concatenate(outputs, types_of(stage.outputs)).take(order)]

    def _clients_in(self, part: Part, records: Records) -> Records | Groups:
        if part.variant is None or part.sizes is None:
            return records.take(part.positions)
        types, members = types_of(self._stage.inputs), Sliced.of_lengths(part.positions, part.sizes)
        return Groups(records, types, members, part.has_few_shapes, part.variant.unrolled)

    def _has_factors(self, variant: Variant | None) -> bool:
        weights = self._plan_for(variant).weights if variant else ()
        return any(weight.why_formed is None for weight in weights)

    def _new_parts(self, records: Records, limits: Limits) -> list[Part]:
        return schedule.parts_of(self._stage, records, self._plan_for, limits)

    def _new_plan(self, variant: Variant) -> LockstepPlan | None:
        try:
            return plan_lockstep(self._stage, self._open_leaf, variant)
        except UnsuitableError:
            return None

    def _new_executable(self, key: tuple[Variant | None, bool], example: Any) -> Executable:
        variant, _ = key
        stage = self._stage if variant is None else self._plan_for(variant).stage
        return self._library.compile_stage(stage, example)

    @cached_property
    def _merge(self) -> Executable:
        return self._library.compile_block(self._stage.merge.block)


def _once_each(function: Callable[..., Any], key: Callable[..., Any]) -> Callable[..., Any]:
    cache = cachetools.LRUCache[Any, Any](16)
    return cachetools.cached(cache, key, condition=threading.Condition())(function)


def _ungrouped(column: Any, type_: Any) -> Column:
    """A column with a value for each client, from one with a value for each group."""
    if isinstance(column, Sliced):
        return Stacked(column.data, np.arange(len(column.data)))
    groups = Records(len(column.lengths), [column])
    return packing.stack([[x] for (group,) in groups for x in np.asarray(group)], [type_]).columns[
        0
    ]
