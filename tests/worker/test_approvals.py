"""The approval queue, at real workers."""

import contextlib
import datetime
from concurrent.futures import ThreadPoolExecutor

import pytest

import fedra as fd
from fedra.errors import ApprovalPendingError, RefusedError
from fedra.worker import approvals
from fedra.worker.approvals import Approvals, Limits, Use
from fedra.worker.ledger import Ledger
from tests.support.workers import run_command, wait_until
from tests.worker.sites import (
    AGES,
    WEIGHTS,
    connected_site,
    events_in,
    requests_in,
    spread,
    steward,
    total,
    worker_in,
)


def is_pending(program, data):
    with pytest.raises(ApprovalPendingError, match="awaits this site's approval"):
        program(data)
    return True


def test_a_request_is_shown_accepted_and_revoked_with_no_restart(tmp_path):
    with connected_site(tmp_path, "--approval-queue"):
        assert is_pending(total, AGES)
        assert is_pending(total, AGES)
        (request,) = requests_in(tmp_path)
        assert (request["digest"], request["data"]) == (
            total.definition.digest,
            {"patients": ["age"]},
        )
        assert "patients (age)" in steward(tmp_path, "show", 1, "--save", tmp_path / "asked.fedra")
        assert fd.load(tmp_path / "asked.fedra").definition.digest == total.definition.digest
        steward(tmp_path, "accept", 1)
        assert total(AGES) == total(AGES) == 120
        steward(tmp_path, "revoke", 1, "--reason", "The study is over.")
        with pytest.raises(
            RefusedError, match=r"revoked request 1\. Its reason: The study is over"
        ):
            total(AGES)  # The worker has this very result in its cache.
    events = [x for x in events_in(tmp_path / "audit.jsonl") if x not in ("opened", "closed")]
    assert events == ["requested", "requested", "released", "released", "refused"]


def test_decisions_last_across_a_restart_and_a_rejected_request_stays_so(tmp_path):
    with connected_site(tmp_path, "--approval-queue") as worker:
        assert is_pending(total, AGES)
        assert is_pending(spread, AGES)
        worker.restart()
        steward(tmp_path, "accept", 1, "--calls=2")
        steward(tmp_path, "reject", 2)
        assert total(AGES) == 120
        worker.restart()
        steward(tmp_path, "accept", 1, "--until=2999-01-01")
        assert total(AGES) == 120
        assert is_pending(total, AGES)
        with pytest.raises(RefusedError, match="rejected request 2"):
            spread(AGES)
    assert [each["status"] for each in requests_in(tmp_path)] == ["used up", "rejected", "pending"]
    result = run_command("approvals", "reject", tmp_path / "state", 1)
    assert "Revoke it instead" in result.output


def test_a_call_of_two_stages_counts_once(tmp_path):
    fd.save(spread, tmp_path / "spread.fedra")
    with connected_site(tmp_path, "--approval-queue"):
        steward(tmp_path, "accept", tmp_path / "spread.fedra", "--calls=2")
        assert spread(AGES) == 200
        assert spread(WEIGHTS) == 200
        assert is_pending(spread, AGES)


def test_no_step_of_a_view_reaches_a_column_that_is_not_approved(tmp_path):
    patients, twice = fd.held("patients"), fd.array_computation(lambda x: 2.0 * x, "float64[?]")
    fd.save(twice, tmp_path / "twice.fedra")
    with connected_site(tmp_path, "--approval-queue"):
        assert is_pending(total, AGES)
        steward(tmp_path, "accept", 1, tmp_path / "twice.fedra")
        assert total(patients.select(" AGE").filter("age", ">", 30)) == 90
        for view in (
            WEIGHTS,
            AGES.filter("name", "==", "Ann"),
            AGES.drop_missing("weight"),
            patients.filter("weight", "<", 65).take(1).select("age"),
            patients.derive("double", twice, "weight").select("double"),
        ):
            assert is_pending(total, view)
        steward(tmp_path, "accept", 1, "--columns=age,Weight")
        assert total(WEIGHTS) == 210


def test_an_approval_is_only_for_its_drivers_its_datasets_and_its_days(tmp_path):
    queue, today = Approvals(Ledger(tmp_path)), datetime.datetime.now(datetime.UTC).date()
    request = queue.add(total.definition)

    def use(driver="hub", dataset="patients"):
        return queue.allow(Use(total.definition, 0, driver, {dataset: ("age",)}))

    queue.accept(request.id, Limits(drivers=("hub",), datasets=("patients",), until=today))
    assert use()
    assert not any([use(driver="other"), use(driver=None), use(dataset="staff")])
    queue.accept(request.id, Limits(until=today - datetime.timedelta(1)))
    assert not use()
    assert queue.request(request.id).standing == "expired"


def test_the_queue_is_bounded_for_each_driver_and_for_all(tmp_path):
    queue = Approvals(Ledger(tmp_path))
    for driver in "abcde":
        for number in range(approvals.MOST_PENDING_FOR_A_DRIVER + 1):
            with pytest.raises(RefusedError) as refusal:
                queue.refuse_for_now(Use(total.definition, 0, driver, {str(number): ()}))
        assert "no room" in refusal.value.message
    drivers = [each.driver for each in queue.requests()]
    assert (len(drivers), drivers.count("a")) == (100, 25)


@fd.federated_computation("{int64[?]}@CLIENTS")
def secure_total(values):
    sums = fd.federated_map(fd.array_computation(lambda x: x.sum()), values)
    return fd.federated_secure_sum_bitwidth(sums, 20)


@pytest.mark.parametrize("program", [total, secure_total], ids=["plain", "secure"])
def test_a_driver_waits_for_all_sites_and_uses_up_no_calls_meanwhile(program, tmp_path):
    folders = [tmp_path / name for name in ("east", "west", "north")]
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(worker_in(each, "--approval-queue")) for each in folders]
        runtime = stack.enter_context(fd.connect([worker.address for worker in workers]))
        with pytest.raises(ApprovalPendingError, match=r"awaits approval at .*, .* too"):
            program(AGES)
        with pytest.raises(ApprovalPendingError), runtime.with_options(wait_for_approval=0.1):
            program(AGES)

        def call():
            with runtime.with_options(wait_for_approval=60):
                return program(AGES)

        result = stack.enter_context(ThreadPoolExecutor()).submit(call)
        for folder in folders:
            wait_until(lambda own=folder: events_in(own / "audit.jsonl").count("requested") == 3)
        for folder in folders:
            assert not result.done()
            steward(folder, "accept", 1, "--calls=1")
        assert result.result() == 360
