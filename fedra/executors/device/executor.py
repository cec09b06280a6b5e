"""The executor that runs stages on this machine's backends, at the driver or at a worker."""

import asyncio
import contextvars
import functools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from fedra.backends.protocol import Cancellation, holds_values
from fedra.backends.registry import BackendSpec, to_backends
from fedra.cores import core_count
from fedra.data.site_functions.base import SiteFunction
from fedra.data.site_functions.client_keyed import DrawSeeds
from fedra.data.site_functions.dataset_views import (
    Arrange,
    Census,
    DescribeColumns,
    DescribeRows,
    HeldView,
)
from fedra.data.site_functions.participation import Quorum
from fedra.data.site_functions.release_terms import NeedsSecureSums
from fedra.data.site_functions.secure_steps import SecureStep
from fedra.data.tables.table import Table
from fedra.errors import TypeCheckError
from fedra.executors.context import CallContext, StageReport, current_call
from fedra.executors.device.cohorts import WAVE_CLIENTS, Cohort, result_bundles
from fedra.executors.device.compilation import Compiler
from fedra.executors.device.memory_limit import memory_limit
from fedra.executors.device.outcomes import Outcome
from fedra.executors.device.stage_runs import StageRunner
from fedra.executors.device.tuning import Tuner, TuningLevel
from fedra.executors.layers import Evaluator
from fedra.executors.protocol import Callee
from fedra.executors.tasks import concurrently, planned
from fedra.ir.program import Function
from fedra.paths import FilePath
from fedra.planner.accumulators import RUN_LENGTH
from fedra.planner.plans import Plan
from fedra.planner.stages import ClientStage, ServerStage, Stage
from fedra.values.clients import Clients
from fedra.values.device_arrays import on_host
from fedra.values.value import Value

T = TypeVar("T")
# What identifies a compiled stage: its digest, the backends and, for clients, the number of shards.
_Variant = tuple[Any, ...]

# Up to this many clients, a quick stage is over before another thread would have woken.
_FEW_CLIENTS = 8
_QUICK_STAGES_KEPT = 256


class DeviceExecutor(Evaluator):
    """An executor that runs leaves, stages, and programs that involve no clients.

    Work runs on a thread pool, unless it is known to take less time than waking a thread does.

    Args:
        backends: A preference list. Each leaf runs on the first backend that can run it.
        threads: Into how many shards to cut the clients of a stage. By default, one for each core.
            There are fewer if together they would need over half of the machine's memory.
        tuning_file: As for `local`. So is `tuning_level`.
    """

    def __init__(
        self,
        backends: BackendSpec = None,
        *,
        threads: int | None = None,
        tuning_file: FilePath | None = None,
        tuning_level: TuningLevel | None = None,
    ) -> None:
        self.backends = to_backends(backends)
        self._tuner = Tuner.of_options(tuning_file, tuning_level)
        self._shards = threads or core_count()
        self._cores = min(self._shards, core_count())
        self._memory = memory_limit() // 2
        self._compiler = Compiler()
        self._running: set[Cancellation] = set()
        # The stages that are compiled, and quick enough to run on the event loop.
        self._quick: set[_Variant] = set()
        # More threads than cores, so that a long call does not hold up the others.
        self._pool = ThreadPoolExecutor(
            max(32, 4 * self._shards), thread_name_prefix="fedra-device"
        )

    async def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for cancellation in list(self._running):
            cancellation.cancel()
        self._compiler, self._quick = Compiler(), set()

    def _limit_memory(self, max_bytes: int) -> None:
        """Has the shards of a stage fit in less than the machine would allow them."""
        self._memory = min(self._memory, max_bytes)

    def _call_and_wait(self, plan: Plan, parts: Sequence[Any], call: CallContext) -> list[Any]:
        """Runs a plan that involves no clients, at a fraction of what the event loop would add."""
        runner = self._start(call)
        try:
            if all((stage.digest, runner.backends) in self._quick for stage in plan.stages):
                return self._run_whole(runner, plan, parts, call)
            # On another thread, so that Ctrl-C can reach this one.
            return self._pool.submit(self._run_whole, runner, plan, parts, call).result()
        finally:
            self._stop(runner)

    async def _call(self, function: Callee, argument: Value | None) -> Value:
        if isinstance(function, SiteFunction):
            return await self._call_site_function(function, argument, {})
        parts, call = argument.parts if argument else (), current_call()
        runner = self._start(call)
        try:
            if isinstance(function, ClientStage):
                results = await self._run_client_stage(runner, function, parts, call)
            elif isinstance(function, ServerStage):
                run = self._where_to_run((function.digest, runner.backends))
                results = await run(self._run_server_stage, runner, function, parts, call)
            elif (
                isinstance(function, Function)
                and not (plan := await planned(function)).client_stages
            ):
                results = await self._in_thread(self._run_whole, runner, plan, parts, call)
            else:
                raise TypeCheckError(
                    f"{function!r} involves clients, so it needs a FederatingExecutor."
                )
        finally:
            self._stop(runner)
        return Value(function.type_signature.result, results)

    async def _call_site_function(
        self, function: SiteFunction, argument: Value | None, datasets: Mapping[str, Table]
    ) -> Value:
        match function:
            case HeldView() | Census() | DescribeRows() | DescribeColumns() | Quorum():
                return await self._in_thread(function.read, datasets)
            case NeedsSecureSums():
                return function.answer()
            case Arrange() if argument:
                return function.apply(argument)
            case DrawSeeds():
                return await self._in_thread(function.apply, argument)
            case SecureStep():
                from fedra.executors.secure.participant import take_step  # Its ciphers load slowly.

                return await self._in_thread(
                    take_step, function, on_host(argument.parts) if argument else ()
                )
        raise TypeCheckError("This ClientState is at workers. Use the runtime that they belong to.")

    def _start(self, call: CallContext) -> StageRunner:
        runner = StageRunner(self._compiler, call.backends or self.backends, self._tuner)
        self._running.add(runner.cancellation)
        return runner

    def _stop(self, runner: StageRunner) -> None:
        self._running.discard(runner.cancellation)
        runner.cancellation.cancel()

    def _run_whole(
        self, runner: StageRunner, plan: Plan, parts: Sequence[Any], call: CallContext
    ) -> list[Any]:
        values: dict[Any, Any] = {
            **plan.constants,
            **dict(zip(plan.parameters, parts, strict=True)),
        }
        for stage in plan.phases:
            assert isinstance(stage, ServerStage)
            arguments = [values[slot] for slot in stage.block.parameters]
            results = self._run_server_stage(runner, stage, arguments, call)
            values.update(zip(stage.block.results, results, strict=True))
        return [values[slot] for slot in plan.results]

    def _run_server_stage(
        self, runner: StageRunner, stage: ServerStage, parts: Sequence[Any], call: CallContext
    ) -> list[Any]:
        started = time.perf_counter()
        outcome = runner.run_server_stage(stage, parts)
        self._note_if_quick((stage.digest, runner.backends), outcome)
        _record(call, stage, outcome, 0, started)
        return list(outcome.atoms)

    async def _run_client_stage(
        self, runner: StageRunner, stage: ClientStage, parts: Sequence[Any], call: CallContext
    ) -> list[Any]:
        started = time.perf_counter()
        shared, cohort = parts[: len(stage.shared)], Cohort(parts[len(stage.shared) :])
        count, has_views = len(cohort), cohort.has_views
        is_few = 0 < count <= _FEW_CLIENTS and not has_views
        key = (stage.digest, runner.backends, min(count, self._shards)) if is_few else None
        run = self._where_to_run(key)
        outcomes: list[Outcome] = []
        outputs: list[Clients] = []
        most = self._shards
        merge = run
        if any(map(holds_values, runner.backends)):
            most = await self._in_thread(runner.shard_count, stage, most)
        elif all(stage.combiners) and not stage.is_large:
            merge = _on_loop
        wave_size = RUN_LENGTH * most if stage.sums_in_float32 else WAVE_CLIENTS
        cut = self._in_thread if has_views or stage.is_large else _on_loop
        rest: Cohort | None = cohort
        while rest is not None:
            shards, rest = await cut(rest.next_wave, wave_size, stage, most, self._memory)
            step = functools.partial(runner.run_shard, stage, shared, len(shards), self._cores)
            outcomes += await concurrently(
                [run(contextvars.Context().run, step, *each) for each in enumerate(shards)]
            )
            if stage.results:
                records = [outcome.records for outcome in outcomes[-len(shards) :]]
                outputs += map(Clients, (shard.ids for shard in shards), records)
            if len(outcomes) > 1:
                outcomes = [await merge(runner.merge, stage, shared, outcomes)]
            del shards  # Rows that were loaded for this wave can go before the next are loaded.
        (outcome,) = outcomes
        join = run if len(outputs) > 1 else _on_loop
        bundles = await join(result_bundles, stage, outputs) if outputs else []
        if run is not _on_loop:
            self._note_if_quick(key, outcome)
        _record(call, stage, outcome, count, started)
        return [np.array(count, np.int64), *outcome.atoms, *bundles]

    def _note_if_quick(self, key: _Variant | None, outcome: Outcome) -> None:
        if key is not None and outcome.is_quick:
            if len(self._quick) > _QUICK_STAGES_KEPT:
                self._quick = set()
            self._quick.add(key)

    def _where_to_run(self, key: _Variant | None) -> Callable[..., Awaitable[Any]]:
        return _on_loop if key in self._quick else self._in_thread

    def _in_thread(self, function: Callable[..., T], *args: Any) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._pool, function, *args)


async def _on_loop(function: Callable[..., T], *args: Any) -> T:
    return function(*args)


def _record(
    call: CallContext, stage: Stage, outcome: Outcome, clients: int, started: float
) -> None:
    report = StageReport(
        stage=stage.index,
        worker=call.worker,
        path="fused" if outcome.is_fused else "general",
        backends=outcome.backends,
        clients=clients,
        graph_calls=outcome.graph_calls,
        seconds=time.perf_counter() - started,
        devices=outcome.devices,
        fallbacks=outcome.fallbacks,
    )
    call.recorder.stages.append(report)
