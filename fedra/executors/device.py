"""The executor that does the work, on this machine's backends."""

import asyncio
import contextlib
import contextvars
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from fedra.backends.protocol import Cancellation
from fedra.backends.registry import BackendSpec, to_backends
from fedra.cores import core_count, threads_per_op
from fedra.data import arrays
from fedra.data.bound import Arrange, Census, DescribeRows, HeldView
from fedra.data.clients import Clients
from fedra.data.columns import Records
from fedra.data.followers import DrawSeeds
from fedra.data.secure_steps import SecureStep
from fedra.data.state import Pin, Recall, Remember
from fedra.data.table import Table
from fedra.data.values import Value
from fedra.errors import CohortError, TypeCheckError
from fedra.executors.compilation import Compiler
from fedra.executors.context import CallContext, StageReport, current_call
from fedra.executors.deferring import DeferringExecutor
from fedra.executors.protocol import Callee
from fedra.executors.stage_runs import Outcome, StageRunner
from fedra.executors.state_store import StateStore
from fedra.executors.tasks import concurrently, planned
from fedra.executors.tuning import Tuner
from fedra.ir.program import Function
from fedra.planner.plans import Plan
from fedra.planner.stages import ClientStage, ServerStage, Stage

T = TypeVar("T")


class DeviceExecutor(DeferringExecutor):
    """Runs leaves, stages, and programs that involve no clients, off the event loop.

    Args:
        backends: A preference list. Each leaf runs on the first backend that can run it.
        threads: Into how many shards to cut the clients of a stage. By default, one for each core.
        datasets: The tables that `held` refers to. This, `states` and `tuner` are for Fedra's own
            runtimes, and may change.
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
        self._running: set[Cancellation] = set()
        # More threads than cores, so that a long call does not hold up the others.
        self._pool = ThreadPoolExecutor(
            max(32, 4 * self._shards), thread_name_prefix="fedra-device"
        )

    def call_and_wait(self, plan: Plan, parts: Sequence[Any], call: CallContext) -> list[Any]:
        """Runs a plan that involves no clients, at a fraction of what the event loop would add."""
        with self._runner(call) as runner:
            # On another thread, so that Ctrl-C can reach this one.
            return self._pool.submit(_run_whole, runner, plan, parts, call).result()

    async def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for cancellation in list(self._running):
            cancellation.cancel()
        self._states.close()
        self._compiler = Compiler()

    async def _call(self, function: Callee, argument: Value | None) -> Value:
        parts, call = argument.parts if argument else (), current_call()
        match function:
            case HeldView() | Census() | DescribeRows():
                return await self._in_thread(function.read, self._datasets)
            case Recall() | Remember() | Pin():
                return await self._in_thread(self._states.apply, function, argument)
            case Arrange() | DrawSeeds():
                return await self._in_thread(function.apply, argument)
            case SecureStep():
                from fedra.executors.secure.participant import take_step

                return await self._in_thread(take_step, function, parts)
        with self._runner(call) as runner:
            if isinstance(function, ClientStage):
                results = await self._run_client_stage(runner, function, parts, call)
            elif isinstance(function, ServerStage):
                results = await self._in_thread(_run_server_stage, runner, function, parts, call)
            elif (
                isinstance(function, Function)
                and not (plan := await planned(function)).client_stages
            ):
                results = await self._in_thread(_run_whole, runner, plan, parts, call)
            else:
                raise TypeCheckError(
                    f"{function!r} involves clients, so it needs a FederatingExecutor."
                )
        return Value(function.type_signature.result, results)

    @contextlib.contextmanager
    def _runner(self, call: CallContext) -> Iterator[StageRunner]:
        """Whatever it still does when the block ends is cancelled."""
        runner = StageRunner(self._compiler, call.backends or self.backends, self.tuner)
        self._running.add(runner.cancellation)
        try:
            yield runner
        finally:
            self._running.discard(runner.cancellation)
            runner.cancellation.cancel()

    async def _run_client_stage(
        self, runner: StageRunner, stage: ClientStage, parts: Sequence[Any], call: CallContext
    ) -> list[Any]:
        started = time.perf_counter()
        shared, cohort = parts[: len(stage.shared)], _zipped(parts[len(stage.shared) :])
        outcome = await self._run_shards(runner, stage, shared, cohort)
        _record(call, stage, outcome, started)
        return _client_results(stage, cohort, outcome)

    async def _run_shards(
        self, runner: StageRunner, stage: ClientStage, shared: Sequence[Any], cohort: Clients
    ) -> Outcome:
        shards = [cohort]
        if self._shards > 1 and len(cohort) > 1:
            cuts = arrays.balanced_cuts(cohort.records.costs(), self._shards)
            shards = [cohort.take(cut) for cut in cuts if cut.start < cut.stop]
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


def _run_whole(
    runner: StageRunner, plan: Plan, parts: Sequence[Any], call: CallContext
) -> list[Any]:
    values: dict[Any, Any] = {**plan.constants, **dict(zip(plan.parameters, parts, strict=True))}
    for stage in plan.phases:
        assert isinstance(stage, ServerStage)
        results = _run_server_stage(
            runner, stage, [values[slot] for slot in stage.block.parameters], call
        )
        values.update(zip(stage.block.results, results, strict=True))
    return [values[slot] for slot in plan.results]


def _run_server_stage(
    runner: StageRunner, stage: ServerStage, parts: Sequence[Any], call: CallContext
) -> list[Any]:
    started = time.perf_counter()
    outcome = runner.run_server_stage(stage, parts)
    _record(call, stage, outcome, started)
    return list(outcome.atoms)


def _record(call: CallContext, stage: Stage, outcome: Outcome, started: float) -> None:
    report = StageReport(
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
    call.recorder.stages.append(report)


def _zipped(bundles: Sequence[Clients]) -> Clients:
    if len(bundles) == 1:
        return bundles[0]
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
        for bundle in stage.results
    ]
    return [np.array(len(cohort), np.int64), *outcome.atoms, *bundles]
