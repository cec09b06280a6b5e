"""The `Runtime` at the driver: a stack of executors, and the ways to call computations on it."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import contextvars
import copy
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

import attrs

from fedra.errors import ExecutionError, FedraError, TypeCheckError
from fedra.executors import tasks
from fedra.executors.adapters import as_layer
from fedra.executors.context import CallContext, Recorder, Report, call_context
from fedra.executors.device.executor import DeviceExecutor
from fedra.executors.protocol import Executor
from fedra.executors.request import Call
from fedra.ir.program import Function
from fedra.language.calling import Invocation, Runner, current_runner
from fedra.language.computation import Computation
from fedra.planner.plans import known_plan
from fedra.runtime import background
from fedra.runtime.explaining import Explanation, Topology
from fedra.runtime.options import CallOptions, with_options
from fedra.values.value import Value

_outer_runners = contextvars.ContextVar[tuple[Runner | None, ...]]("outer runners", default=())
# The list of each open `reports` block, with the stack whose calls it collects.
_collectors = contextvars.ContextVar[tuple[tuple["_Stack", list[Report]], ...]](
    "collectors", default=()
)


@attrs.frozen
class Result:
    """The value of a call and the report on it, as `Runtime.run` gives them."""

    value: Any
    report: Report


class Runtime:
    """Runs computations. `local`, `connect`, `listen` and `on_ray` make one, as does an executor.

    Inside `with runtime:` or `async with runtime:`, plain calls of computations run on it. Leaving
    the outermost such block closes it. Any number of threads and tasks may call it at once.

    Attributes:
        address: Where workers dial it, if it listens.
    """

    address: str | None = None
    _topology: Topology | None = None
    # Plain calls that involve no clients go straight to this, if nothing is stacked on it.
    _server: DeviceExecutor | None = None

    def __init__(self, executor: Executor, **options: Unpack[CallOptions]) -> None:
        self._context = with_options(CallContext(), options)
        self._stack = _Stack(executor)
        self._is_owner = True

    async def call(self, computation: Computation, /, *args: Any, **kwargs: Any) -> Any:
        """The value of a call. Cancelling it stops the work."""
        call = self._prepare(computation, args, kwargs)
        return call.read(await background.awaited(self._stack.run(call, self._context, Recorder())))

    async def run(self, computation: Computation, /, *args: Any, **kwargs: Any) -> Result:
        """The value of a call, and a report of how it went."""
        call, recorder = self._prepare(computation, args, kwargs), Recorder()
        started = time.perf_counter()
        value = await background.awaited(self._stack.run(call, self._context, recorder))
        report = recorder.report(time.perf_counter() - started)
        return Result(call.read(value), report)

    @contextlib.contextmanager
    def reports(self) -> Iterator[list[Report]]:
        """Gives a list that gets a report for each plain call that succeeds within a `with` block.

        That includes the calls that other code makes, such as `process.next` and `fit`.
        """
        collected: list[Report] = []
        token = _collectors.set((*_collectors.get(), (self._stack, collected)))
        try:
            yield collected
        finally:
            _collectors.reset(token)

    def explain(self, computation: Computation) -> Explanation:
        """What will run where, by which path, and why. It dials workers, and compiles nothing."""
        if self._topology is None or not isinstance(computation, Computation):
            raise TypeCheckError(
                "explain() takes a computation, on a runtime from local(), connect(), listen() "
                "or on_ray()."
            )
        context = self._context.changed(recorder=Recorder())
        return background.wait(self._topology.explain(computation.definition, context))

    def with_options(self, **options: Unpack[CallOptions]) -> Self:
        """This runtime with other options. Leaving a `with` block of the copy closes nothing."""
        other = copy.copy(self)
        other._context, other._is_owner = with_options(self._context, options), False
        return other

    def close(self) -> None:
        """Fails the calls under way, and frees all that the runtime holds, here and at workers."""
        background.wait(self._stack.close())

    def __enter__(self) -> Self:
        self._stack.count_users(self._is_owner)
        _outer_runners.set((*_outer_runners.get(), current_runner.get()))
        current_runner.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._leave():
            self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        if self._leave():
            await asyncio.shield(background.awaited(self._stack.close()))

    def _prepare(
        self, computation: Computation, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Invocation:
        if not isinstance(computation, Computation):
            raise TypeCheckError(
                f"{computation!r:.80} is not a computation. "
                "Decorate it with tf_computation or federated_computation."
            )
        token = current_runner.set(self)  # The type of held data comes from this runtime's workers.
        try:
            return computation._prepare(args, kwargs)
        finally:
            current_runner.reset(token)

    def _leave(self) -> bool:
        """Whether that was the last block that keeps the runtime open."""
        *outer, previous = _outer_runners.get() or (None,)
        _outer_runners.set(tuple(outer))
        current_runner.set(previous)
        return self._is_owner and not self._stack.count_users(-1)

    @property
    def _min_workers(self) -> int | None:
        return self._context.min_workers

    def _start_call(self, call: Invocation) -> concurrent.futures.Future[Value]:
        return background.submit(self._stack.run(call, self._context, Recorder()))

    def _call_and_wait(self, call: Invocation) -> Any:
        recorder, started = Recorder(), time.perf_counter()
        value = self._value_of(call, recorder)
        seconds = time.perf_counter() - started
        for stack, collected in _collectors.get():
            if stack is self._stack and isinstance(call.function, Function):
                collected.append(recorder.report(seconds))
        return call.read(value)

    def _value_of(self, call: Invocation, recorder: Recorder) -> Value:
        plan = known_plan(call.function) if isinstance(call.function, Function) else None
        if self._server is None or plan is None or plan.client_stages:
            return background.wait(self._stack.run(call, self._context, recorder))
        context = self._context.changed(recorder=recorder)
        with self._stack.naming_failures(call):
            parts = self._server._call_and_wait(
                plan, call.argument.parts if call.argument else (), context
            )
        return Value(call.result_type, parts)


class _Stack:
    """The executors and open calls that a runtime shares with its copies.

    The coroutines run on the background loop.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = as_layer(executor)
        self._calls: set[asyncio.Task[Any]] = set()
        self._closing: asyncio.Task[None] | None = None
        self._users = 0
        self._lock = threading.Lock()
        self._process = os.getpid()
        atexit.register(self._close_at_exit)

    def count_users(self, change: int) -> int:
        with self._lock:
            self._users += change
            return self._users

    async def run(self, call: Invocation, options: CallContext, recorder: Recorder) -> Value:
        task = asyncio.current_task()
        assert task is not None
        self._calls.add(task)
        try:
            with (
                self.naming_failures(call),
                call_context(
                    options,
                    recorder=recorder,
                    participation=call.participation,
                    traced_leaves=call.traced_leaves,
                    only_worker=call.only_worker,
                ),
            ):
                result = await self._executor.answer(Call(call.function, call.argument))
        finally:
            self._calls.discard(task)
        return Value(call.result_type, result.parts)

    @contextlib.contextmanager
    def naming_failures(self, call: Invocation) -> Iterator[None]:
        if self._closing is not None:
            raise ExecutionError(
                "The runtime is closed. Call inside its `with` block, or make a new one."
            )
        try:
            yield
        except FedraError as error:
            raise error.at(computation=call.function.name) from error.__cause__
        except (asyncio.CancelledError, concurrent.futures.CancelledError):
            if self._closing is None:
                raise
            raise ExecutionError("The runtime was closed during the call.") from None

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._shut_down())
        await asyncio.shield(self._closing)

    async def _shut_down(self) -> None:
        atexit.unregister(self._close_at_exit)
        await tasks.cancel(self._calls)
        await self._executor.close()

    def _close_at_exit(self) -> None:
        if os.getpid() == self._process:
            background.wait(self.close())
