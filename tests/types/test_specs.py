import collections

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.types.inference import infer_type

Point = collections.namedtuple("Point", "y x")


@pytest.mark.parametrize(
    ("spec", "notation"),
    [
        (np.float32, "float32"),
        (np.dtype("uint8"), "uint8"),
        (tf.string, "str"),
        (int, "int32"),
        (tf.TensorSpec([None, 3], tf.bfloat16), "bfloat16[?,3]"),
        (tf.TensorSpec(None, tf.bool), "bool[...]"),
        (tf.data.DatasetSpec({"y": tf.TensorSpec([None], tf.int32)}), "<y=int32[?]>*"),
        ((np.int32, "float32[2]"), "<int32,float32[2]>"),
        ({"y": np.int32, "x": [bool, bool]}, "<y=int32,x=<bool,bool>>"),
        (Point("int32", np.float32), "<y=int32,x=float32>"),
        ([("a", np.int32), np.float32], "<a=int32,float32>"),
        (" { < x = float32[ ?, 784 ] > * } @ CLIENTS ", "{<x=float32[?,784]>*}@CLIENTS"),
        ("( -> int32@SERVER)", "( -> int32@SERVER)"),
    ],
)
def test_ways_to_write_a_type(spec, notation):
    assert str(fd.to_type(spec)) == notation


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ("<size=int32[-5]>", "size"),
        ("<size=int32[1.5]>", "size"),
        ("flaot32", "expected a dtype"),
        ("{int32}", "}@"),
        ("int32@EVERYWHERE", "CLIENTS or SERVER"),
        ("<a=int32,a=int32>", "2 fields named 'a'"),
        ({"a=int32,b": np.int32}, "'a=int32,b' cannot name a field"),
        ({"age": 3}, "'age'"),
        ({1: np.int32}, "Use strings as keys"),
        ("<" * 5000, "nesting"),
        ("int32@SERVER@SERVER", "cannot be placed"),
    ],
)
def test_mistakes_are_named(spec, complaint):
    with pytest.raises(TypeError, match=complaint):
        fd.to_type(spec)


@pytest.mark.parametrize("shape", [[-5], [1.5], [True], "3", 3])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(TypeError, match="not a shape"):
        fd.TensorType(np.int32, shape)


def test_an_open_size_is_not_equivalent_to_a_known_one():
    assert fd.to_type("int32[?]").is_assignable_from("int32[10]")
    assert not fd.to_type("int32[?]").is_equivalent_to("int32[10]")


@pytest.mark.parametrize(
    ("value", "notation"),
    [
        (1, "int32"),
        (2**40, "int64"),
        (1.0, "float32"),
        (True, "bool"),
        ("text", "str"),
        (np.zeros((2, 3)), "float64[2,3]"),
        (np.array(["a", "bc"]), "str[2]"),
        ({"b": [1, 2.0], "a": ()}, "<b=<int32,float32>,a=<>>"),
        (Point(1, b"x"), "<y=int32,x=str>"),
    ],
)
def test_inference(value, notation):
    assert str(infer_type(value)) == notation


def test_inference_from_tensorflow():
    assert str(infer_type((tf.zeros([2]), tf.data.Dataset.range(3)))) == "<float32[2],int64*>"


def test_a_value_without_a_type_is_located():
    with pytest.raises(TypeError, match=r"\.config\[1\] is None"):
        infer_type({"config": (1, None)})
