"""Fedra's objects and the user's own keep their meaning inside TensorFlow's machinery."""

import keras
import pytest
import tensorflow as tf

import fedra as fd


def test_tf_nest_takes_each_kind_of_type_for_one_value():
    notations = ["int32[2]", "<a=int32>", "int32*", "{int32}@CLIENTS", "(int32 -> int32)"]
    types = [*map(fd.to_type, notations), fd.AbstractType("T"), fd.PlacementType()]
    assert tf.nest.flatten({"all": types}) == types
    assert tf.nest.map_structure(str, types)[:5] == notations


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: keras.optimizers.SGD(0.5, momentum=0.5), 1 - 0.5 - 0.75),
        (lambda: keras.optimizers.Adam(0.25), 0.5),
    ],
)
def test_an_optimizers_slots_start_afresh_in_each_call(make, expected, anywhere):
    @fd.tf_computation("float32")
    def two_steps(gradient):
        weight, optimizer = tf.Variable(1.0), make()
        for _ in range(2):
            optimizer.apply_gradients([(gradient, weight)])
        return weight

    assert [two_steps(1.0), two_steps(1.0)] == pytest.approx([expected] * 2, abs=1e-4)


def test_a_variable_that_is_made_in_an_init_scope_of_an_inner_function():
    @fd.tf_computation("float32")
    @tf.function
    def add(x):
        with tf.init_scope():
            total = tf.Variable(2.0)
        return total.assign_add(x)

    assert [add(1.0), add(3.0)] == [3.0, 5.0]


class NeedsTwoError(Exception):
    def __init__(self, first, second):
        super().__init__(first, second)


class OwnTextError(Exception):
    def __str__(self):
        return "Its own text."


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["plain", "tf.function"])
@pytest.mark.parametrize(
    "error", [NeedsTwoError(1, 2), OwnTextError(), KeyError("k"), OSError(2, "")]
)
def test_the_users_own_exception_comes_out_with_its_line(error, wrap):
    error = type(error)(*error.args)

    def body(x):
        if x > 0:
            raise error
        return x

    with pytest.raises(type(error)) as caught:
        fd.tf_computation(wrap(body), "int32")
    assert caught.value is error
    assert "raise error" in caught.value.__notes__[0]
