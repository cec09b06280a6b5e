import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from tests.support.computations import total


def test_fields_indices_and_unpacking_of_placed_structs(anywhere):
    @fd.federated_computation("{<a=int32,b=<float32,float32>>}@CLIENTS")
    def pick(value):
        first, (left, _) = value
        return first, value.a, value["a"], value[-1][1], left, value[:1]

    assert pick([{"a": 1, "b": (2, 3)}]) == ([1], [1], [1], [3], [2], [{"a": 1}])


def test_arithmetic_between_equivalent_types(anywhere):
    @fd.federated_computation("{<float32,float32[2]>}@CLIENTS", "<float32,float32[2]>@SERVER")
    def compute(x, y):
        shared = fd.federated_broadcast(y)
        return fd.federated_sum((x + shared) * x - 1) / y

    scalar, vector = compute([(1, [1, 2]), (2, [3, 4])], (2, [1, 4]))
    assert (scalar, vector.tolist()) == (4.5, [12, 10.5])


def test_dividing_integers_gives_floats_as_in_a_leaf():
    for decorator in (fd.tf_computation, fd.federated_computation):
        result = decorator(lambda a, b: a / b, "int32", "int32")(7, 2)
        assert (result, result.dtype) == (3.5, np.float64)


@pytest.mark.parametrize(
    ("left", "right", "complaint"),
    [
        ("int32[?]", "int32[10]", "equivalent types"),
        ("int32", "float32", "equivalent types"),
        ("int32@SERVER", "{int32}@CLIENTS", "different places"),
        ("str", "str", "only numbers"),
    ],
)
def test_arithmetic_between_other_types_is_refused(left, right, complaint):
    with pytest.raises(TypeError, match=complaint):
        fd.federated_computation(lambda a, b: a + b, left, right)


def test_plain_functions_may_capture_and_may_use_tensorflow(anywhere):
    @fd.federated_computation("{float32}@CLIENTS", "float32@SERVER", "float32")
    def compute(x, at_server, unplaced):
        shared = fd.federated_broadcast(at_server)
        routed = fd.federated_map(lambda v: v * shared + unplaced, x)
        computed = fd.federated_map(lambda v: tf.maximum(v, shared) + unplaced + routed, x)
        decorated = fd.federated_map(fd.tf_computation(lambda v: v - unplaced, "float32"), x)
        return routed, computed, decorated, fd.federated_map(lambda v: -v * unplaced, at_server)

    assert compute([1, 3], 2, 10) == ([12, 16], [24, 29], [-9, -7], -20)


def test_a_captured_value_has_a_tensors_operators_on_either_side():
    def body(x, k, flag):
        return fd.federated_map(lambda v: (tf.abs(v) + 2**k, 7 % k, 7 // k, True & ~flag), x)

    computation = fd.federated_computation(body, "int32@SERVER", "int32", "bool")
    assert computation(-1, 3, False) == (9, 1, 2, True)


def test_a_plain_function_draws_for_each_client_even_inside_a_container():
    @fd.federated_computation("{int32}@CLIENTS")
    def draws(x):
        alone = fd.federated_eval(lambda: {"w": tf.random.normal([2])}, fd.CLIENTS)
        return alone.w, fd.federated_map(lambda v: (v, [tf.random.normal([2])]), x)[1][0]

    assert len({tuple(draw) for each in draws([0, 0, 0]) for draw in each}) == 6


def test_captures_reach_through_nested_functions(anywhere):
    @fd.federated_computation("{int32*}@CLIENTS", "int32")
    def compute(numbers, factor):
        def local(own):
            return fd.sequence_reduce(own, 0, lambda state, n: state + n * factor)

        return fd.federated_map(local, numbers)

    assert compute([[1, 2], [], [5]], 10) == [30, 0, 50]


def test_nested_federated_computations_are_inlined():
    @fd.federated_computation("{int32}@CLIENTS")
    def outer(x):
        @fd.federated_computation("int32@SERVER")
        def shifted_total(shift):
            return total(x + fd.federated_broadcast(shift))

        return shifted_total(total(x))

    assert outer([1, 2]) == 9
    assert repr(outer).count("program ") == 1


def test_a_type_error_shows_both_types_the_path_and_the_line():
    leaf = fd.tf_computation(lambda x: x, "<a=int32,b=<c=float32[3]>>")
    with pytest.raises(TypeError) as caught:
        fd.federated_computation(
            lambda x: fd.federated_map(leaf, x), "{<a=int32,b=<c=float32[2]>>}@CLIENTS"
        )
    for part in (
        "<a=int32,b=<c=float32[3]>>",
        "<a=int32,b=<c=float32[2]>>",
        ".b.c",
        __file__,
        "fd.federated_map(leaf, x)",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("body", "fix"),
    [
        (lambda x: x if x else (), "tf_computation"),
        (lambda x: tf.square(x), "tf_computation"),
        (lambda x: np.square(x), "tf_computation|ufunc"),
        (lambda x: fd.tf_computation(lambda v: v, "int32")(x), "federated_map"),
        (lambda x: x + tf.random.uniform([], 0, 9, tf.int32), "would never change"),
        (lambda x: sum(x), "support iteration.*such as federated_sum"),
        (lambda x: fd.federated_map(x, fd.tf_computation(abs, "int32")), "the function first"),
        (lambda x: fd.federated_sum([1, 2]), r"Declare a type such as \{float32\}@CLIENTS"),
        (lambda x: fd.federated_broadcast(x), "Aggregate it first"),
        (lambda x: fd.federated_sum(fd.federated_sum(x)), "federated_broadcast"),
        (lambda x: fd.federated_map(lambda v: fd.federated_sum(x), x), "at CLIENTS"),
        (lambda x: fd.federated_map(lambda v: v + x, fd.federated_sum(x)), "cannot capture"),
    ],
)
def test_common_mistakes_say_the_fix(body, fix):
    with pytest.raises(TypeError, match=fix):
        fd.federated_computation(body, "{int32}@CLIENTS")


def test_a_leaf_cannot_capture_a_value_from_another_place():
    def body(x, at_server):
        return fd.federated_map(lambda v: tf.add(v, at_server), x)

    with pytest.raises(TypeError, match="federated_broadcast"):
        fd.federated_computation(body, "{int32}@CLIENTS", "int32@SERVER")


def test_operators_need_a_federated_computation():
    with pytest.raises(TypeError, match="decorated with federated_computation"):
        fd.federated_sum([1, 2])
    with pytest.raises(TypeError, match="cannot be used in a leaf"):
        fd.tf_computation(lambda x: fd.federated_sum(x), "int32")


def test_a_traced_value_cannot_escape():
    kept = []
    fd.federated_computation(lambda x: kept.append(x) or x, "int32")
    with pytest.raises(TypeError, match="outside the computation"):
        fd.federated_computation(lambda y: y + kept[0], "int32")
