"""Runs a stage on the calling thread, by the fused path or the general one."""

from collections.abc import Sequence

import attrs

from fedra.backends.protocol import Backend, Cancellation
from fedra.data import packing
from fedra.data.clients import Clients
from fedra.data.columns import Atom, Records
from fedra.errors import ExecutionError
from fedra.executors.compilation import Compiler, Route
from fedra.executors.host import HostMachine
from fedra.planner.stages import ClientStage, ServerStage
from fedra.planner.steps import types_of
from fedra.types import dtypes


@attrs.frozen
class Outcome:
    """What a run gave: atoms and, for a client stage, the clients' kept and fetched slots."""

    atoms: Sequence[Atom]
    route: Route
    graph_calls: int
    records: Records = attrs.field(factory=lambda: Records(0, ()))


@attrs.frozen
class StageRunner:
    compiler: Compiler
    backends: tuple[Backend, ...]
    cancellation: Cancellation = attrs.field(factory=Cancellation)

    def run_server_stage(self, stage: ServerStage, arguments: Sequence[Atom]) -> Outcome:
        route = self.compiler.route(stage, self.backends)
        if route.fused_by is None:
            return self._server_stage_in_steps(stage, route, arguments)
        executable = self.compiler.server_stage(stage, route.fused_by)
        try:
            return Outcome(executable(arguments, self.cancellation), route, graph_calls=1)
        except ExecutionError:
            self._server_stage_in_steps(stage, route, arguments)  # It can say what failed.
            raise

    def run_shard(self, stage: ClientStage, shared: Sequence[Atom], shard: Clients) -> Outcome:
        route = self.compiler.route(stage, self.backends)
        if route.fused_by is None:
            return self._shard_in_steps(stage, route, shared, shard)
        records = _without_unused_strings(stage, shard.records)
        executable = self.compiler.client_stage(stage, route.fused_by, records)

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
            self._shard_in_steps(stage, route, shared, shard.take(slice(start, stop)))
            # The failure comes from chance, or from the state that several clients build up.
            self._shard_in_steps(stage, route, shared, shard)
            raise
        return Outcome(state, route, 1, outputs)

    def merge(
        self, stage: ClientStage, shared: Sequence[Atom], shards: Sequence[Outcome]
    ) -> Outcome:
        """Combines the outcomes of shards, in their order."""
        values = dict(zip(stage.shared, shared, strict=True))
        captured = [values[slot] for slot in stage.merge_shared]
        state, calls = shards[0].atoms, sum(shard.graph_calls for shard in shards)
        for shard in shards[1:]:
            merged = self.run_server_stage(stage.merge, [*state, *shard.atoms, *captured])
            state, calls = merged.atoms, calls + merged.graph_calls
        records = packing.concatenate([shard.records for shard in shards], types_of(stage.outputs))
        return Outcome(state, shards[0].route, calls, records)

    def _server_stage_in_steps(
        self, stage: ServerStage, route: Route, arguments: Sequence[Atom]
    ) -> Outcome:
        machine = HostMachine(self.compiler.leaves(route), self.cancellation)
        return Outcome(machine.run(stage.block, {}, arguments), route, machine.graph_calls)

    def _shard_in_steps(
        self, stage: ClientStage, route: Route, shared: Sequence[Atom], shard: Clients
    ) -> Outcome:
        machine = HostMachine(self.compiler.leaves(route), self.cancellation)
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
        return Outcome(
            state, route, machine.graph_calls, packing.stack(outputs, types_of(stage.outputs))
        )


def _without_unused_strings(stage: ClientStage, records: Records) -> Records:
    """A backend must convert strings, so it gets only those of the shard's own clients."""
    types = types_of(stage.inputs)
    has_strings = dtypes.storage_of(dtypes.STRING) in packing.packed_dtypes(types)
    return packing.compact(records, types) if has_strings else records
