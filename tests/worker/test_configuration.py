"""A worker's configuration file, what it conceals, and its reloads, metrics and systemd unit."""

import contextlib
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import attrs
import pytest
from prometheus_client.parser import text_string_to_metric_families

import fedra as fd
from fedra.errors import DataError, RefusedError, TooFewWorkersError
from fedra.executors.federating import plan_run
from fedra.executors.federating.plan_run import PlanRun
from tests.support.workers import Worker, run_command
from tests.worker.sites import (
    AGES,
    PATIENTS,
    WEIGHTS,
    connected_site,
    events_in,
    spread,
    total,
)

SITE = "data:\n  patients: patients.csv\nclient-column: ward\naudit-log: audit.jsonl\n"


def configured(folder, text, *flags):
    (folder / "patients.csv").write_text(PATIENTS)
    (folder / "site.yaml").write_text(text)
    return Worker("--config", folder / "site.yaml", *flags)


def test_each_dataset_has_its_own_options_and_a_flag_goes_before_the_file(tmp_path):
    (tmp_path / "labs.csv").write_text("no;dose;on\n01;1,5;x\n02;2,5;y\n", "utf-16")
    text = """\
min-rows: 9
client-column: ward
data:
  patients: [patients.csv]
  labs:
    source: labs.csv
    client-column: no
    encoding: utf-16
    decimal: ","
    type: {no: str}
    hide: [on]
"""
    with configured(tmp_path, text, "--min-rows=2") as worker, fd.connect(worker.address):
        assert (total(AGES), total(fd.held("labs").select("dose"))) == (120, 4)
        assert total(fd.held("labs").subset(["01", "02"]).select("dose")) == 4
        labs = worker.status().datasets[1]
        assert [column.name for column in labs.columns] == ["no", "dose"]


@pytest.mark.parametrize(
    ("added", "line", "complaint"),
    [
        ("min-row: 3", 5, "Did you mean min-rows?"),
        ("min-rows: few", 5, "'few' is not a valid integer"),
        ("min-rows:", 5, "A value is missing"),
        ("min-rows: 1\nmin-rows: 2", 6, "here twice"),
        ("\nrelease: [sums, mean]", 6, "'mean' is not a kind of result"),
        ("hide: [nmae]", 5, "no column 'nmae'"),
        ("approve: []", 5, "at least one file"),
        ("approve:\n  - lost.fedra", 6, "does not exist"),
        ("approval-queue: true", 5, "needs --state-dir"),
        ("log-file: lost/worker.log", 5, "cannot be written"),
        ("min-cell: 3", 5, "need --allow stats"),
        ("epsilon: 1", 5, "needs --privacy-unit, --delta"),
        ("epsilon: nan", 5, "not a finite number"),
        ("drivers:\n  hub:", 5, "need --credentials"),
        ('drivers:\n  "*":\n    listen: 127.0.0.1:1', 7, "no option 'listen' here"),
        ('drivers:\n  "*":\n    datasets: staff', 7, "no dataset 'staff'"),
        ("threads: 1\n\tmin-rows: 1", 6, "not YAML"),
        ("listen: 192.0.2.1:1\nconnect: 192.0.2.1:2", 5, "either --listen or --connect"),
    ],
)
def test_a_mistake_is_told_with_its_line(added, line, complaint, tmp_path):
    (tmp_path / "patients.csv").write_text(PATIENTS)
    (tmp_path / "site.yaml").write_text(SITE + added)
    result = run_command("worker", "--config", tmp_path / "site.yaml", "--check")
    assert result.exit_code
    assert re.search(f"site.yaml, line {line}: .*{re.escape(complaint)}", result.output)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_be_saved_on_windows(encoding, tmp_path):
    (tmp_path / "site.yaml").write_text(SITE, encoding, newline="\r\n")
    check = "worker", "--config", tmp_path / "site.yaml", "--check"
    assert re.search("line 2: There is no file .*patients.csv", run_command(*check).output)
    (tmp_path / "patients.csv").write_text(PATIENTS)
    assert "in order" in run_command(*check).output


def test_each_driver_has_its_own_rights(tmp_path):
    parties = "--worker=site", "--driver=hub", "--driver=student", "--driver=stranger"
    run_command("certs", tmp_path / "keys", *parties)
    rights = """\
credentials: keys/site
hide: name
drivers:
  hub:
  student:
    hide: weight
    min-rows: 3
"""
    with configured(tmp_path, SITE + rights) as worker:

        def as_driver(name):
            return fd.connect(worker.address, credentials=tmp_path / "keys" / name)

        def status_for(name):
            return run_command("status", worker.address, "--credentials", tmp_path / "keys" / name)

        with as_driver("hub"):
            assert (total(WEIGHTS), total(AGES.subset([9]))) == (210, 50)
        with as_driver("student"):
            assert total(AGES) == 120
            with pytest.raises(RefusedError, match="--min-rows"):
                total(AGES.subset([9]))
            for hidden in ("weight", "name"):
                with pytest.raises(DataError, match="no column"):
                    total(AGES.drop_missing(hidden))
        with as_driver("stranger"), pytest.raises(RefusedError, match="no rights to stranger"):
            total([[1.0]])
        assert "weight" in status_for("hub").output
        assert "weight" not in status_for("student").output
        assert "no rights" in status_for("stranger").output


def test_taking_a_drivers_last_way_to_approval_does_not_allow_it_everything(tmp_path):
    rules = 'state-dir: state\nallow: stats\ndrivers:\n  "*":\n    allow: []'
    with (
        configured(tmp_path, SITE + rules) as worker,
        fd.connect(worker.address),
        pytest.raises(RefusedError, match="not approved"),
    ):
        total(AGES)


def test_a_hidden_column_is_in_no_program_and_no_listing(tmp_path):
    patients = fd.held("patients")
    with connected_site(tmp_path, "--hide=Name", "--hide=weight") as worker:
        assert str(patients.type_signature) == "{<ward=int64[?],age=int64[?]>}@CLIENTS"
        listings = str(patients.schema()) + run_command("status", worker.address).output
        assert "weight" not in listings
        for view in (WEIGHTS, AGES.filter("WEIGHT", ">", 0), patients.select("weihgt")):
            with pytest.raises(DataError, match="no column") as error:
                total(view)
            assert "'name'" not in str(error.value)


@fd.federated_computation("{float64}@CLIENTS", "{float64[?]}@CLIENTS")
def accumulate(so_far, values):
    add = fd.array_computation(lambda so_far, x: so_far + x.sum())
    following = fd.federated_map(add, (so_far, values))
    return {"state": following, "sum": fd.federated_sum(following)}


def test_pseudonyms_stand_for_ids_everywhere_and_keep_clients_state(tmp_path):
    def name_in_error():
        fixed = fd.federated_computation(lambda x: fd.federated_sum(x), "{float64[2]}@CLIENTS")
        with pytest.raises(fd.errors.TypeCheckError) as error:
            fixed(AGES)
        return error.value.client

    with connected_site(tmp_path, "--name=site") as worker:
        assert name_in_error() == 9
        state = accumulate(fd.ClientState(0.0).updated_by("state"), AGES)["state"]
        worker.arguments.append("--pseudonyms")
        worker.restart()
        pseudonym = name_in_error()
        assert re.fullmatch("p[0-9a-f]{20}", pseudonym)
        assert accumulate(state.updated_by("state"), AGES)["sum"] == 240
        assert total(AGES.subset([pseudonym])) == 50
        for view in (AGES.subset([9]), AGES.filter("ward", "==", 9)):
            with pytest.raises(DataError):
                total(view)
        worker.restart()
        assert name_in_error() == pseudonym
    with connected_site(tmp_path / "other", "--pseudonyms"):
        assert name_in_error() != pseudonym


def test_a_driver_cannot_plant_state_under_ids_that_it_guesses(tmp_path, monkeypatch):
    place = plan_run.place

    async def as_if_held(*arguments):
        return attrs.evolve(await place(*arguments), is_held=True)

    monkeypatch.setattr(plan_run, "place", as_if_held)
    guesses = fd.ClientData({7: [7.0], 8: [8.0]})
    with connected_site(tmp_path, "--pseudonyms"), pytest.raises(RefusedError, match="Held data"):
        accumulate(fd.ClientState(0.0).updated_by("state"), guesses)


def test_a_reload_takes_up_data_rules_and_a_new_audit_log_in_an_open_session(tmp_path):
    with configured(tmp_path, SITE) as worker, fd.connect(worker.address):
        assert total(AGES) == 120
        (tmp_path / "patients.csv").write_text(PATIENTS + "11,Di,60,90\n")
        (tmp_path / "audit.jsonl").rename(tmp_path / "audit.1")
        assert worker.reload()
        assert total(AGES) == 180
        fd.save(spread, tmp_path / "spread.fedra")
        (tmp_path / "site.yaml").write_text(SITE + "approve: spread.fedra\nthreads: 1")
        assert worker.reload()
        with pytest.raises(RefusedError, match="not approved"):
            total(AGES)
        assert "only at a restart: threads." in worker.log
    assert events_in(tmp_path / "audit.1") == ["opened", "released"]
    assert events_in(tmp_path / "audit.jsonl")[:4] == [
        "reloaded",
        "released",
        "reloaded",
        "refused",
    ]


@pytest.mark.parametrize(
    ("file", "text"),
    [("site.yaml", SITE + "min-rows: many"), ("site.yaml", ""), ("patients.csv", "age\n1\n")],
)
def test_a_bad_file_leaves_the_old_settings_in_force(file, text, tmp_path):
    with configured(tmp_path, SITE + "min-rows: 3") as worker, fd.connect(worker.address):
        (tmp_path / file).write_text(text)
        assert not worker.reload()
        assert total(AGES) == 120
        with pytest.raises(RefusedError, match="--min-rows"):
            total(AGES.subset([9]))
    assert "not-reloaded" in events_in(tmp_path / "audit.jsonl")


@fd.federated_computation("{float64[?]}@CLIENTS", "{float64[?]}@CLIENTS")
def one_after_another(first, second):
    """It reads its second argument only in its second stage."""
    add = fd.array_computation(lambda x, earlier: x.sum() + earlier)
    return fd.federated_sum(fd.federated_map(add, (second, fd.federated_broadcast(total(first)))))


@pytest.mark.parametrize("added", ["", "drain-timeout: 0.001", "hide: name"])
def test_a_call_under_way_sees_only_the_old_rows(added, tmp_path, monkeypatch):
    at_clients = PlanRun._at_clients

    async def and_then_reload(*arguments):
        await at_clients(*arguments)
        monkeypatch.undo()
        (tmp_path / "patients.csv").write_text(PATIENTS.replace("0", "1"))
        (tmp_path / "site.yaml").write_text(SITE + added)
        assert worker.reload()

    first = SITE + ("" if "hide" in added else added)
    with configured(tmp_path, first) as worker, fd.connect(worker.address):
        monkeypatch.setattr(PlanRun, "_at_clients", and_then_reload)
        if not added:
            assert one_after_another(AGES, WEIGHTS) == 210 + 2 * 120
        else:
            with pytest.raises(RefusedError, match="read its data again"):
                one_after_another(AGES, WEIGHTS)
        assert one_after_another(AGES, WEIGHTS) == 213 + 2 * 123


def test_a_reload_reaches_the_terms_of_secure_sums(tmp_path):
    @fd.federated_computation("{int64[?]}@CLIENTS")
    def secure(values):
        sums = fd.federated_map(fd.array_computation(lambda x: x.sum()), values)
        return fd.federated_secure_sum_bitwidth(sums, 20)

    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(configured(tmp_path, SITE)) for _ in range(3)]
        stack.enter_context(fd.connect([worker.address for worker in workers]))
        assert secure(AGES) == 360
        (tmp_path / "site.yaml").write_text(SITE + "min-secure-workers: 4")
        assert workers[0].reload()
        with pytest.raises(TooFewWorkersError, match="--min-secure-workers"):
            secure(AGES)


def test_metrics_are_served_on_loopback(tmp_path):
    with connected_site(tmp_path, "--metrics=0", "--approval-queue") as worker:
        with pytest.raises(RefusedError):
            total(AGES)
        (url,) = re.findall(r"http://127.0.0.1:\d+/metrics", worker.log)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            families = text_string_to_metric_families(reply.read().decode())
    found = {(x.name, x.labels.get("event")): x.value for own in families for x in own.samples}
    assert found["fedra_sessions", None] == found["fedra_pending_requests", None] == 1
    assert (found["fedra_events_total", "requested"], found["fedra_events_total", "released"]) == (
        1,
        0,
    )
    assert found["process_resident_memory_bytes", None] > 0


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="It needs systemd.")
def test_systemd_accepts_the_unit(tmp_path):
    unit = (Path(__file__).parents[2] / "deploy" / "fedra-worker.service").read_text()
    installed = unit.replace("/opt/fedra/bin/fedra", f"{sys.executable} -m fedra")
    (file := tmp_path / "fedra-worker.service").write_text(installed)
    result = subprocess.run(
        ["systemd-analyze", "verify", file], capture_output=True, text=True, check=True
    )
    assert file.name not in result.stderr


def test_the_manuals_files_are_in_order(tmp_path):
    (tmp_path / "staff.csv").write_text("name,role\nAnn,nurse\n")
    for year in (2023, 2024):
        (tmp_path / f"{year}.csv").write_text("ward,address,code,diagnosis\n1,Elm St,07,flu\n")
    run_command("certs", tmp_path / "keys", "--worker=east")
    for page in ("operations", "privacy"):
        text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text()
        (tmp_path / "site.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", text)[1])
        assert (
            "in order"
            in run_command("worker", "--config", tmp_path / "site.yaml", "--check").output
        )
