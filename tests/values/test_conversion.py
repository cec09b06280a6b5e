import collections
import dataclasses

import attrs
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import fedra as fd
from fedra.executors import to_python, to_value
from tests.support.comparing import assert_same
from tests.support.computations import identity, through_clients
from tests.support.strategies import local_types, value_types, values

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Data:
    y: object
    x: object


@attrs.frozen
class Attrs:
    y: object
    x: object


@given(value_types(), st.data())
def test_values_survive_conversion_and_storage(type_, data):
    value = data.draw(values(type_))
    assert_same(to_python(to_value(value, type_)), value)
    stored = fd.dumps(value, type_)
    assert_same(fd.loads(stored), value)
    assert fd.dumps(fd.loads(stored), type_) == stored


@settings(max_examples=25)
@given(local_types(), st.data())
def test_values_survive_a_leaf_at_clients(anywhere, member, data):
    clients = data.draw(st.lists(values(member), min_size=1, max_size=3))
    assert_same(through_clients(member)(clients), clients)


@pytest.mark.parametrize("make", [Pair, Data, Attrs, dict, collections.OrderedDict])
def test_containers_go_in_and_come_back(make):
    result = fd.tf_computation(lambda value: value)(make(y=1, x=2.5))
    assert type(result) is make
    assert result == make(y=1, x=2.5)


def test_tuples_and_lists_come_back():
    assert fd.tf_computation(lambda x: [x, (x, [x])], "int32")(1) == [1, (1, [1])]


@pytest.mark.parametrize(
    "elements",
    [
        lambda: [{"x": 1, "y": 10}, {"y": 20, "x": 2}],
        lambda: [Pair(x=1, y=10), Data(x=2, y=20)],
        lambda: tf.data.Dataset.from_tensor_slices({"x": [1, 2], "y": [10, 20]}),
        lambda: tf.data.Dataset.from_tensor_slices(Pair(x=[1, 2], y=[10, 20])),
    ],
)
def test_fields_in_unsorted_order_are_never_swapped(anywhere, elements):
    @fd.tf_computation("<y=int32,x=int32>*")
    def difference(rows):
        return rows.reduce(0, lambda total, row: total + row["y"] - row["x"])

    @fd.federated_computation("{<y=int32,x=int32>*}@CLIENTS")
    def both(rows):
        return fd.federated_map(difference, rows), fd.sequence_sum(rows)

    assert both([elements()]) == ([27], [{"y": 30, "x": 3}])


def test_clients_may_order_their_keys_differently():
    echo = identity("{<y=int32,x=int32>}@CLIENTS")
    assert echo([{"x": 1, "y": 2}, {"y": 3, "x": 4}]) == [{"y": 2, "x": 1}, {"y": 3, "x": 4}]
    with pytest.raises(TypeError, match=r"client 1\].* lacks the field 'x'"):
        echo([{"x": 1, "y": 2}, {"y": 3}])


def test_an_open_dimension_takes_any_number_of_rows(anywhere):
    clients = [np.ones((rows, 2), np.float32) for rows in (8, 3, 0)]
    assert_same(through_clients("float32[?,2]")([*clients[:2], []]), clients)


@pytest.mark.parametrize(
    ("type_", "value"),
    [
        ("int32", 2**40),
        ("int32", 1.9),
        ("int32", float("nan")),
        ("int32", "1"),
        ("int32", None),
        ("int64", 2**63),
        ("int64", 2**200),
        ("uint8", -1),
        ("uint64", np.int64(-1)),
        ("bool", 2),
        ("float32", 2**24 + 1),
        ("float16", 1e6),
        ("float32", 1j),
        ("str", 1),
        ("int32[2]", [1, 2, 3]),
        ("int32[?,?]", [[1], [2, 3]]),
        ("int64[2]", [2**53 + 1, 0.5]),
    ],
)
def test_a_conversion_that_would_change_a_value_names_the_field(type_, value):
    with pytest.raises(TypeError, match=r"\.age should be"):
        to_value({"age": value}, {"age": type_})
    with pytest.raises(TypeError, match=r"\[client 0\]\.age should be"):
        to_value([{"age": value}], f"{{<age={type_}>}}@CLIENTS")


def test_exact_conversions_are_made():
    converted = to_python(
        to_value((2.0, [2**53 + 1, 1.0], 2**64 - 1, 1), "<int8,int64[2],uint64,float16>")
    )
    assert_same(
        converted, (np.int8(2), np.array([2**53 + 1, 1]), np.uint64(2**64 - 1), np.float16(1))
    )


def test_strings_are_exact_bytes(anywhere):
    assert through_clients("str")([b"a\0\0", b"\xff", "é", ""]) == [
        b"a\0\0",
        b"\xff",
        b"\xc3\xa9",
        b"",
    ]


def test_results_and_arguments_share_no_memory():
    argument, echo = np.zeros(3, np.float32), identity("float32[3]")
    result = echo(argument)
    result += 1
    assert not argument.any()


def test_an_endless_dataset_is_refused():
    with pytest.raises(TypeError, match="endless"):
        identity("int64*")(tf.data.Dataset.range(3).repeat())


def test_a_list_for_a_type_without_braces_gets_a_hint():
    with pytest.raises(TypeError, match=r"declare \{float32\}@CLIENTS"):
        fd.executors.to_value([1.0, 2.0], "float32@CLIENTS")


@pytest.mark.parametrize("shape", [(2**23 + 3,), (3, 2**22), (1, 2**23 + 1)], ids=str)
def test_a_large_argument_is_copied_whole(shape):
    given = np.arange(np.prod(shape)).reshape(shape)
    value = fd.executors.to_value(given)
    given += 1
    assert np.array_equal(fd.executors.to_python(value), given - 1)
