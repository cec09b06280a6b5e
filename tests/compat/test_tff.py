"""`fedra.compat.tff`."""

import collections
import copy
import functools
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.compat import tff
from fedra.serialization import tff_pb2
from tests.support.workers import run_python

HERE = Path(__file__).parent
Named = collections.OrderedDict

pytestmark = pytest.mark.usefixtures("tffs_type_methods")


def test_a_program_prints_what_it_did_with_tff():
    program = f"import runpy; runpy.run_path({str(HERE / 'program.py')!r})"
    printed = run_python(program, "fedra.compat.tff", is_forked=True)
    assert printed.splitlines() == (HERE / "program.txt").read_text().splitlines()


def test_older_spellings_mix_with_fedras_and_run_on_workers(remote):
    @tff.tf_computation(tf.float32)
    def square(x):
        return x * x

    @tff.federated_computation(tff.type_at_clients(tf.float32), tff.type_at_server(tf.float32))
    def spread(values, centre):
        return fd.federated_mean(tff.federated_map(square, values - fd.federated_broadcast(centre)))

    assert spread.type_signature == fd.to_type(
        "(<values={float32}@CLIENTS,centre=float32@SERVER> -> float32@SERVER)"
    )
    assert spread([1.0, 5.0], 2.0) == 5.0


def test_a_keras_optimizer_over_a_dataset_that_a_leaf_makes():
    batches = tff.SequenceType(Named(y=np.float32, x=np.float32))

    @tff.tensorflow.computation(np.float32, batches.element, np.float32)
    def descend(start, batch, rate):
        weight, optimizer = tf.Variable(start), tf.keras.optimizers.SGD(1.0)
        optimizer.learning_rate = rate

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = (weight * batch["x"] - batch["y"]) ** 2
            optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
            return weight

        return step()

    @tff.federated_computation(batches, np.float32)
    def train(data, rate):
        pair = tff.tensorflow.computation(lambda rows, r: rows.map(lambda row: (row, r)))
        step = tff.federated_computation(lambda weight, both: descend(weight, both[0], both[1]))
        return tff.sequence_reduce(pair(data, rate), 0.0, step)

    # Each step halves the distance to y / x.
    assert train([Named(y=8.0, x=1.0)] * 3, 0.25) == 7.0


def test_jax():
    pytest.importorskip("jax")
    assert tff.jax.computation(lambda x: x.sum(), (np.int32, [3]))([1, 2, 3]) == 6


def test_deserializing_takes_a_message_or_its_bytes():
    data = (HERE / "saved" / "add_one.pb").read_bytes()
    for given in (data, tff_pb2.Expression.FromString(data)):
        assert tff.framework.deserialize_computation(given)(2) == 3


def test_a_secure_select_says_that_it_is_not_secure():
    def select(keys, table):
        return tff.federated_secure_select(keys, 2, table, lambda row, key: row[key])

    with pytest.warns(UserWarning, match="the server sees"):
        computation = tff.federated_computation(select, "{int32[1]}@CLIENTS", "int32[2]@SERVER")
    assert computation([[1], [0]], [7, 8]) == [[8], [7]]


def test_containers():
    pair = collections.namedtuple("pair", ["a", "b"])
    type_ = tff.FederatedType(pair(np.int32, [np.int32]), tff.CLIENTS)
    (converted,) = tff.types.type_to_py_container([{"b": (2,), "a": 1}], type_)
    assert (converted.a, converted.b) == (1, [2])
    assert tff.structure.update_struct(converted, b=3) == pair(1, 3)
    assert tff.structure.update_struct(Named(z=1, a=2), z=0) == Named(z=0, a=2)
    with pytest.raises(KeyError, match="no field 'c'"):
        tff.structure.update_struct(converted, c=3)


def test_tffs_methods_leave_fedras_types_working():
    type_ = tff.to_type(Named(digest=np.int32, empty=()))
    assert type_.digest == fd.to_type("int32")
    assert copy.deepcopy(type_) == pickle.loads(pickle.dumps(type_)) == type_
    assert not hasattr(type_, "other")
    assert fd.federated_computation(lambda x: x.digest, type_)((3, ())) == 3
    assert str(fd.federated_computation(lambda x: 1, ()).type_signature) == "(<> -> int32)"


@pytest.mark.parametrize(
    ("name", "equivalent"),
    [
        ("program", "fedra.learning.fit"),
        ("learning.programs", "fedra.learning.fed_avg"),
        ("learning.from_keras_model", "tff.learning.models.from_keras_model"),
        ("learning.algorithms.build_fed_recon", "fedra.learning.Process"),
        ("learning.secure_aggregator", "secure_mean"),
        ("aggregators.HadamardTransformFactory", "fedra.aggregators"),
        ("aggregators.DifferentiallyPrivateFactory.tree_aggregation", "gaussian_fixed"),
        ("simulation.baselines", "fedra.ClientData"),
        ("simulation.datasets.stackoverflow", "SqlClientData"),
        ("framework.serialize_computation", "fedra.save"),
        ("framework.Lambda", "fedra.executors"),
        ("backends.native.set_async_local_cpp_execution_context", "await runtime.call"),
        ("types.serialize_type", "fedra.save"),
        ("structure.Struct", "tuples and dicts"),
    ],
)
def test_a_name_that_is_not_covered_points_to_fedras(name, equivalent):
    with pytest.raises(AttributeError, match=rf"cover tff\.{name}\. .*{re.escape(equivalent)}"):
        functools.reduce(getattr, name.split("."), tff)


def swapped(pair):
    low, high = pair
    return high, low


@pytest.mark.parametrize("decorator", ["tensorflow", "tf.function", "jax"])
def test_unpacking_a_struct_without_a_container_gives_its_values(decorator):
    pair = tff.StructType([("low", np.int32), ("high", np.int32)])
    if decorator == "jax":
        pytest.importorskip("jax")
        computation = tff.jax.computation(swapped, pair)
    else:
        wrapped = tf.function(swapped) if decorator == "tf.function" else swapped
        computation = tff.tensorflow.computation(wrapped, pair)
    assert computation.__name__ == "swapped"
    assert computation(Named(high=2, low=1)) == (2, 1)


def test_such_a_struct_keeps_its_names_wherever_it_is():
    inner = tff.StructType([("count", np.int32), ("a b", np.int32)])

    @tff.tensorflow.computation(np.int32, Named(within=[inner]))
    def use(factor, outer):
        (struct,) = outer["within"]
        scaled = tf.function(lambda x: tf.nest.map_structure(lambda y: y * factor, x))(struct)
        first, second = scaled
        assert "count" in scaled
        return scaled, [scaled.count, scaled["a b"], first, second], {**scaled}

    fields = {"count": 10, "a b": 20}
    assert use(10, Named(within=[(1, 2)])) == (fields, [10, 20, 10, 20], fields)


def test_such_a_struct_is_otherwise_the_dict_of_the_first_release():
    @tff.tensorflow.computation(tff.StructType([("b", np.int32), ("a", np.int32)]))
    def use(x):
        first, *_ = x
        x["a"] += 10
        added = tf.nest.map_structure(tf.add, x, {"a": 100, "b": 200})
        return first, tf.nest.flatten(x), {name: 2 * x[name] for name in x}, added

    assert use({"b": 2, "a": 1}) == (2, [11, 2], {"b": 4, "a": 22}, {"b": 202, "a": 111})


def test_python_draws_are_still_noticed_under_tffs_decorator():
    generator = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="lambda draws random numbers with Python"):
        tff.tensorflow.computation(lambda x: x + generator.random(), np.float32)
