"""`fedra audit` summarizes a worker's log."""

import gzip
import json
import tracemalloc

import pytest

import fedra as fd
from fedra.arrays import namespace as xp
from fedra.errors import RefusedError
from tests.review.reading import summed
from tests.support.workers import Worker, run_command


def line(day, event, driver="hub", **facts):
    time = f"2026-03-{day:02}T08:00:00.000+00:00"
    return json.dumps({"time": time, "event": event, "driver": driver, "peer": "p", **facts}) + "\n"


def result(day, event, columns, rows, **facts):
    view = {"dataset": "patients", "columns": columns, "filters": [["sex", "==", ["f"]]]}
    program = {"program": "mean\x1b", "digest": "ab" * 32, "stage": 1, "kinds": ["sums"]}
    return line(day, event, **program, data=[view | {"clients": 2, "rows": rows}], **facts)


@pytest.fixture
def logs(tmp_path):
    older = line(1, "opened") + result(1, "released", ["age"], 40) + line(2, "reloaded", None)
    (tmp_path / "log.1.gz").write_bytes(gzip.compress(older.encode()))
    (tmp_path / "log").write_text(
        result(3, "released", ["bmi"], 12)
        + result(4, "stored", ["age"], 30)
        + result(5, "refused", ["name"], 1, reason="Too few rows.") * 2
        + result(6, "failed", ["age"], 30, reason="An op failed.")
    )
    return tmp_path / "log", tmp_path / "log.1.gz"


def test_a_summary_of_a_log_and_its_rotated_part(logs):
    assert run_command("audit", *logs).output.splitlines() == [
        "Drivers without a certificate",
        "  No program",
        "    reloaded: 1",
        "    from 2026-03-02 08:00:00 to 2026-03-02 08:00:00 UTC",
        'Driver "hub"',
        "  No program",
        "    opened: 1",
        "    from 2026-03-01 08:00:00 to 2026-03-01 08:00:00 UTC",
        r'  Program abababababababab, which the driver calls "mean\u001b", dataset "patients"',
        "    released: 2 (sums)",
        "    stored: 1",
        "    refused: 2",
        "      2 x Too few rows.",
        "    failed: 1",
        "      1 x An op failed.",
        '    columns used: "age", "bmi"',
        '    columns asked for without a result: "name"',
        '    filtered by: "sex"',
        "    least rows in a result: 12",
        "    from 2026-03-01 08:00:00 to 2026-03-06 08:00:00 UTC",
    ]


def test_entries_are_chosen_by_time_and_driver(logs):
    def events(*options):
        return [
            x["events"] for x in json.loads(run_command("audit", *logs, "--json", *options).output)
        ]

    assert events("--since=2026-03-05") == [{"refused": 2, "failed": 1}]
    assert events("--since=2026-03-05T08:30-01:00") == [{"failed": 1}]
    assert [sum(counts.values()) for counts in events("--driver=hub")] == [1, 6]
    assert events("--driver=other") == []
    assert "is not a time" in run_command("audit", *logs, "--since=Tuesday").output


@pytest.mark.parametrize(
    ("damaged", "reason"),
    [
        ('{"time": "2026\n', "it is not JSON"),
        ("[1]\n", "it is not a JSON object"),
        ('{"event": "opened"}\n', "its field 'time' is missing"),
        (line(1, "released", data=[{"dataset": 5}]), "its field 'dataset' is of a wrong type"),
    ],
)
def test_a_damaged_entry_is_named_by_its_line(tmp_path, damaged, reason):
    (log := tmp_path / "log").write_text(line(1, "opened") + damaged + line(1, "closed"))
    outcome = run_command("audit", log)
    assert outcome.exit_code == 1
    assert f"Line 2 of {log} is not an entry of an audit log: {reason}." in outcome.stderr


@pytest.mark.parametrize("cut", [lambda x: x[:-20], lambda x: gzip.compress(x, 0)[:-30]])
def test_a_last_line_that_is_cut_off_is_a_warning(tmp_path, cut):
    (log := tmp_path / "log").write_bytes(cut((line(1, "opened") + line(1, "closed")).encode()))
    outcome = run_command("audit", log, "--json")
    assert outcome.stderr == f"Warning: Line 2 of {log} is cut off, and is left out.\n"
    assert [each["events"] for each in json.loads(outcome.stdout)] == [{"opened": 1}]


def test_memory_stays_flat_however_the_reasons_vary(tmp_path):
    lines = (line(1, "refused", reason=f"{n} {'x' * 300}") for n in range(6000))
    (log := tmp_path / "log").write_text("".join(lines))
    run_command("audit", "--help")
    tracemalloc.start()
    (totals,) = json.loads(run_command("audit", log, "--json").output)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < log.stat().st_size / 5
    assert sum(totals["reasons"]["refused"].values()) == 6000


def test_the_log_of_a_real_worker(tmp_path):
    (tmp_path / "site.csv").write_text("ward,age,sex\n1,61,f\n1,47,m\n2,35,f\n")
    options = f"--data=patients={tmp_path / 'site.csv'}", "--client-column=ward", "--min-rows=2"
    program, ages = summed(fd.array_computation(xp.sum)), fd.held("patients").select("age")
    with Worker(*options, "--audit-log", tmp_path / "log") as site, fd.connect(site.address):
        assert program(ages.filter("sex", "==", "f")) == 96
        with pytest.raises(RefusedError):
            program(ages.filter("sex", "==", "m"))
    totals = json.loads(run_command("audit", tmp_path / "log", "--json").output)[-1]
    assert (totals["digest"], totals["dataset"]) == (program.definition.digest, "patients")
    assert totals["events"] == {"released": 1, "refused": 1}
    assert (totals["columns"], totals["filtered_by"], totals["least_rows"]) == (["age"], ["sex"], 2)
    assert "--min-rows" in next(iter(totals["reasons"]["refused"]))
