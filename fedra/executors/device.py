"""The executor that does the work, on this machine's backends."""

import asyncio
import contextvars
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from fedra.backends.registry import BackendSpec, to_backends
from fedra.cores import core_count, threads_per_op
from fedra.data import arrays
from fedra.data.bound import Arrange, Census, DescribeRows, HeldView
from fedra.data.clients import Clients
from fedra.data.columns import Records
from fedra.data.followers import DrawSeeds
from fedra.data.state import Pin, Recall, Remember
from fedra.data.table import Table
from fedra.data.values import Value
from fedra.errors import CohortError, TypeCheckError
from fedra.executors.compilation import Compiler
from fedra.executors.context import StageReport, current_call
from fedra.executors.deferring import DeferringExecutor
from fedra.executors.protocol import Callee
from fedra.executors.stage_runs import Outcome, StageRunner
from fedra.executors.state_store import StateStore
from fedra.executors.tasks import concurrently, planned
from fedra.executors.tuning import Tuner
from fedra.ir.leaf import Leaf
from fedra.ir.program import Function, Program
from fedra.planner.stages import ClientStage, ServerStage

T = TypeVar("T")


class DeviceExecutor(DeferringExecutor):
    """Runs leaves, stages, and programs that involve no clients, off the event loop.

    Args:
        backends: A preference list. Each leaf runs on the first backend that can run it.
        threads: Into how many shards to cut the clients of a stage. By default, one for each core.
        datasets: The tables that `held` refers to.
        states: Where to keep the state of those tables' clients.
        tuner: Chooses among backends by measurement.
    """

    def __init__(
        self,
        backends: BackendSpec = None,
        *,
        threads: int | None = None,
        datasets: Mapping[str, Table] | None = None,
        states: StateStore | None = None,
        tuner: Tuner | None = None,
    ) -> None:
        self.backends = to_backends(backends)
        self.tuner = tuner
        self._shards = threads or core_count()
        self._datasets = datasets or {}
        self._states = states or StateStore()
        self._compiler = Compiler()
        # More threads than cores, so that a long call does not hold up the others.
        self._pool = ThreadPoolExecutor(
            max(32, 4 * self._shards), thread_name_prefix="fedra-device"
        )

    async def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._states.close()
        self._compiler = Compiler()

    async def _call(self, function: Callee, argument: Value | None) -> Value:
        parts: Sequence[Any] = argument.parts if argument else ()
        match function:
            case HeldView() | Census() | DescribeRows():
                return await self._in_thread(function.read, self._datasets)
            case Recall() | Remember() | Pin():
                return await self._in_thread(self._states.apply, function, argument)
            case Arrange() | DrawSeeds():
                return await self._in_thread(function.apply, argument)
            case ServerStage() | ClientStage():
                parts = await self._run_stage(function, parts)
            case Leaf() | Program():
                parts = await self._run_whole(function, parts)
            case _:
                raise TypeCheckError(f"{function!r} needs a FederatingExecutor.")
        return Value(function.type_signature.result, parts)

    async def _run_whole(self, function: Function, parts: Sequence[Any]) -> list[Any]:
        plan = await planned(function)
        values: dict[Any, Any] = {
            **plan.constants,
            **dict(zip(plan.parameters, parts, strict=True)),
        }
        for stage in plan.phases:
            if not isinstance(stage, ServerStage):
                raise TypeCheckError(
                    f"{function.name} involves clients, so it needs a FederatingExecutor."
                )
            results = await self._run_stage(
                stage, [values[slot] for slot in stage.block.parameters]
            )
            values.update(zip(stage.block.results, results, strict=True))
        return [values[slot] for slot in plan.results]

    async def _run_stage(
        self, stage: ServerStage | ClientStage, parts: Sequence[Any]
    ) -> Sequence[Any]:
        call, started = current_call(), time.perf_counter()
        runner = StageRunner(self._compiler, call.backends or self.backends, self.tuner)
        try:
            if isinstance(stage, ServerStage):
                outcome = await self._in_thread(runner.run_server_stage, stage, parts)
                results = outcome.atoms
            else:
                shared, cohort = parts[: len(stage.shared)], _zipped(parts[len(stage.shared) :])
                outcome = await self._run_shards(runner, stage, shared, cohort)
                results = _client_results(stage, cohort, outcome)
        except BaseException:
            runner.cancellation.cancel()
            raise
        call.recorder.stages.append(
            StageReport(
                stage=stage.index,
                worker=call.worker,
                path="fused" if outcome.is_fused else "general",
                backends=outcome.backends,
                clients=outcome.records.count,
                graph_calls=outcome.graph_calls,
                seconds=time.perf_counter() - started,
                devices=outcome.devices,
                fallbacks=outcome.fallbacks,
            )
        )
        return results

    async def _run_shards(
        self, runner: StageRunner, stage: ClientStage, shared: Sequence[Any], cohort: Clients
    ) -> Outcome:
        cuts = [
            cut
            for cut in arrays.balanced_cuts(cohort.records.costs(), self._shards)
            if cut.start < cut.stop
        ]
        shards = [cohort.take(cut) for cut in cuts] or [cohort]
        share = max(1, min(self._shards, core_count()) // len(shards))

        def run(index: int, shard: Clients) -> Outcome:
            threads_per_op.set(share)
            return runner.run_shard(stage, shared, shard, index)

        outcomes = await concurrently(
            self._in_thread(contextvars.Context().run, run, *each) for each in enumerate(shards)
        )
        return (
            outcomes[0]
            if len(outcomes) == 1
            else await self._in_thread(runner.merge, stage, shared, outcomes)
        )

    def _in_thread(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._pool, function, *args)


def _zipped(bundles: Sequence[Clients]) -> Clients:
    first = max(bundles, key=lambda bundle: bundle.has_ids)
    for bundle in bundles:
        if len(bundle) != len(first) or (
            bundle.has_ids and not np.array_equal(bundle.ids, first.ids)
        ):
            raise CohortError(
                "The arguments have different clients. Choose the same ones from each."
            )
    return Clients(first.ids, Records(len(first), [c for b in bundles for c in b.records.columns]))


def _client_results(stage: ClientStage, cohort: Clients, outcome: Outcome) -> list[Any]:
    columns = iter(outcome.records.columns)
    bundles = [
        Clients(cohort.ids, Records(len(cohort), itertools.islice(columns, len(bundle.slots))))
        for bundle in (stage.kept, *stage.fetched)
    ]
    return [np.array(len(cohort), np.int64), *outcome.atoms, *bundles]
