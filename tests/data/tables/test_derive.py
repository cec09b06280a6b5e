import numpy as np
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
