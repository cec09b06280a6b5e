import functools

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd

both = pytest.mark.parametrize("decorator", [fd.tf_computation, fd.federated_computation])


@both
def test_several_parameters_are_packed_into_a_struct(decorator):
    @decorator("int32", np.int32, "int32")
    def affine(x, scale, *, shift=100):
        """Scales and shifts."""
        return x * scale + shift

    assert str(affine.type_signature) == "(<x=int32,scale=int32,shift=int32> -> int32)"
    assert (affine.__name__, affine.__doc__) == ("affine", "Scales and shifts.")
    for computation in (affine, fd.loads(fd.dumps(affine))):
        assert computation(2, 3) == 106
        assert computation(scale=3, shift=1, x=2) == 7
        assert computation({"shift": 0, "x": 2, "scale": 4}) == 8


@both
def test_one_struct_is_spread_over_the_parameters_by_name(decorator):
    difference = decorator(lambda a, b: a - b, "<b=int32,a=int32>")
    assert difference(5, 3) == difference(b=3, a=5) == difference({"a": 5, "b": 3}) == 2


@both
def test_no_arguments(decorator):
    for seven in (decorator(lambda: 7), decorator()(lambda: 7)):
        assert str(seven.type_signature) == "( -> int32)"
        assert seven() == 7


@both
def test_a_polymorphic_function_is_traced_once_for_each_type(decorator):
    traced = []

    @decorator
    def double(x, factor=2):
        traced.append(None)
        return x * factor

    assert [double(1), double(x=2), double(1.5), double(2.5), double(3, factor=3)] == [
        2,
        4,
        3,
        5,
        9,
    ]
    assert len(traced) == 3
    assert str(double.specialize("int8[?]").type_signature) == "(int8[?] -> int8[?])"
    with pytest.raises(TypeError, match="specialize"):
        fd.dumps(double)


@pytest.mark.parametrize("numbers", [[1.0, 2.0], [[1, 2], [3, 4]]])
@pytest.mark.parametrize("body", [lambda x: x * 2, lambda x: x + x, lambda x: 1 - x])
def test_a_leaf_refuses_arithmetic_on_a_list_that_python_would_repeat_or_join(body, numbers):
    with pytest.raises(TypeError, match="pass a NumPy array"):
        fd.tf_computation(body)(numbers)


def test_a_list_of_numbers_is_still_a_struct_that_tensorflow_can_stack():
    same, total, scaled = fd.tf_computation(
        lambda x: (x, tf.reduce_sum(x), x * tf.constant(3.0)),
    )([1.0, 2.0])
    assert (type(same), same, total, scaled.tolist()) == (list, [1, 2], 3, [3, 6])


@both
def test_partial_functions_and_methods(decorator):
    class Scaler:
        def scale(self, x):
            return x * 3

    assert decorator(functools.partial(lambda a, b: a - b, 10), "int32")(4) == 6
    assert decorator(Scaler().scale, "int32")(4) == 12


@pytest.mark.parametrize(
    ("args", "kwargs", "complaint"),
    [
        ((1, 2, 3), {}, "takes 2 arguments, but got 3"),
        ((), {"a": 1}, "missing the argument 'b'"),
        ((1, 2), {"c": 3}, "unexpected or repeated argument 'c'"),
        ((1, 2.5), {}, r"\.b should be int32"),
    ],
)
def test_wrong_calls(args, kwargs, complaint):
    with pytest.raises(TypeError, match=complaint):
        fd.federated_computation(lambda a, b: a + b, "int32", "int32")(*args, **kwargs)


@both
def test_wrong_definitions(decorator):
    with pytest.raises(TypeError, match="one type for each parameter"):
        decorator(lambda a, b, c: a, "int32", "int32")
    with pytest.raises(TypeError, match="returns None"):
        decorator(lambda a: None, "int32")


def test_a_computation_can_be_an_argument():
    twice = fd.federated_computation(lambda f, x: f(f(x)), "(int32 -> int32)", "int32")
    assert twice(fd.tf_computation(lambda x: x * 3, "int32"), 2) == 18
    with pytest.raises(TypeError, match="wrong type"):
        twice(fd.tf_computation(lambda x: x * 3, "float32"), 2)
