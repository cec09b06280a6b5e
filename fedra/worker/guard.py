"""The executor at a worker that holds a driver's session to the site's policy."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from fedra.data.site_functions.base import Reveals, SiteFunction
from fedra.data.site_functions.dataset_views import (
    Census,
    DescribeColumns,
    DescribeRows,
    HeldView,
)
from fedra.data.site_functions.participation import Quorum
from fedra.data.site_functions.release_terms import NeedsSecureSums
from fedra.data.site_functions.secure_steps import Advertise, SecureStep
from fedra.data.tables.table import Table
from fedra.errors import FedraError, RefusedError
from fedra.executors.layers import Layer
from fedra.executors.protocol import Callee
from fedra.executors.request import Call, Key, Request, Selection, Struct, callee_of, note_keys
from fedra.ir.program import Function
from fedra.planner.stages import ClientStage, Stage
from fedra.types.relations import least_bytes
from fedra.values.value import Value
from fedra.worker import provenance
from fedra.worker.audit import Audit, describe_view
from fedra.worker.policy import Policy
from fedra.worker.provenance import Description, Output, Provenance, Rows, Source, Write

_log = logging.getLogger("fedra.worker")


class Guard(Layer):
    """A layer that works out where each value comes from, and lets out only what the site allows.

    It refuses before any work is done, and keeps the text of errors about held data at the site.
    Everything in a request must have passed `admit`.
    """

    def __init__(
        self, inner: Layer, policy: Policy, datasets: Mapping[str, Table], audit: Audit
    ) -> None:
        self._inner = inner
        self._policy = policy
        self._datasets = datasets
        self._audit = audit
        self._last_approved: str | None = None

    async def admit(self, content: Value | Callee) -> Value | Callee:
        """Checks what the driver has sent, and fills in the site's own rules where it has any."""
        policy = self._policy
        match content:
            case Value():
                with _Audited(self._audit):
                    policy.check_size(content.size)
            case Advertise():
                return Advertise(policy.min_secure_workers)
            case NeedsSecureSums():
                return NeedsSecureSums(policy.needs_secure_sums)
            case Quorum(cohort=cohort, is_private=is_private):
                return Quorum(cohort, is_private, policy.min_rows, policy.min_secure_workers)
            case _ if isinstance(content, Function | Stage):
                await self._check_program(content)
        return content

    async def answer(self, request: Request) -> Value:
        await note_keys(request, self, self._provenance_of, takes_over=False)
        origin = await self._provenance_of(request)
        parts = provenance.flatten(origin)
        is_held = any(map(provenance.is_held, parts))
        outputs = [part for part in parts if isinstance(part, Output)]
        writes = [part.output for part in parts if isinstance(part, Write)]
        for output in outputs:
            if output.sources:
                with _Audited(self._audit, output=output):
                    self._policy.check_release(output.kinds, output.rows)
        with _Audited(self._audit, is_held=is_held, output=next(iter(outputs + writes), None)):
            provenance.require_may_leave(parts)
            value = await self._inner.answer(request)
            if is_held:
                # A graph can lie about its shapes, and so pass a column off as a sum.
                Value.unpack(value.pack(), value.type_signature)
            self._policy.check_size(value.size)
        for event, made in (("released", outputs), ("stored", writes)):
            for output in made:
                self._audit.record(event, output)
        return value

    async def close(self) -> None:
        await self._inner.close()

    async def _check_program(self, callee: Function | Stage) -> None:
        function = callee.function if isinstance(callee, Stage) else callee
        with _Audited(self._audit, program=function.name, digest=function.digest):
            if function.digest != self._last_approved:
                await asyncio.to_thread(self._policy.check_program, function)
                self._last_approved = function.digest
            self._policy.check_size(least_bytes(callee.type_signature.result))

    async def _provenance_of(self, request: Request) -> Provenance:
        match request:
            case Key():
                return request.note_of(self)
            case Struct(operands=operands):
                return tuple([await self._provenance_of(operand) for operand in operands])
            case Selection(operands=(source,)):
                return provenance.of_selection(await self._provenance_of(source), request.index)
            case Call(function=function, argument=argument):
                callee = callee_of(function)
                given = None if argument is None else await self._provenance_of(argument)
                facts = describe_view(callee) if isinstance(callee, HeldView) else {}
                with _Audited(self._audit, is_held=isinstance(callee, HeldView), **facts):
                    return await self._provenance_of_result(callee, given)
        return None

    async def _provenance_of_result(self, callee: Callee, argument: Provenance) -> Provenance:
        if isinstance(callee, ClientStage):
            return provenance.of_stage_result(callee, argument)
        if isinstance(callee, Function | Stage):
            provenance.require_not_held(argument)
            return None
        match _declared(callee), callee:
            case Reveals.NOTHING, _:
                provenance.require_not_held(argument)
                return None
            case Reveals.ROWS, HeldView() as view:
                self._policy.check_view(view.view)
                return Rows(frozenset([await asyncio.to_thread(self._source, view)]))
            case Reveals.VALUES_OF_COHORT, _:
                return provenance.of_values_for_cohort(argument)
            case Reveals.RECEIPT, _:
                return provenance.of_receipt(argument)
            case Reveals.MASKED_VALUES, SecureStep() as step:
                return provenance.of_secure_step(step, argument)
            case Reveals.COUNTS, Quorum(cohort=cohort):
                self._policy.check_view(cohort.view)
                self._audit.record("counted", **describe_view(cohort))
            case Reveals.COUNTS, Census(name=name):
                self._audit.record("counted", dataset=name)
            case Reveals.COLUMN_TYPES, DescribeRows(name=name) | DescribeColumns(name=name):
                self._audit.record("described", dataset=name)
            case _:
                raise RefusedError(
                    f"A worker does not run {type(callee).__name__}, since it cannot tell what "
                    "that would reveal about the site's data."
                )
        return Description()

    def _source(self, view: HeldView) -> Source:
        counts = view.locate(self._datasets).row_counts
        return Source(view, len(counts), int(counts.sum()), int(counts.min()) if len(counts) else 0)


class _Audited:
    """A `with` block whose errors go into the audit log.

    Args:
        is_held: Whether an error's details may quote held data, and so must stay at the site.
        facts: What else the log should say.
    """

    def __init__(
        self, audit: Audit, is_held: bool = False, output: Output | None = None, **facts: Any
    ) -> None:
        self._audit, self._is_held, self._output, self._facts = audit, is_held, output, facts

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, FedraError):
            return
        event = "refused" if isinstance(error, RefusedError) else "failed"
        self._audit.record(event, self._output, reason=error.message, **self._facts)
        if self._is_held and error.detail:
            _log.warning("%s", error)
            redacted = type(error)(error.message, detail="The details are in the worker's log.")
            raise redacted.at(client=error.client) from None


def _declared(callee: Callee) -> Reveals | None:
    """What its own class says that it reveals. A subclass may do more, so it inherits nothing."""
    return vars(type(callee)).get("reveals") if isinstance(callee, SiteFunction) else None
