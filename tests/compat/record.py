"""Has TensorFlow Federated 0.87 save and run computations, for the folder `saved`.

Run it with the Python of an environment that has TFF. With names, it records only those.
"""

import collections
import json
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow_federated.proto.v0 import computation_pb2
from tensorflow_federated.python.core.impl.compiler import array

FOLDER = Path(__file__).with_name("saved")
Named = collections.OrderedDict
Row = collections.namedtuple("Row", ["y", "x"])
blocks, leaf, program = tff.framework, tff.tensorflow.computation, tff.federated_computation
CASES = {}


def case(argument=None, clients=3, output=None):
    """`output` is for what TFF can save but not run, and is worked out from the definition."""

    def register(build):
        CASES[build.__name__] = build, argument, clients, output

    return register


def at_clients(member, all_equal=None):
    return tff.FederatedType(member, tff.CLIENTS, all_equal)


def at_server(member):
    return tff.FederatedType(member, tff.SERVER)


def applying(uri, parameter, result):
    """A computation that only applies an intrinsic, for those that TFF gives no function."""
    intrinsic = blocks.Intrinsic(uri, tff.FunctionType(parameter, result))
    body = blocks.Call(intrinsic, blocks.Reference("x", parameter))
    return of_block(blocks.Lambda("x", parameter, body))


def of_block(block):
    return blocks.deserialize_computation(block.proto)


@case(3.0)
def variables():
    """Variables that start from the argument and from each other, and are changed."""

    @leaf(np.float32)
    def count(start):
        first = tf.Variable(start)
        second = tf.Variable(first * 2)

        @tf.function
        def bump():
            for _ in tf.range(4):
                first.assign_add(1.0)
            second.assign_add(first)
            return first.read_value(), second.read_value()

        return bump()

    return count


@case([1.0, 2.0, 4.0])
def nested_variables():
    """A leaf with a variable, called twice by another, at each client."""

    @leaf(np.float32)
    def inner(x):
        return tf.Variable(10.0).assign_add(x)

    outer = leaf(lambda x: inner(x) + 100 * inner(x + 1), np.float32)
    return program(lambda x: tff.federated_map(outer, x), at_clients(np.float32))


@case([["b", "z"], ["a"], []])
def tables():
    """A static and a mutable lookup table at each client."""

    @leaf(tff.TensorType(np.str_, [None]))
    def look_up(words):
        entries = tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2])
        seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, 0)
        numbers = tf.lookup.StaticHashTable(entries, -1).lookup(words)
        with tf.control_dependencies([seen.insert(words, numbers)]):
            return Named(numbers=numbers, distinct=seen.size())

    return program(lambda x: tff.federated_map(look_up, x), at_clients((np.str_, [None])))


@case("b")
def tables_in_functions():
    """A vocabulary and a dense table, used in a tf.function and in a dataset."""

    @leaf(np.str_)
    def look_up(word):
        entries = tf.lookup.KeyValueTensorInitializer(["a", "b"], np.int64([0, 1]))
        vocabulary = tf.lookup.StaticVocabularyTable(entries, num_oov_buckets=2)
        dense = tf.lookup.experimental.DenseHashTable(tf.string, tf.int64, -1, "empty", "deleted")

        @tf.function
        def use():
            dense.insert(word, vocabulary.lookup(word) + 5)
            numbers = tf.data.Dataset.from_tensor_slices(["a", "b", "c"]).map(vocabulary.lookup)
            return dense.lookup(word), dense.size(), numbers.reduce(np.int64(0), tf.add)

        return use()

    return look_up


@case([[1, 2, 3, 4], [5], []])
def dataset_steps():
    """Each client's rows are shuffled with a seed, cached and enumerated."""

    @leaf(tff.SequenceType(np.int64))
    def weigh(rows):
        steps = rows.shuffle(4, seed=1).cache().repeat(2).enumerate()
        return steps.reduce(np.int64(0), lambda total, pair: total + pair[0] * pair[1])

    return program(lambda x: tff.federated_map(weigh, x), at_clients(tff.SequenceType(np.int64)))


@case([1.0, 2.0, 3.0])
def seeded_draws():
    """Random ops with seeds of their own, which draw alike at each client and in each call."""

    @tf.function
    def inside():
        return tf.random.normal([5], seed=2), tf.random.uniform([2], -9, 9, tf.int64, seed=-3)

    @tf.function
    def differs_in_a_loop():
        draws = tf.map_fn(lambda _: tf.random.uniform([], seed=5), tf.zeros([2]))
        return tf.not_equal(draws[0], draws[1])

    @leaf(np.float32)
    def draw(x):
        start = tf.Variable(tf.random.truncated_normal([3], dtype=tf.float64, seed=4))
        return x + tf.random.uniform([], seed=1), inside(), start + 0, differs_in_a_loop()

    return program(lambda x: tff.federated_map(draw, x), at_clients(np.float32))


@case([[1.0, 2.0], [0.0, -1.0], [2.0, 5.0]])
def clock_seeds():
    """A sum of values that are rotated, with a seed that TFF takes from the clock."""
    vector = tff.TensorType(np.float64, [2])
    process = tff.aggregators.HadamardTransformFactory().create(vector)
    return program(lambda x: process.next(process.initialize(), x).result, at_clients(vector))


@case(5)
def iterators():
    """Iterators of TensorFlow 1, which keep their place in a session."""

    @leaf(np.int64)
    def firsts(start):
        once = tf.compat.v1.data.make_one_shot_iterator(tf.data.Dataset.range(7, 9))
        again = tf.compat.v1.data.make_initializable_iterator(tf.data.Dataset.range(start, 99))
        with tf.control_dependencies([again.initializer]):
            return once.get_next(), again.get_next()

    return firsts


@case([Row(2, 0.5), Row(3, 1.5)], output=6.0)
def namedtuple_elements():
    """A sequence of namedtuples, whose fields are in declared order inside the graph."""

    @leaf(tff.SequenceType(Row(np.int32, np.float32)))
    @tf.function
    def total(rows):
        result = 0.0
        for row in rows.repeat(2):
            result += tf.cast(row.y, tf.float32) - row.x
        return result

    return total


@case([Row(2, 0.5), Row(3, 1.5)], output=9.0)
def namedtuples_in_epochs():
    """A sequence of namedtuples that is read only inside a loop and a branch."""

    @leaf(tff.SequenceType(Row(np.int32, np.float32)))
    @tf.function
    def total(rows):
        result = 0.0
        for epoch in tf.range(4):
            if epoch > 0:
                for row in rows:
                    result += tf.cast(row.y, tf.float32) - row.x
        return result

    return total


@case(
    [Row([1.0, 2.0], [3.0]), Row([4.0, 5.0], [6.0])],
    output=[Row([3.0, 6.0], [-3.0]), Row([24.0, 30.0], [-6.0])],
)
def namedtuple_shapes():
    """Namedtuples in and out, with fields that differ only in shape."""
    row = Row(tff.TensorType(np.float32, [2]), tff.TensorType(np.float32, [1]))
    return leaf(lambda rows: rows.map(lambda r: Row(r.y * r.x, -r.x)), tff.SequenceType(row))


@case([Row(2, 0.5), Row(3, 1.5)], output=([Row(2, 0.5), Row(3, 1.5)], 5))
def namedtuples_passed_on():
    """A sequence of namedtuples that is read, and also returned as it came."""
    rows = tff.SequenceType(Row(np.int32, np.float32))
    return leaf(lambda rows: (rows, rows.reduce(0, lambda total, row: total + row.y)), rows)


@case([Named(z=Named(b=1, a=2.0), c=(3, "u")), Named(z=Named(b=4, a=5.0), c=(6, "v"))])
def nested_elements():
    """Nested dicts in and out of a dataset, none in sorted order."""
    element = Named(z=Named(b=np.int32, a=np.float32), c=(np.int64, np.str_))

    def change(row):
        return Named(text=row["c"][1], sums=Named(q=row["z"]["a"] + 1, p=row["z"]["b"] + 1))

    return leaf(lambda rows: rows.map(change), tff.SequenceType(element))


@case([Named(y=1.0, x=10.0), Named(y=2.0, x=30.0)])
def alike_fields():
    """A sequence of dicts whose fields have one type, and are not in sorted order."""
    rows = tff.SequenceType(Named(y=np.float32, x=np.float32))
    return leaf(lambda rows: rows.reduce(0.0, lambda s, row: s + row["x"] - row["y"]), rows)


@case([Row(1.0, 10.0), Row(2.0, 30.0)], output=37.0)
def alike_namedtuple_fields():
    """A sequence of namedtuples whose fields have one type, and are not in sorted order."""
    rows = tff.SequenceType(Row(np.float32, np.float32))
    return leaf(lambda rows: rows.reduce(0.0, lambda s, row: s + row.x - row.y), rows)


@case([1, 2, 3], output=[2, 4, 6])
def serialized_datasets():
    """Sequences bound as serialized graphs, in and out."""
    with tf.Graph().as_default() as graph:
        given = tf.compat.v1.placeholder(tf.string, [])
        variant = tf.raw_ops.DatasetFromGraph(graph_def=given)
        rows = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.int32))
        doubled = tf.data.experimental.to_variant(rows.map(lambda x: 2 * x))
        result = tf.identity(tf.raw_ops.DatasetToGraphV2(input_dataset=doubled))
    signature = tff.FunctionType(tff.SequenceType(np.int32), tff.SequenceType(np.int32))
    message = computation_pb2.Computation(type=tff.types.serialize_type(signature))
    message.tensorflow.graph_def.Pack(graph.as_graph_def())
    message.tensorflow.parameter.sequence.graph_def_tensor_name = given.name
    message.tensorflow.result.sequence.graph_def_tensor_name = result.name
    return blocks.deserialize_computation(message)


LITERALS = Named(
    flags=np.array([True, False]),
    **{t: np.array([np.iinfo(t).min, np.iinfo(t).max], t) for t in ("int8", "int16", "int32")},
    **{t: np.array([[1], [np.iinfo(t).max]], t) for t in ("uint8", "uint16", "uint32", "uint64")},
    int64=np.int64(-(2**62)),
    **{t: np.array([-1.5, 0.1], t) for t in ("float16", "float32", "float64")},
    bfloat16=np.array([-2.5, 3.0], jnp.bfloat16),
    **{t: np.array([1 + 2j, -3j], t) for t in ("complex64", "complex128")},
    empty=np.zeros([0], np.float32),
)


@case(output=Named(LITERALS, text="abc"))
def literals():
    """A literal of each dtype."""
    return program(lambda: Named(LITERALS, text="abc"))


@case(output=LITERALS)
def raw_literals():
    """Literals held as raw bytes."""
    message = blocks.serialize_computation(program(lambda: LITERALS))
    elements = getattr(message, "lambda").result.struct.element
    for element, value in zip(elements, LITERALS.values(), strict=True):
        element.value.literal.value.CopyFrom(array.to_proto_content(value))
    return blocks.deserialize_computation(message)


@case([Named(b=[1, 9], a=0.5), Named(b=[4, -2], a=-1.5), Named(b=[3, 3], a=2.5)])
def extremes():
    """The minimum and maximum of a struct, and a selection from a placed struct."""
    return program(
        lambda x: (tff.federated_min(x), tff.federated_max(x), tff.federated_max(x.a)),
        at_clients(Named(b=(np.int32, [2]), a=np.float32)),
    )


@case([Named(a=1, b=[2, 3]), Named(a=4, b=[5, 6]), Named(a=7, b=[0, 1])])
def secure_sums():
    """Both secure sums, with one bound and with a struct of them."""
    return program(
        lambda x: (
            tff.federated_secure_sum(x, 7),
            tff.federated_secure_sum_bitwidth(x, Named(a=3, b=4)),
        ),
        at_clients(Named(a=np.int32, b=(np.int32, [2]))),
    )


@case([Named(a=[1, -5], b=9), Named(a=[6, 6], b=2), Named(a=[3, 15], b=4)])
def secure_modular_sum():
    """Sums with a modulus for each field, of values that are not all below it."""
    return program(
        lambda x: tff.backends.mapreduce.federated_secure_modular_sum(x, Named(a=7, b=4)),
        at_clients(Named(a=(np.int32, [2]), b=np.int32)),
    )


@case((2.0, [1.0, 2.0, 6.0]))
def map_reduce_form():
    """A round that TFF's compiler took apart, optimized and put together again."""
    scale = leaf(lambda x, factor: x * factor, np.float32, np.float32)

    @program(at_server(np.float32), at_clients(np.float32))
    def step(state, values):
        scaled = tff.federated_map(scale, (values, tff.federated_broadcast(state)))
        return tff.federated_mean(scaled), tff.federated_sum(values)

    form = tff.backends.mapreduce.get_map_reduce_form_for_computation(step)
    return tff.backends.mapreduce.get_computation_for_map_reduce_form(form)


@case(([[2, 0], [1, 1], [0, 2]], [10.0, 20.0, 30.0]))
def secure_select():
    """Each client selects two entries securely, and the server gets their sum."""
    total = leaf(lambda rows: rows.reduce(0.0, tf.add), tff.SequenceType(np.float32))

    @program(at_clients((np.int32, [2])), at_server((np.float32, [3])))
    def select(keys, table):
        limit, gather = tff.federated_value(3, tff.SERVER), leaf(lambda t, key: t[key])
        return tff.federated_map(total, tff.federated_secure_select(keys, limit, table, gather))

    return select


@case([[1, 2], [], [5]], output=([3, 0, 5], [[2, 3], [], [6]], [103, 100, 105]))
def placed_sequences():
    """The sequence operators at clients, which TFF writes as functions of functions."""
    add_one, add = leaf(lambda x: x + 1, np.int32), leaf(lambda a, b: a + b, np.int32, np.int32)

    @program(at_clients(tff.SequenceType(np.int32)))
    def each(rows):
        zero = tff.federated_eval(leaf(lambda: 100), tff.CLIENTS)
        mapped = tff.sequence_map(add_one, rows)
        return tff.sequence_sum(rows), mapped, tff.sequence_reduce(rows, zero, add)

    return each


@case(4)
def all_equal():
    """A map that keeps the clients' value equal, and a constant placed at clients."""
    from tensorflow_federated.python.core.impl.federated_context import intrinsics

    @program(at_server(np.int32))
    def square(x):
        squares = intrinsics.federated_map_all_equal(
            leaf(lambda x: x * x), tff.federated_broadcast(x)
        )
        ones = tff.federated_value(1, tff.CLIENTS)
        return squares, tff.federated_sum(squares), tff.federated_sum(ones)

    return square


@case((2, [1, 2, 3]), output=(6, [3, 4, 5]))
def closures():
    """Functions that use values of the computation around them, and one passed to another."""
    add = leaf(lambda a, b: a + b, np.int32, np.int32)
    twice = program(lambda f, x: f(f(x)), tff.FunctionType(np.int32, np.int32), np.int32)

    @program(np.int32, at_clients(np.int32))
    def shift(offset, values):
        shifted = program(lambda x: add(x, offset), np.int32)
        return twice(shifted, offset), tff.federated_map(shifted, values)

    return shift


@case((1.5, [1.0, 2.0, 3.0]))
def nested_zip():
    """Zips nested, partly empty structs at the server and at clients."""

    @program(at_server(np.float32), at_clients(np.float32))
    def zipped(own, theirs):
        shared = tff.federated_broadcast(own)
        return (
            tff.federated_zip(Named(z=own, a=(own, Named(k=tff.federated_mean(theirs))))),
            tff.federated_zip([theirs, Named(y=shared, x=tff.federated_value((), tff.CLIENTS))]),
        )

    return zipped


PAIR = tff.StructType(Named(a=np.float32, b=(np.float32, [2])))


@case((Named(a=1.0, b=[2.0, 3.0]), Named(a=4.0, b=[5.0, 6.0])), output=Named(a=5.0, b=[7.0, 9.0]))
def generic_plus():
    """Adds two structs."""
    return applying("generic_plus", tff.StructType([PAIR, PAIR]), PAIR)


@case(
    ([Named(a=1.0, b=[2.0, 3.0]), Named(a=4.0, b=[5.0, 6.0])], [2.0, 10.0]),
    clients=2,
    output=[Named(a=2.0, b=[4.0, 6.0]), Named(a=40.0, b=[50.0, 60.0])],
)
def generic_multiply():
    """Multiplies a struct by a scalar at each client."""
    operands = tff.StructType([at_clients(PAIR), at_clients(PAIR)])
    message = blocks.serialize_computation(applying("generic_multiply", operands, operands[0]))
    # TFF's compiler upcasts a scalar, but its constructor for this intrinsic does not.
    scaled = tff.types.serialize_type(tff.StructType([at_clients(PAIR), at_clients(np.float32)]))
    call = getattr(message, "lambda").result.call
    for type_ in (message.type.function.parameter, call.function.type.function.parameter):
        type_.CopyFrom(scaled)
    call.argument.type.CopyFrom(scaled)
    return message


@case((7, 2), output=3.5)
def generic_divide():
    """Divides integers at the server."""
    operands = tff.StructType([at_server(np.int32)] * 2)
    return applying("generic_divide", operands, at_server(np.float64))


@case(output=Named(a=0.0, b=[0.0, 0.0]))
def generic_zero():
    """The zero of a struct at the server."""
    return of_block(blocks.Lambda(None, None, blocks.Intrinsic("generic_zero", at_server(PAIR))))


@case(
    [Named(z=[1.0, 2.0], a=3), Named(z=[4.0, 5.0], a=6)],
    clients=2,
    output=[Named(y=[3.0, 6.0], x=(4, 3.0)), Named(y=[24.0, 30.0], x=(7, 9.0))],
)
def jax_leaf():
    """A JAX computation on a struct that is not in sorted order, at each client."""
    member = tff.to_type(Named(z=(np.float32, [2]), a=np.int32))
    scale = tff.jax.computation(lambda z, a: Named(y=z * a, x=(a + 1, jnp.sum(z))), member)
    return program(lambda x: tff.federated_map(scale, x), at_clients(member))


def examples(*values):
    return [Named(x=[[v, 1.0], [0.5, -v]], y=[[v], [1.0]]) for v in values]


@case([examples(1.0, 2.0), examples(-1.0), examples(0.5, 0.25, 3.0)])
def keras_training():
    """Two rounds of TFF's FedAvg on a Keras model, with clipping, momentum and iterated data."""

    def model():
        ones = tf.keras.initializers.Constant(0.25)
        layers = [tf.keras.Input([2]), tf.keras.layers.Dense(1, kernel_initializer=ones)]
        return tff.learning.models.from_keras_model(
            tf.keras.Sequential(layers),
            loss=tf.keras.losses.MeanSquaredError(),
            input_spec=Named(x=tf.TensorSpec([None, 2]), y=tf.TensorSpec([None, 1])),
        )

    process = tff.learning.algorithms.build_weighted_fed_avg(
        model,
        tff.learning.optimizers.build_sgdm(0.1, momentum=0.5),
        model_aggregator=tff.learning.robust_aggregator(zeroing=False),
        loop_implementation=tff.learning.LoopImplementation.DATASET_ITERATOR,
    )

    @program(process.next.type_signature.parameter[1])
    def train(data):
        output = process.next(process.initialize(), data)
        return output.state.global_model_weights.trainable, output.metrics.client_work

    return train


def type_as_json(type_):
    if type_ is None:
        return None
    if isinstance(type_, tff.TensorType):
        return {"tensor": type_.dtype.name, "shape": type_.shape}
    if isinstance(type_, tff.StructType):
        return {"struct": [[n, type_as_json(t)] for n, t in tff.structure.iter_elements(type_)]}
    if isinstance(type_, tff.SequenceType):
        return {"sequence": type_as_json(type_.element)}
    if isinstance(type_, tff.FunctionType):
        return {"function": [type_as_json(type_.parameter), type_as_json(type_.result)]}
    member, placement = type_as_json(type_.member), str(type_.placement)
    return {"federated": member, "placement": placement, "all_equal": type_.all_equal}


def as_json(value, type_):
    if isinstance(type_, tff.StructType):
        names = tff.structure.name_list(type_)
        parts = tff.structure.from_container(value)
        parts = [parts[n] for n in names] if names and dir(parts) else parts
        parts = [as_json(part, child) for part, child in zip(parts, type_, strict=True)]
        return dict(zip(names, parts, strict=True)) if names else parts
    if isinstance(type_, tff.FederatedType) and type_.all_equal:
        return as_json(value, type_.member)
    if not isinstance(type_, tff.TensorType):
        return [as_json(entry, next(type_.children())) for entry in value]
    value = np.asarray(value)
    if type_.dtype.kind == "U":
        return value.astype(str).tolist()
    if type_.dtype.kind == "c":
        return np.stack([value.real, value.imag], -1).tolist()
    return value.astype(float if type_.dtype.kind in "fV" else type_.dtype).tolist()


def record(name, build, argument, clients, output):
    built, row = build(), {"description": build.__doc__}
    is_message = isinstance(built, computation_pb2.Computation)
    message = built if is_message else blocks.serialize_computation(built)
    signature = tff.types.deserialize_type(message.type)
    if output is None:
        tff.backends.test.set_sync_test_cpp_execution_context(default_num_clients=clients)
        output = built() if argument is None else built(argument)
    else:
        row["derived"] = True
    row |= {
        "signature": str(signature),
        "type": type_as_json(signature),
        "num_clients": clients,
        "input": None if argument is None else as_json(argument, signature.parameter),
        "output": as_json(output, signature.result),
    }
    (FOLDER / f"{name}.pb").write_bytes(message.SerializeToString(deterministic=True))
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in row.items())
    (FOLDER / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        record(name, *CASES[name])
