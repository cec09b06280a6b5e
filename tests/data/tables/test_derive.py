import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import fedra as fd
from fedra.errors import DataError
from tests.support.computations import through_clients

ROWS = """id,kg,m,entry,exit,smoker
a,80,2,31.12.2019,2020-03-01,yes
a,,1.5,01.01.2020,2020-01-11 12:00,no
b,90,1.5,15.01.2020,ongoing,no
"""


@pytest.fixture
def patients(read):
    return read(ROWS, client_column="id").derive("bmi", lambda kg, m: kg / m**2)


def lists(view):
    return [own.tolist() for own in view]


def test_a_derived_column_is_used_like_any_other(patients, anywhere):
    view = patients.drop_missing().filter("bmi", ">", 30).select(["m", "BMI"]).batch(2)
    first, second = through_clients("float32[?,2]*")(view)
    assert (first, lists(second)) == ([], [[[1.5, 40]]])


def test_it_is_missing_where_an_input_is_or_where_it_is_nan(patients):
    with pytest.raises(DataError, match="'bmi' has missing values"):
        lists(patients.select("bmi"))
    assert lists(patients.select("bmi").fill_missing(0)) == [[20, 0], [40]]
    assert lists(patients.select("bmi").fill_missing({"kg": 45})) == [[20, 20], [40]]
    roots = patients.derive("root", lambda bmi: (bmi - 24) ** 0.5).select("root")
    assert lists(roots.drop_missing()) == [[], [4]]


def test_dates_are_subtracted_in_days_among_the_rows_that_filters_leave(patients):
    ended = patients.filter("exit", "!=", "ongoing")
    days = ended.derive("days", lambda start, stop: stop - start, "entry", "exit").select("days")
    assert lists(days.declare(entry="date", exit="datetime")) == [[61, 10.5], []]
    assert lists(days.declare(entry="date", exit="date")) == [[61, 10], []]


def test_a_value_for_all_missing_ones_fills_its_inputs_whether_or_not_they_are_selected(read):
    data = read("a,b\n1,\n,2\n3,4\n").fill_missing(0).derive("total", lambda a, b: a + b)
    assert lists(data.select("total")) == [[1, 2, 7]]
    assert lists(data.select(["total", "a"])) == [[[1, 1], [2, 0], [7, 3]]]
    twice = data.derive("twice", lambda total: 2 * total)
    assert lists(twice.select("twice")) == [[2, 4, 14]]
    assert fd.stats.describe(twice, "twice").to_pandas()["mean"].item() == pytest.approx(20 / 3)


@pytest.fixture(params=["1955", "2020", "2180"])
def stays(request):
    """Stays of whole minutes, which start at any second. Some sites shift dates by centuries."""
    random = np.random.default_rng(0)
    start = pd.Timestamp(request.param) + pd.to_timedelta(random.integers(10**8, size=300), "s")
    minutes = random.choice([1, 7, 41, 240, 1501, 100_003], 300)
    frame = pd.DataFrame({"a": start, "b": start + pd.to_timedelta(minutes, "min"), "n": minutes})
    return fd.ClientData([frame]).declare(a="datetime", b="datetime"), minutes


def later_of(a, b):
    return a.__array_namespace__().where(a > b, a, b)


@pytest.mark.parametrize(
    ("function", "minutes_in_unit"),
    [
        (lambda a, b: b - a, 1440),
        (lambda a, b: (b - a) * 24, 60),
        (lambda a, b: 24 * b - 24 * a, 60),
        (lambda a, b: abs(a - b) * 24 * 60, 1),
        (lambda a, b: (b - a) / 365.25, 525_960),
        (lambda a, b: (later_of(a, b) - -later_of(-a, -b)) * 1440, 1),
    ],
)
def test_a_difference_of_times_is_exact(stays, function, minutes_in_unit):
    data, minutes = stays
    assert lists(data.derive("x", function).select("x")) == [list(minutes / minutes_in_unit)]


def test_times_stay_exact_in_a_comparison_and_in_a_second_derived_column(stays):
    data, minutes = stays
    data = data.derive("due", lambda a: a + 4 / 24).derive("late", lambda b, due: (b - due) * 24)
    assert lists(data.filter("late", "==", 0).select("n")) == [[240] * sum(minutes == 240)]
    is_early = data.derive("early", lambda a, b: b <= a + 4 / 24).select("early")
    assert lists(is_early) == [list(minutes <= 240)]


def test_stays_that_end_on_a_point_of_the_grid_are_counted_there(stays):
    data, minutes = stays
    data = data.derive("hours", lambda a, b: (b - a) * 24).derive("left", lambda n: n > 0)
    curve = fd.stats.kaplan_meier(data, duration="hours", event="left", times=[4])
    assert curve.to_pandas()["surv_prob"].item() == pytest.approx(np.mean(minutes > 240))


def test_microseconds_are_kept_and_so_is_what_is_not_a_time(read):
    data = read("a,b\n2020-01-01 10:00:00,2020-01-01 10:00:00.000001\n")
    data = data.declare(a="datetime", b="datetime")
    assert lists(data.derive("x", lambda a, b: (b - a) * 86400).select("x")) == [[1e-6]]
    assert lists(data.derive("x", lambda a: (a - a) + 1e-13).select("x")) == [[1e-13]]


def test_its_type_is_its_leafs_whatever_the_file_has(patients):
    doubled = fd.array_computation(lambda m: m * 2, "float32[?]")
    view = patients.derive("twice", doubled).derive("tall", lambda m: m > 1.8)
    assert str(view.select("twice", "tall").type_signature) == "{<float32[?],bool[?]>}@CLIENTS"
    assert view.type_signature.member.names[-3:] == ("bmi", "twice", "tall")


def test_it_gets_the_codes_of_earlier_encodings_only(patients):
    view = patients.encode("smoker", ["no", "yes"]).derive("x", lambda smoker, m: smoker + m)
    assert lists(view.encode("m", [2, 1.5]).select(["x", "m"])) == [[[3, 0], [1.5, 1]], [[1.5, 1]]]


def test_rows_can_be_looked_up_in_a_fixed_table(patients):
    def band(m):
        xp = m.__array_namespace__()
        return xp.take(np.array([10, 20]), xp.searchsorted(np.array([1.8]), m))

    assert lists(patients.derive("band", band).select("band").take(1)) == [[20], [10]]


@pytest.mark.parametrize(
    ("name", "function", "complaint"),
    [
        ("x", lambda m: m - m.mean(), "could depend on the other rows"),
        ("x", lambda m: m[::-1], "could depend on the other rows"),
        ("x", lambda m: m * np.array([1.0, 2.0]), "should take a vector of numbers"),
        ("x", lambda m: (m, m), "and give one"),
        ("x", lambda height: height, "no column 'height'"),
        ("x", fd.tf_computation(lambda m: tf.square(m)), "array_computation"),
        ("x", "kg / m", "takes a function"),
        ("KG", lambda m: m, "There is a column 'KG' already"),
    ],
)
def test_mistakes_are_named(patients, name, function, complaint):
    with pytest.raises(DataError, match=complaint):
        lists(patients.derive(name, function).select(name))
