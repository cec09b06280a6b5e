"""Declarations, derived columns and schemas, at sites whose files differ."""

import base64
import json

import attrs
import numpy as np
import pytest

import fedra as fd
from fedra.errors import DataError, RefusedError
from fedra.executors.federating.worker_proxy import WorkerProxy
from fedra.learning.analytics import count, mean_and_variance
from tests.support.workers import Worker, run_command

FILES = {
    "east": "zip,age,bmi,visit,Ward (new)\n01234,30,20.0,12/31/2019,a\n20000,40,30,1/15/2020,b\n",
    "west": "ZIP;Age;BMI;Visit;Notes\n20000;50,0;;01.02.2020;x\n30000;60,5;;03.01.2019;y\n",
}
ROWS = fd.held("rows")
DECADES = fd.array_computation(lambda age: age // 10, "float64[?]")
TOTAL = fd.federated_computation(
    lambda x: fd.federated_sum(fd.sequence_sum(x)), "{float64*}@CLIENTS"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typed")
    for name, text in FILES.items():
        (folder / f"{name}.csv").write_text(text)
    return folder


@pytest.fixture(scope="module")
def workers(folder):
    east = Worker("--name=east", f"--data=rows={folder / 'east.csv'}")
    west = Worker("--name=west", f"--data=rows={folder / 'west.csv'}")
    with east, west:
        yield [east.address, west.address]


@pytest.fixture
def connected(workers):
    with fd.connect(workers):
        yield


@pytest.mark.usefixtures("connected")
def test_a_program_means_the_same_at_each_site():
    assert count(ROWS.filter("zip", "==", "20000").select("age"))["rows"] == 2
    assert count(ROWS.select("zip"))["rows"] == 4
    assert mean_and_variance(ROWS.drop_missing().select("bmi"))["mean"] == 25
    assert str(ROWS.select("age").declare("float32").type_signature) == "{float32[?]}@CLIENTS"
    assert TOTAL(ROWS.derive("decades", DECADES).filter("decades", ">", 3).select("decades")) == 15


@pytest.mark.usefixtures("connected")
def test_an_ambiguous_date_names_the_site_the_column_and_the_option_but_no_value():
    with pytest.raises(DataError, match=r"worker west: .*'visit'.*--date-order") as caught:
        count(ROWS.filter("visit", ">=", "2020-01-01").select("age"))
    assert "01.02" not in str(caught.value)


COMPARISON = [
    "zip str int64 differs",
    "age int64 float64 differs",
    "bmi float64 empty",
    "visit date date",
    "Ward (new) str - differs",
    "Notes - str differs",
]


def lines_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.mark.usefixtures("connected")
def test_the_driver_compares_schemas():
    schema = ROWS.schema()
    assert lines_of(str(schema)) == ["column east west", *COMPARISON]
    assert schema.differences == ["zip", "age", "Ward (new)", "Notes"]
    assert schema["west"]["Visit"] == "date"


def test_status_compares_schemas(workers):
    lines = lines_of(run_command("status", *workers).output)
    assert lines[0] == "name east west"
    assert lines[-8:] == ["dataset rows east west", "(clients) 1 1", *COMPARISON]
    statuses = json.loads(run_command("status", *workers, "--json").output)
    assert [status["name"] for status in statuses] == ["east", "west"]


def test_a_derived_column_gets_round_neither_approval_nor_limits_on_filters(folder):
    fd.save(TOTAL, folder / "total")
    fd.save(DECADES, folder / "decades")
    flags = [f"--approve={folder / name}" for name in ("total", "decades")]
    flags += ["--filterable=bmi,decades", f"--audit-log={folder / 'audit'}"]
    decades, ages = ROWS.derive("decades", DECADES), ROWS.select("age")
    with Worker(f"--data=rows={folder / 'east.csv'}", *flags) as east, fd.connect(east.address):
        assert TOTAL(decades.select("decades")) == 7
        assert TOTAL(ages.derive("x", DECADES, "bmi").filter("x", "==", 3)) == 40
        with pytest.raises(RefusedError, match="not approved"):
            TOTAL(ROWS.derive("one", lambda age: age == 30).select("one"))
        for view in (
            decades.filter("Decades", "==", 3),
            decades.derive("bmi2", DECADES, "DECADES").filter("bmi2", "==", 0),
        ):
            with pytest.raises(RefusedError, match="no filter on the column"):
                TOTAL(view.select("age"))
        with pytest.raises((RefusedError, DataError)):
            TOTAL(ages.derive("bmi", DECADES, "age").filter("bmi", "==", 3))
    first = next(e for e in map(json.loads, (folder / "audit").open()) if e["event"] == "released")
    derived = {"name": "decades", "columns": ["age"], "digest": DECADES.definition.digest}
    assert first["data"][0]["derived"] == [derived]


@pytest.mark.usefixtures("connected")
def test_a_worker_checks_a_derived_columns_leaf_itself():
    view = ROWS.derive("x", DECADES).select("x")
    (honest,) = view._view.preparation.derivations
    shifted = fd.array_computation(lambda age: age[::-1], "float64[?]").definition.payload
    for payload, complaint in (
        (base64.b64encode(shifted).decode(), "other rows"),
        ("?", "damaged"),
    ):
        with pytest.raises(fd.errors.FedraError, match=complaint):
            TOTAL(view._prepared(derivations=(attrs.evolve(honest, payload=payload),)))


@pytest.mark.parametrize(
    "view",
    [
        ROWS.declare(age="float64"),
        ROWS.derive("x", DECADES),
        ROWS.filter("visit", ">=", np.datetime64("2020-01-01")),
    ],
)
def test_a_worker_of_the_first_release_is_named_for_an_upgrade(view):
    old = WorkerProxy("east", None, revision=0)
    old.call(ROWS.select("age")._bind(fd.to_type("float64[?]"), ""))
    with pytest.raises(RefusedError, match="Upgrade Fedra at east"):
        old.call(view.select("age")._bind(fd.to_type("float64[?]"), ""))
