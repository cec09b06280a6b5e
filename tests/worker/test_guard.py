"""The guard runs a site function only if it knows what that reveals."""

import io
import json

import attrs
import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.data.site_functions.base import Reveals, SiteFunction
from fedra.data.site_functions.dataset_views import Census
from fedra.data.site_functions.peers import Offer
from fedra.data.tables.duplicate_ids import ServedTables
from fedra.errors import RefusedError
from fedra.executors import RemoteExecutor, Value, to_python, to_value
from fedra.executors.request import Call, Selection, Struct
from fedra.planner.plans import plan_for
from fedra.runtime import background
from fedra.types import FunctionType
from fedra.worker.audit import Audit, AuditFile
from fedra.worker.guard import Guard
from fedra.worker.policy import Policy
from fedra.worker.site import Rights, Site
from fedra.worker.site_cache import SiteCache
from fedra.worker.visit import Visit


class Obliging:
    """A device that would run anything."""

    calls = 0

    async def call_on(self, tables, function, argument):
        self.calls += 1
        return Value(function.type_signature.result, [np.array(42)])


def guard_over(device, log=None):
    site = Site(Rights(Policy(), ServedTables({})))
    visit = Visit(device, lambda: site, "driver")
    return Guard(SiteCache(visit), visit, Audit(AuditFile(log), "driver", "peer"))


@attrs.frozen(slots=False)
class Oldest(SiteFunction):
    type_signature = FunctionType(None, "int64")


class ClaimsToCount(Oldest):
    reveals = Reveals.COUNTS


class Harmless(Oldest):
    reveals = Reveals.NOTHING


class InheritsHarmless(Harmless):
    pass


class InheritsCensus(Census):
    pass


@pytest.mark.parametrize(
    "function", [Oldest(), ClaimsToCount(), InheritsHarmless(), InheritsCensus("rows", (), None)]
)
async def test_an_unknown_kind_of_site_function_is_refused_and_audited(function):
    device, log = Obliging(), io.StringIO()
    guard = guard_over(device, log)
    with pytest.raises(RefusedError, match=f"does not run {type(function).__name__}"):
        await guard.answer(Call(await guard.admit(function)))
    assert device.calls == 0
    assert json.loads(log.getvalue())["event"] == "refused"


async def test_a_new_kind_runs_once_it_declares_what_it_reveals():
    guard = guard_over(Obliging())
    assert to_python(await guard.answer(Call(await guard.admit(Harmless())))) == 42


def test_a_worker_refuses_what_only_actors_may_do(addresses):
    executor = RemoteExecutor(addresses[0])
    offer = Call(Offer(fd.to_type("int32"), "ticket"), to_value(1))
    with pytest.raises(RefusedError, match="does not run Offer"):
        background.wait(executor.answer(offer))
    background.wait(executor.close())


def test_a_stage_cannot_run_on_held_rows_beside_a_value_that_may_leave(sites):
    @fd.federated_computation("{int64[?]}@CLIENTS")
    def quote(ages):
        def fail(own):
            tf.debugging.Assert(False, [own])
            return 0

        return fd.federated_sum(fd.federated_map(fail, ages))

    (view,) = to_value(fd.held("patients").select("age"), "{int64[?]}@CLIENTS").parts
    quoting = Call(plan_for(quote.definition).client_stages[0], Struct([Call(view)]))
    executor = RemoteExecutor(sites[0].address)
    with pytest.raises(RefusedError, match="only through the stages"):
        background.wait(executor.answer(Selection(Struct([quoting, to_value(1)]), 1)))
    background.wait(executor.close())
