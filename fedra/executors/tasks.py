"""Running coroutines so that every task has an owner."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Generic, TypeVar

from fedra.ir.program import Function
from fedra.planner.plans import Plan, known_plan, plan_for

T = TypeVar("T")


class Shared(Generic[T]):
    """Work that starts with its first waiter, and stops if all its waiters leave.

    Once it has succeeded it never runs again. If it fails, the next to ask tries again.
    """

    def __init__(self, work: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._work: Callable[[], Coroutine[Any, Any, T]] | None = work
        self._task: asyncio.Task[T] | None = None
        self._waiters = 0

    async def result(self) -> T:
        if self._work is not None and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._run(self._work))
        task = self._task
        assert task is not None
        if task.done():
            return task.result()
        self._waiters += 1
        try:
            return await asyncio.shield(task)
        finally:
            self._waiters -= 1
            if not self._waiters and not task.done():
                self._task = None
                await cancel([task])

    async def _run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        result = await work()
        if self._task is asyncio.current_task():
            self._work = None  # With it go the values that the work needed.
        return result


async def concurrently(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """The results, in order. The first failure cancels the rest, and is raised as it is."""
    pending = list(awaitables)
    if len(pending) < 2:
        return [await pending[0]] if pending else []
    tasks = list(map(asyncio.ensure_future, pending))
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel(tasks)
        raise


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancels tasks and waits until they are over."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def let_others_run(turns: int) -> None:
    for _ in range(turns):
        await asyncio.sleep(0)


async def planned(function: Function) -> Plan:
    """A function's plan, made off the event loop if it is new."""
    return known_plan(function) or await asyncio.to_thread(plan_for, function)
