"""The executor at a worker that holds a driver's session to the site's policy."""

import asyncio
import logging
from typing import Any, NamedTuple

from fedra.data.site_functions.base import Reveals, SiteFunction
from fedra.data.site_functions.dataset_views import (
    Census,
    DescribeColumns,
    DescribeRows,
    HeldView,
)
from fedra.data.site_functions.participation import Quorum
from fedra.data.site_functions.secure_steps import SecureStep
from fedra.data.state.contents import Recall
from fedra.errors import ApprovalPendingError, FedraError, RefusedError
from fedra.executors.layers import Layer
from fedra.executors.protocol import Callee
from fedra.executors.request import Call, Key, Request, Selection, Struct, callee_of, note_keys
from fedra.ir.program import Function
from fedra.language.derivations import leaf_of
from fedra.planner.stages import ClientStage, Stage
from fedra.types.relations import least_bytes
from fedra.values.value import Value
from fedra.worker import provenance, site_privacy
from fedra.worker.audit import Audit, describe_view
from fedra.worker.clearance import Clearance
from fedra.worker.provenance import Description, Output, Provenance, Rows, Source, Write
from fedra.worker.site_cache import SiteCache
from fedra.worker.visit import Hold, Visit

# What stands for the stage, when a function is called as a whole.
_WHOLE = -1

_log = logging.getLogger("fedra.worker")


class Guard(Layer):
    """A layer that works out where each value comes from, and lets out only what the site allows.

    It refuses before any work is done, and keeps the text of errors about held data at the site.
    Everything in a request must have passed `admit`.
    """

    def __init__(self, inner: SiteCache, visit: Visit, audit: Audit) -> None:
        self._inner = inner
        self._visit = visit
        self._audit = audit
        self._clearance = Clearance(visit)

    async def admit(self, content: Value | Callee) -> Value | Callee:
        """Checks what the driver has sent, as far as that can be done before it is used."""
        if isinstance(content, Value):
            with _Audited(self._audit):
                self._visit.policy.check_size(content.size)
        elif isinstance(content, Function | Stage):
            function = content.function if isinstance(content, Stage) else content
            with _Audited(self._audit, **_facts_of(function)):
                await self._clearance.check_contents(function)
                self._visit.policy.check_size(least_bytes(content.type_signature.result))
        return content

    def catch_up(self) -> None:
        """Takes up the site's latest settings."""
        if self._visit.catch_up():
            self._inner.clear()

    async def answer(self, request: Request) -> Value:
        with _Audited(self._audit):
            self.catch_up()
        with self._visit.holding():
            return await self._answer(request)

    async def close(self) -> None:
        await self._inner.close()

    async def _answer(self, request: Request) -> Value:
        await note_keys(request, self, self._note_on, takes_over=False)
        origin = await self._provenance_of(request)
        parts = provenance.flatten(origin)
        is_held = any(map(provenance.is_held, parts))
        outputs = [part for part in parts if isinstance(part, Output)]
        writes = [part.output for part in parts if isinstance(part, Write)]
        for output in outputs:
            if output.sources:
                with _Audited(self._audit, output=output):
                    self._visit.policy.check_release(output.kinds, output.rows)
        with _Audited(self._audit, is_held=is_held, output=next(iter(outputs + writes), None)):
            provenance.require_may_leave(parts)
            value = await self._inner.answer(request)
            if is_held:
                # A graph can lie about its shapes, and so pass a column off as a sum.
                Value.unpack(value.pack(), value.type_signature)
            self._visit.policy.check_size(value.size)
        for event, made in (("released", outputs), ("stored", writes)):
            for output in made:
                self._audit.record(event, output)
        return value

    async def _note_on(self, source: Request) -> "_Note":
        origin = await self._provenance_of(source)
        return _Note(origin, self._visit.hold() if provenance.is_held(origin) else None)

    async def _provenance_of(self, request: Request) -> Provenance:
        match request:
            case Key():
                return request.note_of(self).origin
            case Struct(operands=operands):
                return tuple([await self._provenance_of(operand) for operand in operands])
            case Selection(operands=(source,)):
                return provenance.of_selection(await self._provenance_of(source), request.index)
            case Call(function=function, argument=argument):
                callee = callee_of(function)
                given = None if argument is None else await self._provenance_of(argument)
                with _Audited(self._audit, isinstance(callee, HeldView), **_facts_of(callee)):
                    return await self._provenance_of_result(callee, given)
        return None

    async def _provenance_of_result(self, callee: Callee, argument: Provenance) -> Provenance:
        if isinstance(callee, ClientStage):
            return await self._provenance_of_stage(callee, argument)
        if isinstance(callee, Function | Stage):
            provenance.require_not_held(argument)
            if isinstance(callee, Stage):
                await self._clearance.require(callee.function, callee.index)
            else:
                await self._clearance.require(callee, _WHOLE)
            return None
        match _declared(callee), callee:
            case Reveals.NOTHING, _:
                provenance.require_not_held(argument)
                return None
            case Reveals.ROWS, HeldView() as view:
                await self._check_view(view, _WHOLE)
                return Rows(frozenset([await asyncio.to_thread(self._source, view)]))
            case Reveals.VALUES_OF_COHORT, _:
                if self._visit.policy.privacy and isinstance(callee, Recall):
                    raise site_privacy.unsuited()
                return provenance.of_values_for_cohort(argument)
            case Reveals.RECEIPT, _:
                return provenance.of_receipt(argument)
            case Reveals.MASKED_VALUES, SecureStep() as step:
                return provenance.of_secure_step(step, argument)
            case Reveals.COUNTS, Quorum(cohort=cohort):
                await self._check_view(cohort, None)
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

    async def _provenance_of_stage(self, stage: ClientStage, argument: Provenance) -> Provenance:
        origin = provenance.of_stage_result(stage, argument)
        held = [source.view for source in provenance.sources_in(argument)]
        if held and self._visit.policy.privacy:
            site_privacy.check_stage(stage)
        await self._clearance.require(stage.function, stage.index, held)
        return origin

    async def _check_view(self, held: HeldView, stage: int | None) -> None:
        policy = self._visit.policy
        policy.check_view(held.view)
        if policy.privacy:
            site_privacy.check_view(held.view, policy.privacy)
        # The leaf of a derived column runs on the rows, so it is checked as a program is.
        for derivation in held.view.preparation.all_derivations:
            await self._clearance.require(leaf_of(derivation), stage, [held])

    def _source(self, view: HeldView) -> Source:
        counts = view.locate(self._visit.tables).row_counts
        return Source(view, len(counts), int(counts.sum()), int(counts.min()) if len(counts) else 0)


class _Note(NamedTuple):
    """What the guard keeps on a key. One that is made from held data holds on to its tables."""

    origin: Provenance
    hold: Hold | None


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
        event = "requested" if isinstance(error, ApprovalPendingError) else event
        self._audit.record(event, self._output, reason=error.message, **self._facts)
        if self._is_held and error.detail:
            _log.warning("%s", error)
            redacted = type(error)(error.message, detail="The details are in the worker's log.")
            raise redacted.at(client=error.client) from None


def _facts_of(callee: Callee) -> dict[str, Any]:
    """What the audit log says about a call of it that fails."""
    function = callee.function if isinstance(callee, Stage) else callee
    if isinstance(function, Function):
        return {"program": function.name, "digest": function.digest}
    return describe_view(callee) if isinstance(callee, HeldView) else {}


def _declared(callee: Callee) -> Reveals | None:
    """What its own class says that it reveals. A subclass may do more, so it inherits nothing."""
    return vars(type(callee)).get("reveals") if isinstance(callee, SiteFunction) else None
