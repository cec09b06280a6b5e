"""Runs a stage on the calling thread of a driver or a worker, by the fused or the general path.

If a backend fails, the stage is run again without it.
"""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import attrs

from fedra.backends.numpy.machine import NumPyMachine
from fedra.backends.protocol import Backend, Cancellation, holds_values
from fedra.cores import threads_per_op
from fedra.errors import ExecutionError, OutOfMemoryError
from fedra.executors.device import totals
from fedra.executors.device.compilation import BackendFailedError, Compiler
from fedra.executors.device.outcomes import Outcome
from fedra.executors.device.routing import BackendFailure, Route, Runnable
from fedra.executors.device.tuning import Candidate, Trial, Tuner
from fedra.planner.stages import ClientStage, ServerStage
from fedra.planner.steps import types_of
from fedra.types import dtypes
from fedra.values import packing
from fedra.values.clients import Clients
from fedra.values.columns import Atom, Records
from fedra.values.device_arrays import DeviceArray, on_host

_log = logging.getLogger("fedra.backends")


@attrs.frozen
class StageRunner:
    """A runner of the stages of one call, with that call's backends and cancellation."""

    compiler: Compiler
    backends: tuple[Backend, ...]
    tuner: Tuner | None = None
    cancellation: Cancellation = attrs.field(factory=Cancellation)

    def run_server_stage(self, stage: ServerStage, arguments: Sequence[Atom]) -> Outcome:
        run = functools.partial(self._server_stage, stage, arguments)
        return self._by_first_that_works(stage, run, 0, lambda route, _: run(route))

    def shard_count(self, stage: ClientStage, threads: int) -> int:
        """A stage has a shard for each thread, or for each device that has its own memory."""
        backend = self.compiler.route(stage, self.backends, ()).fused_by
        return len(self.compiler.devices(backend)) if holds_values(backend) else threads

    def run_shard(
        self,
        stage: ClientStage,
        shared: Sequence[Atom],
        shards: int,
        cores: int,
        index: int,
        shard: Clients,
    ) -> Outcome:
        """Runs one shard, which is number `index` of `shards` that share `cores` cores."""

        def run(route: Route, clients: Clients = shard, index: int = index) -> Outcome:
            threads_per_op.set(max(1, cores // shards))
            return self._shard(stage, shared, clients, index, route)

        def trial(route: Route, clients: int | None) -> Outcome:
            # One copy runs for each shard. A lone copy would favour a backend that uses all cores.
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
            if all(stage.combiners) and DeviceArray not in map(type, state):
                state = totals.merged(state, shard.atoms, stage)
                continue
            merged = self.run_server_stage(stage.merge, [*state, *shard.atoms, *captured])
            state, calls = merged.atoms, calls + merged.graph_calls
        return Outcome(
            state,
            calls,
            is_fused=all(shard.is_fused for shard in shards),
            backends=_distinct(name for shard in shards for name in shard.backends),
            devices=_distinct(name for shard in shards for name in shard.devices),
            fallbacks=_distinct(line for shard in shards for line in shard.fallbacks),
            is_quick=all(shard.is_quick for shard in shards),
        )

    def _by_first_that_works(
        self,
        stage: Runnable,
        run: Callable[[Route], Outcome],
        shard: int,
        trial: Trial | None,
    ) -> Outcome:
        """Runs a stage. Each time that a backend fails, it tries a route that avoids that."""
        start = Candidate(self.backends)
        if self.tuner is not None:
            start = self.tuner.best(stage, self.backends, self.compiler, trial)
        failures: tuple[BackendFailure, ...] = ()
        while True:
            route = self.compiler.route(stage, start.backends, start.avoided + failures)
            if error := route.error(failures):
                raise error
            try:
                outcome = run(route)
                break
            except BackendFailedError as failed:
                failures += (failed.failure,)
        devices = [self.compiler.device(backend, shard)[0] for backend in route.backends]
        return Outcome(
            outcome.atoms,
            outcome.graph_calls,
            outcome.records,
            is_fused=route.fused_by is not None,
            backends=route.backend_names,
            devices=_distinct(filter(None, devices)),
            fallbacks=tuple(_reported(stage, failure) for failure in failures),
            is_quick=route.is_quick and not failures,
        )

    def _server_stage(self, stage: ServerStage, arguments: Sequence[Atom], route: Route) -> Outcome:
        if route.fused_by is None:
            return self._general_server_stage(stage, route, arguments)
        executable = self.compiler.server_stage(stage, route.fused_by)
        try:
            return Outcome(executable(_as_taken(route, arguments), self.cancellation), 1)
        except OutOfMemoryError:
            raise
        except ExecutionError:
            # The general path raises a better error, which names the leaf that failed.
            self._general_server_stage(stage, route, arguments)
            raise

    def _shard(
        self, stage: ClientStage, shared: Sequence[Atom], shard: Clients, index: int, route: Route
    ) -> Outcome:
        run_general = functools.partial(self._general_shard, stage, route, shared, index)
        if route.fused_by is None:
            return run_general(shard)
        records = _without_unused_strings(stage, shard.records)
        executable = self.compiler.client_stage(stage, route.fused_by, records, index)
        shared = _as_taken(route, shared)

        def fails(clients: slice) -> bool:
            try:
                executable([*shared, records.take(clients)], self.cancellation)
            except ExecutionError:
                return True
            return False

        try:
            *state, outputs = executable([*shared, records], self.cancellation)
            return Outcome(state, 1, outputs)
        except OutOfMemoryError:
            if len(shard) < 2:
                raise
        except ExecutionError:
            # A graph cannot say which client failed. Bisection finds it for the cost of one run,
            # and the general path then raises an error that names it.
            start, stop = 0, len(shard)
            while stop - start > 1:
                middle = (start + stop) // 2
                start, stop = (start, middle) if fails(slice(start, middle)) else (middle, stop)
            run_general(shard.take(slice(start, stop)))
            # That client did not fail alone, so the failure comes from chance, or from the state
            # that several clients build up.
            run_general(shard)
            raise
        # This comes after the handler, whose traceback would keep the tensors in memory.
        return self._in_halves(stage, shared, shard, index, route)

    def _in_halves(
        self, stage: ClientStage, shared: Sequence[Atom], shard: Clients, index: int, route: Route
    ) -> Outcome:
        """Runs a shard that does not fit in memory as two, each with only its own rows."""
        middle, halves = len(shard) // 2, []
        for half in (shard.take(slice(middle)), shard.take(slice(middle, None))):
            own = Clients(half.ids, packing.compact(half.records, types_of(stage.inputs)))
            halves.append(self._shard(stage, shared, own, index, route))
        records = packing.concatenate([half.records for half in halves], types_of(stage.outputs))
        return self.merge(stage, shared, halves)._replace(records=records)

    def _general_server_stage(
        self, stage: ServerStage, route: Route, arguments: Sequence[Atom]
    ) -> Outcome:
        machine = NumPyMachine(self.compiler.leaves(route), self.cancellation)
        return Outcome(machine.run(stage.block, {}, on_host(arguments)), machine.graph_calls)

    def _general_shard(
        self, stage: ClientStage, route: Route, shared: Sequence[Atom], index: int, shard: Clients
    ) -> Outcome:
        machine = NumPyMachine(self.compiler.leaves(route, index), self.cancellation)
        values = dict(zip(stage.shared, on_host(shared), strict=True))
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


def _as_taken(route: Route, atoms: Sequence[Atom]) -> Sequence[Atom]:
    """Arguments for a fused stage. Only a backend that holds values takes them on a device."""
    return atoms if holds_values(route.fused_by) else on_host(atoms)


def _distinct(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))


def _reported(stage: Runnable, failure: BackendFailure) -> str:
    """The report's line about a failure. Its detail may quote data, so that is only logged here."""
    names = {leaf.digest: leaf.name for leaf in stage.leaves}
    what = f"run {names[failure.digest]}" if failure.digest in names else "fuse the stage"
    line = f"{failure.backend.name} could not {what}: {failure.reason}"
    _log.info("%s. %s", line, failure.detail)
    return line


def _without_unused_strings(stage: ClientStage, records: Records) -> Records:
    """Drops the strings of clients outside the shard, which a backend would have to convert."""
    types = types_of(stage.inputs)
    has_strings = dtypes.storage_of(dtypes.STRING) in packing.packed_dtypes(types)
    return packing.compact(records, types) if has_strings else records
