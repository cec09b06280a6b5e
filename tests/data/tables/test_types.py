"""A cell's text stands until a declaration or a use gives it a type."""

import datetime

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedra as fd
from fedra.data.tables import date_cells
from fedra.errors import DataError, TypeCheckError
from tests.support.computations import through_clients


def values(view):
    return np.concatenate(list(view)).tolist()


def kept(data, *test):
    return values(data.filter("x", *test).select("n"))


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["1", "", "-2"], "int64"),
        (["1", "2.5", "NaN", "1e3"], "float64"),
        (["1,5", "2"], "float64"),
        (["01", "2"], "str"),
        (["12345678901234567890"], "str"),
        (["TRUE", "false"], "bool"),
        (["31.12.2019", "2020-01-02"], "date"),
        (["2020-01-02 03:04", "2020-01-02"], "datetime"),
        (["9:30", "11:15 PM"], "time"),
        (["", ""], "empty"),
    ],
)
def test_the_schema_says_what_a_column_looks_like(column, cells, kind):
    assert column(cells).schema()["here"] == {"x": kind, "n": "int64"}


def test_each_use_reads_the_same_cells_in_its_own_way(column):
    data = column(["250.10", "250.1", "9"])
    assert (kept(data, "==", "250.10"), kept(data, "==", 250.1)) == ([0], [0, 1])
    assert through_clients("str[?]")(data.select("x"))[0].tolist() == [b"250.10", b"250.1", b"9"]
    assert values(data.encode("x", ["9", "250.1", "250.10"]).select("x")) == [2, 1, 0]


def test_large_integers_are_compared_and_converted_exactly(column):
    data = column([2**53, 2**53 + 1, "7.0"])
    assert kept(data, "==", 2**53 + 1) == [1]
    assert values(data.select("x").declare("int64")) == [2**53, 2**53 + 1, 7]


def test_only_the_rows_that_are_left_need_to_be_numbers(column):
    data = column(["1", "unknown", "3"]).declare(n="int8")
    assert through_clients("int8[?]")(data.filter("x", "!=", "unknown").select("x"))[
        0
    ].tolist() == [1, 3]
    with pytest.raises(TypeCheckError, match="'x' should be int8, but holds text") as caught:
        through_clients("int8[?]")(data.select("x"))
    assert "unknown" in caught.value.detail
    assert "unknown" not in caught.value.message


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1,234", "2,5"], {}, [1.234, 2.5]),
        (["1,234"], {"decimal": ","}, [1.234]),
        (["1,234", "1,234,567.5"], {"thousands": ","}, [1234, 1234567.5]),
        (["1.234", "1.234,5"], {"thousands": "."}, [1234, 1234.5]),
        (["1\u202f234,5", "1.234"], {"thousands": " "}, [1234.5, 1.234]),
        (["\u22121.5", ".5", "5.", "inf", "True"], {}, [-1.5, 0.5, 5, np.inf, 1]),
    ],
)
def test_numbers_as_people_write_them(column, cells, options, expected):
    assert values(column(cells, **options).select("x").declare("float64")) == expected


@pytest.mark.parametrize(
    ("text", "options", "complaint"),
    [
        ("x;n\n1,234;1\n999;2\n", {}, "form 1,234.*thousands=','.*decimal=','"),
        ("x;n\n1.234;1,5\n999;2\n", {}, r"form 1\.234.*thousands='\.'"),
        ("x;n\n1.234;1\n", {"decimal": ","}, r"form 1\.234"),
        ("x;n\n1,234.5;1\n", {}, "holds text.*thousands"),
        ("x;n\n1_000;1\n", {}, "holds text"),
    ],
)
def test_a_mark_between_thousands_is_never_guessed(read, text, options, complaint):
    with pytest.raises((DataError, TypeCheckError), match=complaint):
        values(read(text, **options).select("x").declare("float64"))


def test_a_filler_takes_the_type_of_the_use(column):
    data = column(["1", "", "3"]).select("x")
    assert values(data.fill_missing(0.5)) == [1, 0.5, 3]
    assert np.isnan(values(data.fill_missing(np.nan))[1])
    assert values(data.fill_missing("?").declare("str")) == [b"1", b"?", b"3"]
    with pytest.raises(DataError, match=r"used as int64, unlike its filler '\?'"):
        values(data.fill_missing("?"))


@pytest.mark.parametrize(
    "cells",
    [
        ["12/31/2019", "1/15/2020", "10/2/2021"],
        ["31.12.2019", "15.01.2020", "02.10.2021"],
        ["31 Dec 2019", "15-JAN-2020", "2oct2021"],
        ["December 31, 2019", "Jan 15, 2020", "Oct. 2 2021"],
        ["2019/12/31", "2020-1-15", "20211002"],
        ["2019-12-31T23:59:59", "15.01.2020 14:30", "2021-10-02 1:05:00 PM"],
    ],
)
def test_dates_compare_and_subtract_however_they_are_written(column, cells):
    data = column(cells)
    assert kept(data, ">=", "2020-01-01") == [1, 2]
    assert kept(data, "<=", datetime.date(2020, 1, 15)) == [0, 1]
    assert kept(data, "in", [np.datetime64("2021-10-02"), "15 Jan 2020"]) == [1, 2]
    assert np.diff(values(data.select("x").declare("date"))).tolist() == [15, 626]
    assert values(data.select("x")) == [cell.encode() for cell in cells]


@given(st.datetimes(datetime.datetime(1000, 1, 1)), st.integers(-720, 720))
def test_any_moment_is_read_as_python_counts_it(moment, minutes):
    zoned = moment.replace(tzinfo=datetime.timezone(datetime.timedelta(minutes=minutes)))
    since = zoned - datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
    microseconds = since // datetime.timedelta(microseconds=1)
    assert date_cells.moment_in(zoned.isoformat().encode(), "datetime", "dmy") == microseconds
    assert date_cells.moment_in(zoned.isoformat().encode(), "date", "dmy") == since.days
    days = (moment.date() - datetime.date(1970, 1, 1)).days
    for form, order in (("%d.%m.%Y", "dmy"), ("%m/%d/%Y %I:%M %p", "mdy"), ("%d %B %Y", "mdy")):
        assert date_cells.moment_in(moment.strftime(form).encode(), "date", order) == days


@pytest.mark.parametrize("type_", [None, "date", "datetime"])
def test_a_filter_may_write_a_date_as_eight_digits(column, type_):
    data = column(["31.01.2020 14:30", "2020-02-01"], types={"x": type_} if type_ else {})
    assert kept(data, "==", "20200131") == kept(data, "<=", "20200131") == [0]
    assert kept(data, "in", ["20200131", "2020-02-01"]) == [0, 1]
    assert kept(column(["2020-01-31", "unknown", "20200131"]), "==", "20200131") == [0, 2]
    assert kept(column(["20200131", "A7", "99999999"]), "==", "20200131") == [0]


def test_times_of_day(column):
    data = column(["9:30", "12:00 AM", "6:00 pm"])
    assert kept(data, "<", datetime.time(10)) == [0, 1]
    assert values(data.select("x").declare("time")) == [9.5 / 24, 0, 0.75]
    assert kept(
        column(["2020-01-01 12:00+02:00", "2020-01-01 11:00"]), "<", "2020-01-01T10:30"
    ) == [0]
    assert kept(column(["1:20", "1:160"]), "==", "1:20") == [0]


def test_an_ambiguous_order_is_an_error_only_when_it_is_used(column):
    cells = ["01/02/2020", "03/01/2020"]
    assert values(column(cells).select("n")) == [0, 1]
    with pytest.raises(DataError, match=r"column 'x' could have the day or.*--date-order"):
        kept(column(cells), ">=", "2020-02-01")
    assert kept(column(cells, date_order="dmy"), ">=", "2020-02-01") == [0]
    assert kept(column(cells, date_order="mdy"), ">=", "2020-02-01") == [1]
    # The whole column shows the order, whichever rows a filter has left.
    assert kept(column([*cells, "13/01/2020"]).filter("n", "<", 2), ">=", "2020-02-01") == [0]


@pytest.mark.parametrize(
    ("cells", "test", "complaint"),
    [
        (["13/01/2020", "01/13/2020"], (">", "2020-01-01"), "fit neither order"),
        (["31.12.19"], (">", "2020-01-01"), "four digits"),
        (["31.12.19"], ("==", "2019-12-31"), "four digits"),
        (["31.12.19"], (">", "2020"), "holds numbers or dates"),
        (["2020-02-30"], (">", "2020-01-01"), "not one"),
        (["43831"], (">", "2020-01-01"), "not one"),
        (["2020-01-02"], (">", "01/02/2020"), "not clearly"),
        (["2020-01-02"], (">", 2020), "unlike"),
        (["2020-01-02"], ("==", "2020-01"), "not clearly"),
        (["9", "30"], (">=", "18"), "Pass a number"),
        (["20000.0", "30000.0"], ("==", "20000"), "zero decimals"),
    ],
)
def test_a_comparison_that_could_be_wrong_is_refused(column, cells, test, complaint):
    with pytest.raises((DataError, TypeCheckError), match=complaint):
        kept(column(cells), *test)


def test_text_that_the_first_release_compared_rightly_still_is(column):
    data = column(["2019-12-31", "2020-06-01", "unknown"])
    assert kept(data, "==", "2020-06-01") == [1]
    assert kept(data, "not in", ["31.12.2019", "Unknown"]) == [1]
    assert kept(column(["2019-12-31", "2020-06-01"]), ">=", "2020") == [1]
    assert kept(column(["01234", "20000"]), ">=", "02000") == [1]
    assert kept(column(["01/02/2020", "1/2/2020"]).declare(x="str"), "==", "01/02/2020") == [0]


def test_dates_in_a_frame_and_in_json_are_dates_too(read):
    frame = pd.DataFrame({"x": pd.to_datetime(["2019-12-31", None, "2020-01-02"]), "n": range(3)})
    lines = '{"x": "31.12.2019", "n": 0}\n{"n": 1}\n{"x": "02.01.2020", "n": 2}\n'
    for data in (fd.ClientData([frame]), read(lines, ".jsonl")):
        assert data.schema()["here"]["x"] == "date"
        assert kept(data.drop_missing("x"), ">", pd.Timestamp("2020-01-01")) == [2]


def test_a_date_is_a_number_only_if_the_driver_declares_it(column):
    with pytest.raises(TypeCheckError, match=r"holds dates.*declare it as date"):
        through_clients("float64[?]")(column(["2020-01-02"], types={"x": "date"}).select("x"))


def test_a_site_declares_types(column):
    data = column(["31.12.19", "", "02.01.20"], types={"X": "date(%d.%m.%y)", "n": "float32"})
    assert data.schema()["here"] == {"x": "date", "n": "float32"}
    assert kept(data.drop_missing("x"), ">", "2020-01-01") == [2]
    codes = column(["10", "20"], types={"x": "str"})
    assert (values(codes.select("x")), kept(codes, "==", 20)) == ([b"10", b"20"], [1])


@pytest.mark.parametrize(
    ("types", "complaint"),
    [
        ({"x": "int64"}, "'x' should be int64"),
        ({"x": "date(%Y)"}, "does not fit the format"),
        ({"x": "decimal"}, "not a type of column"),
        ({"y": "str"}, "no column 'y'"),
    ],
)
def test_a_declaration_that_does_not_hold_stops_the_site_at_once(column, types, complaint):
    with pytest.raises(DataError, match=complaint):
        column(["1.5"], types=types)


def test_declared_types_give_a_training_program_one_digest(read, tmp_path):
    class Linear(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.float())

    process = fd.learning.fed_avg(
        Linear(2, 2),
        loss=torch.nn.functional.cross_entropy,
        client_optimizer=fd.learning.sgd(0.1),
    )

    def digests(declare):
        for number, rows in enumerate(["30,1,0\n40,2,1\n", "30.0,1.5,0\n40.0,2,1\n"]):
            view = declare(read("age,dose,y\n" + rows).select(["age", "dose"], "y"))
            saved = process.save(tmp_path / f"{number}{declare.__name__}", view.batch(2))
            yield tuple(fd.load(path).definition.digest for path in saved)

    def declared(view):
        return view.declare("float32", y="int64")

    def as_in_the_file(view):
        return view

    assert [len(set(digests(each))) for each in (as_in_the_file, declared)] == [2, 1]
