"""Runs a stage on the calling thread, by the fused path or the general one, with fallback."""

import functools
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import attrs

from fedra.backends.numpy import NumPyMachine
from fedra.backends.protocol import Backend, Cancellation
from fedra.cores import threads_per_op
from fedra.errors import ExecutionError
from fedra.executors.device import totals
from fedra.executors.device.compilation import BackendFailedError, Compiler
from fedra.executors.device.routing import BackendFailure, Route, Runnable
from fedra.executors.device.tuning import Candidate, Tuner
from fedra.planner.stages import ClientStage, ServerStage
from fedra.planner.steps import types_of
from fedra.types import dtypes
from fedra.values import packing
from fedra.values.clients import Clients
from fedra.values.columns import Atom, Records

_NO_RECORDS = Records(0, ())

_log = logging.getLogger("fedra.backends")


@attrs.frozen
class Outcome:
    """What a run gave: atoms and, for a client stage, the clients' kept and fetched slots.

    Attributes:
        fallbacks: What each backend that was chosen, and then failed, had to say.
        is_quick: Whether the next run is sure to take only a moment for each client.
    """

    atoms: Sequence[Atom]
    graph_calls: int
    records: Records = _NO_RECORDS
    is_fused: bool = False
    backends: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()
    is_quick: bool = False


@attrs.frozen
class StageRunner:
    compiler: Compiler
    backends: tuple[Backend, ...]
    tuner: Tuner | None = None
    cancellation: Cancellation = attrs.field(factory=Cancellation)

    def run_server_stage(self, stage: ServerStage, arguments: Sequence[Atom]) -> Outcome:
        run = functools.partial(self._server_stage, stage, arguments)
        return self._by_first_that_works(stage, run, 0, lambda route, _: run(route))

    def run_shard(
        self,
        stage: ClientStage,
        shared: Sequence[Atom],
        shards: int,
        cores: int,
        index: int,
        shard: Clients,
    ) -> Outcome:
        """Runs one of several shards that share the cores."""

        def run(route: Route, clients: Clients = shard, index: int = index) -> Outcome:
            threads_per_op.set(max(1, cores // shards))
            return self._shard(stage, shared, clients, index, route)

        def trial(route: Route, clients: int | None) -> Outcome:
            # A shard that had the machine to itself would flatter a backend that spreads out.
            run_sample = functools.partial(run, route, shard.take(slice(clients)))
            with ThreadPoolExecutor(shards) as pool:
                first, *_ = pool.map(run_sample, range(shards))
            return first

        return self._by_first_that_works(stage, run, index, trial if len(shard) else None)

    def merge(
        self, stage: ClientStage, shared: Sequence[Atom], shards: Sequence[Outcome]
    ) -> Outcome:
        """Combines the outcomes of shards, in their order. It leaves their records out.

        The first outcome's arrays may be written over.
        """
        values = dict(zip(stage.shared, shared, strict=True))
        captured = [values[slot] for slot in stage.merge_shared]
        state, calls = shards[0].atoms, sum(shard.graph_calls for shard in shards)
        for shard in shards[1:]:
            if totals.is_merged_in_place(stage):
                state = totals.merged_in_place(state, shard.atoms, stage)
                continue
            merged = self.run_server_stage(stage.merge, [*state, *shard.atoms, *captured])
            state, calls = merged.atoms, calls + merged.graph_calls
        names = {
            field: tuple(dict.fromkeys(name for s in shards for name in getattr(s, field)))
            for field in ("backends", "devices", "fallbacks")
        }
        is_fused, is_quick = all(s.is_fused for s in shards), all(s.is_quick for s in shards)
        return Outcome(state, calls, _NO_RECORDS, is_fused, is_quick=is_quick, **names)

    def _by_first_that_works(
        self,
        stage: Runnable,
        run: Callable[[Route], Outcome],
        shard: int,
        trial: Callable[[Route, int | None], Outcome] | None,
    ) -> Outcome:
        """Starts again each time that a backend fails, without that backend for that part."""
        start = Candidate(self.backends)
        if self.tuner is not None:
            start = self.tuner.best(stage, self.backends, self.compiler, trial)
        failures: tuple[BackendFailure, ...] = ()
        while True:
            route = self.compiler.route(stage, start.backends, start.setbacks + failures)
            if error := route.error(failures):
                raise error
            try:
                outcome = run(route)
                break
            except BackendFailedError as failure:
                failures += (failure.setback,)
        devices = (self.compiler.device(backend, shard)[0] for backend in route.backends)
        return Outcome(
            outcome.atoms,
            outcome.graph_calls,
            outcome.records,
            is_fused=route.fused_by is not None,
            backends=tuple(dict.fromkeys(backend.name for backend in route.backends)),
            devices=tuple(dict.fromkeys(filter(None, devices))),
            fallbacks=tuple(_reported(stage, setback) for setback in failures),
            is_quick=route.is_quick and not failures,
        )

    def _server_stage(self, stage: ServerStage, arguments: Sequence[Atom], route: Route) -> Outcome:
        if route.fused_by is None:
            return self._server_stage_in_steps(stage, route, arguments)
        executable = self.compiler.server_stage(stage, route.fused_by)
        try:
            return Outcome(executable(arguments, self.cancellation), graph_calls=1)
        except ExecutionError:
            self._server_stage_in_steps(stage, route, arguments)  # It can say what failed.
            raise

    def _shard(
        self, stage: ClientStage, shared: Sequence[Atom], shard: Clients, index: int, route: Route
    ) -> Outcome:
        in_steps = functools.partial(self._shard_in_steps, stage, route, shared, index)
        if route.fused_by is None:
            return in_steps(shard)
        records = _without_unused_strings(stage, shard.records)
        executable = self.compiler.client_stage(stage, route.fused_by, records, index)

        def fails(clients: slice) -> bool:
            try:
                executable([*shared, records.take(clients)], self.cancellation)
            except ExecutionError:
                return True
            return False

        try:
            *state, outputs = executable([*shared, records], self.cancellation)
        except ExecutionError:
            # A graph cannot say which client it was at. Halving finds it for the cost of one run.
            start, stop = 0, len(shard)
            while stop - start > 1:
                middle = (start + stop) // 2
                start, stop = (start, middle) if fails(slice(start, middle)) else (middle, stop)
            in_steps(shard.take(slice(start, stop)))
            # The failure comes from chance, or from the state that several clients build up.
            in_steps(shard)
            raise
        return Outcome(state, 1, outputs)

    def _server_stage_in_steps(
        self, stage: ServerStage, route: Route, arguments: Sequence[Atom]
    ) -> Outcome:
        machine = NumPyMachine(self.compiler.leaves(route), self.cancellation)
        return Outcome(machine.run(stage.block, {}, arguments), machine.graph_calls)

    def _shard_in_steps(
        self, stage: ClientStage, route: Route, shared: Sequence[Atom], index: int, shard: Clients
    ) -> Outcome:
        machine = NumPyMachine(self.compiler.leaves(route, index), self.cancellation)
        values = dict(zip(stage.shared, shared, strict=True))
        state, outputs = machine.run(stage.start, values, ()), []
        for position, atoms in enumerate(shard.records):
            values.update(zip(stage.inputs, atoms, strict=True))
            try:
                results = machine.run(stage.step, values, state)
            except ExecutionError as error:
                raise error.at(client=shard.id_at(position)) from None
            state = results[: len(state)]
            outputs.append(results[len(state) :])
        return Outcome(state, machine.graph_calls, packing.stack(outputs, types_of(stage.outputs)))


def _reported(stage: Runnable, setback: BackendFailure) -> str:
    """The line of a report. What may quote data goes only to this process's log."""
    names = {leaf.digest: leaf.name for leaf in stage.leaves}
    what = f"run {names[setback.digest]}" if setback.digest in names else "fuse the stage"
    line = f"{setback.backend.name} could not {what}: {setback.reason}"
    _log.info("%s. %s", line, setback.detail)
    return line


def _without_unused_strings(stage: ClientStage, records: Records) -> Records:
    """A backend must convert strings, so it gets only those of the shard's own clients."""
    types = types_of(stage.inputs)
    has_strings = dtypes.storage_of(dtypes.STRING) in packing.packed_dtypes(types)
    return packing.compact(records, types) if has_strings else records
