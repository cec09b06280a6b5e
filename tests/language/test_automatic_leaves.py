"""An undecorated function gives what it gave in the first release, where it was TensorFlow code."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import is_tensor

import fedra as fd
from fedra.errors import ExecutionError, TypeCheckError
from fedra.ir.leaf import Leaf
from fedra.ir.program import functions_in

ARRAY, TENSORFLOW = "fedra.array/1", "tensorflow.graph/1"
MATRIX, OFFSET = [[1, 2], [3, 4]], tf.constant(10)


def magnitude(x):
    if x < 0:
        x = -x
    return x


def halvings(x):
    count = 0
    while x > 1:
        x, count = x // 2, count + 1
    return count


def by_kind(x):
    return abs(x) if tf.is_tensor(x) else -abs(x)


def by_attribute(x):
    return abs(x) if getattr(x.dtype, "is_floating", False) else -abs(x)


# The function, its parameter and arguments, the type of its result and its results, and its format.
CASES = {
    "floor division": (lambda x: x // 2, "int32", [7, -7], "int32", [3, -4], ARRAY),
    "remainder": (lambda x: x % -3, "int64", [7, -7], "int64", [-2, -1], ARRAY),
    "true division": (lambda x: abs(x) / 2, "int32", [7, -1], "float64", [3.5, 0.5], ARRAY),
    "division of bytes": (lambda x: abs(x) / 2, "int8", [7], "float32", [3.5], ARRAY),
    "floor division of floats": (lambda x: x // 0.1, "float32", [1.5], "float32", [15], ARRAY),
    "overflow": (lambda x: x**2, "int8", [12], "int8", [-112], ARRAY),
    "a wider float": (lambda x: -x * np.float64(2), "float32", [1.5], "float32", [-3], ARRAY),
    "a wider integer": (lambda x: np.int64(2) * -x, "int16", [3], "int16", [-6], ARRAY),
    "a NumPy array": (lambda x: -x * np.ones(2), "float16", [3], "float16[2]", [[-3, -3]], ARRAY),
    "a NumPy float": (lambda x: -x * np.float64(2), "int32", [3], "int32", [-6], TENSORFLOW),
    "a NumPy matrix": (
        lambda x: np.eye(2) @ x,
        "int32[2,2]",
        [MATRIX],
        "int32[2,2]",
        [MATRIX],
        TENSORFLOW,
    ),
    "constant results": (
        lambda x: (-x, 1, 0.5),
        "int64",
        [3],
        "<int64,int32,float32>",
        [(-3, 1, 0.5)],
        ARRAY,
    ),
    "an index": (lambda x: x[-1, 0], "int32[?,2]", [MATRIX], "int32", [3], ARRAY),
    "a list as index": (lambda x: x[[0, 1]], "int32[2,2]", [MATRIX], "int32", [2], TENSORFLOW),
    "if": (magnitude, "int32", [-2, 3], "int32", [2, 3], TENSORFLOW),
    "while": (halvings, "int32", [1, 9], "int32", [0, 3], TENSORFLOW),
    "is_tensor": (by_kind, "int32", [-2], "int32", [2], TENSORFLOW),
    "is_tensor in a helper": (lambda x: 2 * by_kind(x), "int32", [-2], "int32", [4], TENSORFLOW),
    "is_tensor by its own name": (
        lambda x: abs(x) * int(is_tensor(x)),
        "int32",
        [-2],
        "int32",
        [2],
        TENSORFLOW,
    ),
    "getattr": (by_attribute, "float32", [-2], "float32", [2], TENSORFLOW),
    "joined strings": (lambda x: x[0] + "!", "str[1]", [["a"]], "str", [b"a!"], TENSORFLOW),
    "a picked string": (
        lambda x: x[-1],
        "str[?]",
        [["a", "bc"], ["d"]] * 9,
        "str",
        [b"bc", b"d"] * 9,
        ARRAY,
    ),
    "sliced strings": (
        lambda x: x[::-1],
        "str[2]",
        [["a", "bc"]],
        "str[2]",
        [[b"bc", b"a"]],
        ARRAY,
    ),
    "a string beside a number": (
        lambda name, n: (name, -n),
        "<str,int32>",
        [("a", 1)] * 9,
        "<str,int32>",
        [(b"a", -1)] * 9,
        ARRAY,
    ),
    "equal strings": (lambda x: x == "a", "str", ["a", "b"], "bool", [True, False], TENSORFLOW),
    "a captured tensor": (lambda x: x + OFFSET, "int32", [1], "int32", [11], TENSORFLOW),
}


def mapped(function, member):
    return fd.federated_computation(
        lambda x: fd.federated_map(function, x), f"{{{member}}}@CLIENTS"
    )


def formats_in(computation):
    return {x.format for x in functions_in(computation.definition) if isinstance(x, Leaf)}


@pytest.mark.parametrize("name", CASES)
def test_results_and_their_types_are_as_released(name, anywhere):
    function, member, arguments, result, expected, format_ = CASES[name]
    computation = mapped(function, member)
    assert str(computation.type_signature.result.member) == result
    np.testing.assert_equal(computation(arguments), expected)
    assert formats_in(computation) == {format_}


@pytest.mark.parametrize(
    ("function", "expected", "format_"),
    [
        (lambda x, divisor: x // divisor, [3, -4], ARRAY),
        (lambda x, divisor: tf.abs(x) // divisor, [3, 3], TENSORFLOW),
    ],
)
def test_a_value_of_the_enclosing_computation_is_captured(function, expected, format_, anywhere):
    @fd.federated_computation("{int32}@CLIENTS", "int32@SERVER")
    def divide(values, divisor):
        shared = fd.federated_broadcast(divisor)
        return fd.federated_map(lambda x: function(x, shared), values)

    assert str(divide.type_signature.result) == "{int32}@CLIENTS"
    assert divide([7, -7], 2) == expected
    assert formats_in(divide) == {format_}


@pytest.mark.parametrize("function", [lambda x: 1 // x[0], lambda x: 2 ** (x - 1), lambda x: x[1]])
def test_what_failed_for_one_client_still_does(function, anywhere):
    with pytest.raises(ExecutionError, match="client 1"):
        mapped(function, "int32[?]")([[1, 2], [0]])


@pytest.mark.parametrize(
    ("function", "advice"),
    [(lambda x: x * np.float64(2), "Cast one of them"), (lambda x: x[[0]], "xp.asarray")],
)
def test_array_code_is_told_to_avoid_what_libraries_disagree_about(function, advice):
    with pytest.raises(TypeCheckError, match=advice):
        fd.array_computation(function, "int32[2]")


def test_array_code_may_probe_for_attributes():
    probing = mapped(lambda x: x.sum() if hasattr(x, "shape") and x.ndim else x.mean(), "int32[2]")
    assert (probing([[1, 2]]), formats_in(probing)) == ([3], {ARRAY})
