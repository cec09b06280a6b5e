"""The executor that holds a driver's session to the site's policy."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import attrs

from fedra.data.site_functions.client_keyed import DrawSeeds
from fedra.data.site_functions.dataset_views import Census, DescribeRows, HeldView
from fedra.data.site_functions.participation import Quorum
from fedra.data.site_functions.secure_steps import Advertise, SecureStep
from fedra.data.state.contents import Recall, Remember
from fedra.data.tables.table import Table
from fedra.errors import FedraError, RefusedError, TypeCheckError
from fedra.executors.protocol import Callee, Executor, Handle, compute_by_handles, compute_call
from fedra.ir.program import Function
from fedra.planner.stages import ClientStage, Stage
from fedra.types import Type
from fedra.types.relations import least_bytes
from fedra.values.value import Value
from fedra.worker import provenance
from fedra.worker.audit import Audit, describe_view
from fedra.worker.policy import Policy, Release
from fedra.worker.provenance import Description, Mark, Output, Rows, Source, Write

_log = logging.getLogger("fedra.worker")


@attrs.frozen(eq=False)
class _Marked:
    guard: "GuardedExecutor"
    inner: Handle
    mark: Mark = None
    callee: Callee | None = None

    @property
    def type_signature(self) -> Type:
        return self.inner.type_signature

    async def compute(self) -> Value:
        return await self.guard._let_out(self.mark, self.inner.compute)

    def release(self) -> None:
        self.inner.release()


class GuardedExecutor:
    """Refuses before any work is done, and keeps the text of errors about held data at the site."""

    def __init__(
        self, inner: Executor, policy: Policy, datasets: Mapping[str, Table], audit: Audit
    ) -> None:
        self._inner = inner
        self._policy = policy
        self._datasets = datasets
        self._audit = audit
        self._last_admitted: str | None = None

    async def create_value(self, value: Value | Callee) -> Handle:
        if isinstance(value, Value):
            with self._recording():
                self._policy.check_size(value.size)
            return _Marked(self, await self._inner.create_value(value))
        if isinstance(value, Function | Stage):
            await self._admit(value)
        if isinstance(value, Advertise):
            value = Advertise(self._policy.min_secure_workers)
        if isinstance(value, Quorum):
            rules = self._policy.min_rows, self._policy.min_secure_workers
            value = Quorum(value.cohort, value.is_private, *rules)
        return _Marked(self, await self._inner.create_value(value), callee=value)

    async def create_call(self, function: Handle, argument: Handle | None = None) -> Handle:
        callee = _marked(function).callee
        if callee is None:
            raise TypeCheckError(f"{function.type_signature} cannot be called.")
        inner, mark = (
            (_marked(argument).inner, _marked(argument).mark) if argument else (None, None)
        )
        call = await self._inner.create_call(_marked(function).inner, inner)
        try:
            facts = describe_view(callee) if isinstance(callee, HeldView) else {}
            with self._recording(is_held=isinstance(callee, HeldView), **facts):
                return _Marked(self, call, await self._mark_of_result(callee, mark))
        except BaseException:
            call.release()
            raise

    async def create_struct(
        self, elements: Sequence[Handle], names: Sequence[str | None] | None = None
    ) -> Handle:
        marked = list(map(_marked, elements))
        struct = await self._inner.create_struct([element.inner for element in marked], names)
        return _Marked(self, struct, tuple(element.mark for element in marked))

    async def create_selection(self, source: Handle, index: int) -> Handle:
        selection = await self._inner.create_selection(_marked(source).inner, index)
        return _Marked(self, selection, provenance.element(_marked(source).mark, index))

    async def close(self) -> None:
        await self._inner.close()

    async def _compute_call(self, function: Handle, argument: Value) -> Value:
        callee = _marked(function).callee
        if not isinstance(callee, Function | Stage):
            return await compute_by_handles(self, function, argument)
        with self._recording():
            self._policy.check_size(argument.size)
            mark = await self._mark_of_result(callee, None)
        inner = _marked(function).inner
        return await self._let_out(mark, lambda: compute_call(self._inner, inner, argument))

    async def _admit(self, callee: Function | Stage) -> None:
        function = callee.function if isinstance(callee, Stage) else callee
        with self._recording(program=function.name, digest=function.digest):
            if function.digest != self._last_admitted:
                await asyncio.to_thread(self._policy.check_program, function)
                self._last_admitted = function.digest
            self._policy.check_size(least_bytes(callee.type_signature.result))

    async def _mark_of_result(self, callee: Callee, argument: Mark) -> Mark:
        if isinstance(callee, HeldView):
            self._policy.check_filters(callee.view.preparation)
            return Rows(frozenset([await asyncio.to_thread(self._source, callee)]))
        if isinstance(callee, ClientStage):
            return provenance.of_stage_result(callee, argument)
        if isinstance(callee, SecureStep):
            return provenance.of_secure_step(callee, argument)
        if isinstance(callee, Recall | DrawSeeds):
            return provenance.of_follower(argument)
        if isinstance(callee, Remember):
            if not (isinstance(argument, Output) and Release.PER_CLIENT in argument.kinds):
                raise provenance.misuse()
            return Write(argument)
        if provenance.is_held(argument):
            raise provenance.misuse()
        if isinstance(callee, Quorum):
            self._policy.check_filters(callee.cohort.view.preparation)
            self._audit.record("counted", **describe_view(callee.cohort))
            return Description()
        if isinstance(callee, Census | DescribeRows):
            self._audit.record(
                "counted" if isinstance(callee, Census) else "described", dataset=callee.name
            )
            return Description()
        return None

    def _source(self, view: HeldView) -> Source:
        counts = view.locate(self._datasets).row_counts
        return Source(view, len(counts), int(counts.sum()), int(counts.min()) if len(counts) else 0)

    async def _let_out(self, mark: Mark, compute: Callable[[], Awaitable[Value]]) -> Value:
        parts, is_held = list(provenance.flatten(mark)), provenance.is_held(mark)
        outputs = [part for part in parts if isinstance(part, Output)]
        writes = [part.output for part in parts if isinstance(part, Write)]
        for output in outputs:
            if output.sources:
                with self._recording(output=output):
                    self._policy.check_release(output.kinds, output.rows)
        with self._recording(is_held=is_held, output=next(iter(outputs + writes), None)):
            provenance.require_may_leave(mark)
            value = await compute()
            if is_held:
                # A graph can lie about its shapes, and so pass a column off as a sum.
                Value.unpack(value.pack(), value.type_signature)
            self._policy.check_size(value.size)
        for event, made in (("released", outputs), ("stored", writes)):
            for output in made:
                self._audit.record(event, output)
        return value

    @contextlib.contextmanager
    def _recording(
        self, is_held: bool = False, output: Output | None = None, **facts: Any
    ) -> Iterator[None]:
        try:
            yield
        except FedraError as error:
            self._audit.record(
                "refused" if isinstance(error, RefusedError) else "failed",
                output,
                reason=error.message,
                **facts,
            )
            if not (is_held and error.detail):
                raise
            _log.warning("%s", error)
            redacted = type(error)(error.message, detail="The details are in the worker's log.")
            raise redacted.at(client=error.client) from None


def _marked(handle: Handle) -> _Marked:
    return cast("_Marked", handle)
