import gc

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

import fedra as fd
from tests.support.workers import run_python


def at_clients(leaf, values):
    placed = fd.FederatedType(leaf.type_signature.parameter, fd.CLIENTS)
    return fd.federated_computation(lambda x: fd.federated_map(leaf, x), placed)(values)


def test_control_flow_is_that_of_tensorflow_2(anywhere):
    @fd.tf_computation("int32")
    def collatz(n):
        steps = 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        return steps

    assert at_clients(collatz, [27, 1, 6]) == [111, 0, 8]
    assert at_clients(fd.tf_computation(lambda x: x == 3, "int32"), [3, 4]) == [True, False]


def test_datasets_go_in_and_out(anywhere):
    @fd.tf_computation("int64*")
    def odd_pairs(numbers):
        return numbers.filter(lambda n: n % 2 == 1).batch(2)

    assert str(odd_pairs.type_signature) == "(int64* -> int64[?]*)"
    results = at_clients(odd_pairs, [range(6), []])
    assert [[batch.tolist() for batch in result] for result in results] == [[[1, 3], [5]], []]


def test_a_for_loop_reads_a_dataset(anywhere):
    @fd.tf_computation("<x=float32[?]>*")
    def total(batches):
        result = 0.0
        for batch in batches:
            result += tf.reduce_sum(batch["x"])
        return result

    assert at_clients(total, [[{"x": [1, 2]}, {"x": [3]}], []]) == [6, 0]


def test_variables_are_fresh_on_each_call(anywhere):
    @fd.tf_computation("int32")
    def bump(x):
        counter = tf.Variable(10)
        counter.assign_add(x)
        counter.assign_add(x)
        return counter

    assert at_clients(bump, [1, 2, 3] * 20) == [12, 14, 16] * 20


def test_variables_are_freed_after_each_call():
    @fd.tf_computation("float32")
    def hold(x):
        return tf.Variable(tf.fill([2**22], x))[0]

    hold(0)
    gc.collect()
    before = psutil.Process().memory_info().rss
    assert [hold(n) for n in range(60)] == list(range(60))
    assert psutil.Process().memory_info().rss - before < 20 * 2**24


def test_an_outside_variable_starts_from_its_traced_value(anywhere):
    read, written = tf.Variable(2), tf.Variable(100)
    leaf = fd.tf_computation(lambda x: written.assign_add(read * x), "int32")
    read.assign(0)
    assert at_clients(leaf, [1, 1, 2]) == [102, 102, 104]
    assert written.numpy() == 100


def _table():
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), -1)


def test_lookup_tables_inside_and_outside(anywhere):
    outside = _table()
    for leaf in (lambda key: _table().lookup(key), lambda key: outside.lookup(key)):
        assert at_clients(fd.tf_computation(leaf, "str"), ["b", "z", "a"]) == [2, -1, 1]


def test_a_table_may_depend_on_the_argument(anywhere):
    @fd.tf_computation("str[?]")
    def position_of_a(keys):
        filling = tf.lookup.KeyValueTensorInitializer(keys, tf.range(tf.size(keys)))
        return tf.lookup.StaticHashTable(filling, -1).lookup(tf.constant("a"))

    assert at_clients(position_of_a, [["a", "b"], ["c", "b", "a"], ["z"]]) == [0, 2, -1]


def test_a_mutable_table_is_empty_on_each_call(anywhere):
    @fd.tf_computation("str")
    def insert(key):
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        table.insert(key, tf.constant(1, tf.int64))
        return table.size()

    assert at_clients(insert, ["a", "b", "c"]) == [1, 1, 1]


def test_leaves_call_leaves_and_gradients_pass_through():
    square = fd.tf_computation(lambda x: x * x)
    cube = fd.tf_computation(lambda x: x * square(x), "float32")

    @fd.tf_computation("float32")
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = cube(x)
        return tape.gradient(y, x)

    assert slope(2.0) == 12
    assert tf.function(lambda x: cube(x) + 1)(tf.constant(2.0)).numpy() == 9


def test_leaves_pass_datasets_and_state_to_each_other():
    count_up = fd.tf_computation(lambda n: tf.data.Dataset.range(n), "int64")

    @fd.tf_computation("int64*")
    def add(numbers):
        total = tf.Variable(tf.constant(0, tf.int64))
        for number in numbers:
            total.assign_add(number)
        return total

    assert fd.tf_computation(lambda n: add(count_up(n)) + add(count_up(n + 1)), "int64")(4) == 16


def test_a_tf_function_is_wrapped_and_left_as_it_was():
    @tf.function
    def sign(x):
        if x < 0:
            return -1
        return 1

    assert fd.tf_computation(sign, "float32")(-3) == -1
    assert sign(tf.constant(3.0)).numpy() == 1


def test_a_keras_model_is_captured():
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, activation="tanh")])
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.testing.assert_allclose(
        fd.tf_computation(lambda x: model(x), "float32[?,3]")(x), model(x), 1e-6
    )


def test_the_numbers_that_keras_gives_layers_do_not_reach_the_digest():
    def digest():
        layers = [keras.layers.Dense(2, kernel_initializer="ones") for _ in range(2)]
        model = keras.Sequential([keras.Input([2]), *layers])
        repeat = fd.tf_computation(lambda x: tf.map_fn(model, model(x)[None]), "float32[?,2]")
        return repeat.definition.digest

    assert digest() == digest()


def test_a_failed_assertion_names_the_computation_and_the_client(anywhere):
    @fd.tf_computation("int32")
    def check(x):
        tf.debugging.assert_positive(x, "Ages are positive.")
        return ()

    @fd.federated_computation("{int32}@CLIENTS")
    def validate(ages):
        fd.federated_map(check, ages)
        return fd.federated_sum(ages)

    with pytest.raises(fd.errors.ExecutionError, match="Ages are positive") as caught:
        validate([1, 2, 3, 4, -5, 6, 7])
    assert (caught.value.computation, caught.value.client) == ("validate", 4)
    assert caught.value.worker
    assert validate([1, 2]) == 3


def test_python_callbacks_are_refused():
    with pytest.raises(TypeError, match="cannot call back into Python"):
        fd.tf_computation(lambda x: tf.numpy_function(np.sin, [x], tf.float32), "float32")


def test_unseeded_draws_differ_by_client_and_by_call(addresses):
    tf.random.set_seed(1)
    draw = fd.tf_computation(lambda x: x + tf.random.uniform([], dtype=tf.float64), "float64")
    tf.random.set_seed(None)
    for runtime in (
        fd.local(cache=True),
        fd.local(backends=fd.backends.TensorFlow(fuse=False)),
        fd.connect(addresses),
    ):
        with runtime:
            assert len({*at_clients(draw, [0] * 8), *at_clients(draw, [0] * 8)}) == 16


_TRACE = """
import sys, tensorflow as tf, fedra as fd

def define():
    @fd.tf_computation("int64*", "str")
    def leaf(numbers, key):
        total = tf.Variable(tf.constant(0, tf.int64))
        for n in numbers.map(lambda n: n + 1).shuffle(3).batch(2):
            if tf.size(n) > 1:
                total.assign_add(tf.reduce_sum(n))
        filling = tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2])
        return total, tf.lookup.StaticHashTable(filling, 0).lookup(key), tf.random.normal([])

    return fd.federated_computation(lambda x: fd.federated_map(leaf, x), "{<int64*,str>}@CLIENTS")

for _ in range(int(sys.argv[1])):
    tf.function(lambda x: tf.cond(x > 0, lambda: x, lambda: -x))(tf.constant(1))
    print(define().definition.digest)
"""


def test_the_same_code_has_the_same_digest_in_any_process():
    digests = run_python(_TRACE, 1).split() + run_python(_TRACE, 2).split()
    assert len(digests) == 3
    assert len(set(digests)) == 1


def _alternating(rows):
    choices = tf.data.Dataset.range(2).repeat(2)
    return tf.data.Dataset.choose_from_datasets([rows, rows.map(lambda x: x + 1)], choices)


def _through_sparse(rows):
    sparse = rows.map(lambda x: tf.sparse.from_dense([x, 0]))
    return sparse.map(lambda x: tf.reduce_sum(tf.sparse.to_dense(x)))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda rows: rows.enumerate(1).map(tf.multiply), [26, 4]),
        (_alternating, [2334, 45]),
        (lambda rows: rows.cache().repeat(2), [2323, 44]),
        (lambda rows: rows.flat_map(lambda x: tf.data.Dataset.range(1, x).cache()), [112, 123]),
        (_through_sparse, [23, 4]),
    ],
)
def test_ordinary_uses_of_a_dataset_run_anywhere(anywhere, change, expected):
    @fd.tf_computation("int64*")
    def as_digits(rows):
        return change(rows).reduce(np.int64(0), lambda number, digit: 10 * number + digit)

    at_clients = fd.federated_computation(
        lambda x: fd.federated_map(as_digits, x), "{int64*}@CLIENTS"
    )
    assert at_clients([[2, 3], [4]]) == expected
    assert at_clients([[4], [2, 3]]) == expected[::-1]
