"""A program in the style of TFF's users. It prints the same with either import.

With TensorFlow Federated 0.87, `python program.py tensorflow_federated` printed `program.txt`.
"""

import collections
import importlib
import sys

import attrs
import numpy as np
import tensorflow as tf

tff = importlib.import_module(sys.argv[1])
Named = collections.OrderedDict


def plain(value):
    if attrs.has(type(value)):
        return type(value).__name__, plain(attrs.asdict(value, recurse=False))
    if isinstance(value, dict):
        return {name: plain(field) for name, field in value.items()}
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    array = np.asarray(value)
    return (
        (array.astype(float).round(4) + 0).tolist() if array.dtype.kind == "f" else array.tolist()
    )


def show(value):
    print(plain(value))


def refused(build):
    try:
        build()
    except TypeError:
        return "refused"
    return "accepted"


# Types.
BATCH_SPEC = Named(x=tf.TensorSpec([None, 2], tf.float32), y=tf.TensorSpec([None], tf.int32))
BATCH = tff.types.tensorflow_to_type(BATCH_SPEC)
MODEL = tff.to_type(Named(weights=(np.float32, [2, 3]), bias=tff.TensorType(np.float32, [3])))
DATA = tff.FederatedType(tff.SequenceType(BATCH), tff.CLIENTS)
SERVER_MODEL = tff.FederatedType(MODEL, tff.SERVER)
FLOATS = tff.FederatedType(np.float32, tff.CLIENTS)
MIXED = tff.StructType([("a b", np.int32), (np.int64, [2]), ("int32", ())])
print(BATCH, MODEL, DATA, MIXED, tff.SequenceType((np.str_, [None])), tff.types.AbstractType("T"))
print(tff.FunctionType(None, [np.int32, np.bool_]), tff.StructType(("only", np.int32)))
print(tff.FunctionType((SERVER_MODEL, DATA), MIXED).formatted_representation())
print(MODEL[0], MODEL["bias"], MODEL.bias.shape, MODEL[1].dtype, len(MODEL), *MODEL, *MIXED[1:])
print(DATA.member.element.x, DATA.placement, DATA.all_equal, DATA.compact_representation())
print(MODEL.python_container.__name__, MIXED.python_container)
print([isinstance(t, tff.StructWithPythonType) for t in (MODEL, MIXED, DATA)])
print(
    isinstance(MODEL, tff.StructType),
    isinstance(DATA, tff.FederatedType),
    isinstance(DATA, tff.Type),
)
print(tff.StructWithPythonType([np.int32, np.int32], list).python_container.__name__)
print(refused(lambda: MODEL.check_assignable_from(BATCH)), MODEL.check_equivalent_to(MODEL))
print(
    refused(
        lambda: MODEL.check_identical_to(
            tff.StructType([("weights", MODEL[0]), ("bias", MODEL[1])])
        )
    )
)
print(MODEL.is_identical_to(MODEL), MIXED.is_identical_to(MODEL))
for type_ in (MODEL, BATCH, DATA, FLOATS, MIXED):
    print(
        tff.types.count(type_, lambda t: isinstance(t, tff.TensorType)),
        tff.types.contains(type_, lambda t: isinstance(t, tff.SequenceType)),
        tff.types.contains_only(type_, lambda t: not isinstance(t, tff.FederatedType)),
        tff.types.is_structure_of_floats(type_),
        tff.types.is_structure_of_integers(type_),
        tff.types.is_structure_of_tensors(type_),
        tff.types.is_tensorflow_compatible_type(type_),
    )
for shape in (None, (), (2, None), (2, 3)):
    print(tff.types.is_shape_fully_defined(shape), tff.types.num_elements_in_shape(shape))
print(tff.types.type_to_tf_tensor_specs(BATCH) == BATCH_SPEC)
show(tff.types.structure_from_tensor_type_tree(lambda t: np.ones(t.shape, t.dtype), MODEL))


# Computations.
@tff.federated_computation
def greet():
    return "Hello"


@tff.tensorflow.computation(np.float32)
def add_half(x):
    return tf.add(x, 0.5)


@tff.tensorflow.computation(tff.SequenceType(np.int32))
@tf.function
def total(numbers):
    result = 0
    for number in numbers:
        result += number
    return result


@tff.federated_computation(FLOATS)
def summarize(x):
    assert isinstance(x, tff.Value)
    print("tracing", x.type_signature, x.type_signature.member)
    halves = tff.federated_map(add_half, x)
    return Named(each=halves, mean=tff.federated_mean(halves), most=tff.federated_max(x))


spread = tff.tensorflow.computation(lambda a, b: a - b, (np.int32, np.int32))
gathered = tff.tensorflow.computation(lambda pair: pair[0] * pair[1], np.int32, np.int32)
constant = tff.tensorflow.computation(lambda: tf.constant([1, 2]), None)
generic = tff.tensorflow.computation(lambda x, y: x + y)
converted = tff.federated_computation(lambda: tff.to_value(Named(a=1, b=2.0), None).b)
for computation in (greet, add_half, total, summarize, spread, gathered, constant, converted):
    print(computation.type_signature, isinstance(computation, tff.Computation))
show(
    [
        greet(),
        add_half(1.0),
        total([1, 2, 3]),
        total(tf.data.Dataset.range(4, output_type=tf.int32)),
    ]
)
show(
    [summarize([1.0, 2.0, 6.0]), spread(b=1, a=5), gathered((3, 4)), constant(), generic(1.5, 2.0)]
)
print(refused(lambda: tff.federated_computation(lambda x: tff.federated_broadcast(x), FLOATS)))


# Federated averaging from its parts.
@tf.function
def loss_of(model, batch):
    logits = tf.matmul(batch["x"], model["weights"]) + model["bias"]
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch["y"], logits))


@tff.tensorflow.computation(MODEL, BATCH)
def batch_loss(model, batch):
    return loss_of(model, batch)


@tff.tensorflow.computation(MODEL, BATCH, np.float32)
def batch_train(start, batch, rate):
    model = Named((name, tf.Variable(name=name, initial_value=v)) for name, v in start.items())

    @tf.function
    def step(model, batch):
        with tf.GradientTape() as tape:
            loss = loss_of(model, batch)
        gradients = tape.gradient(loss, model)
        tf.nest.map_structure(lambda v, g: v.assign_sub(rate * g), model, gradients)
        return model

    return step(model, batch)


@tff.federated_computation(MODEL, np.float32, DATA.member)
def local_train(start, rate, batches):
    @tff.federated_computation((MODEL, np.float32), batches.type_signature.element)
    def step(state, batch):
        model, rate = state
        return batch_train(model, batch, rate), rate

    return tff.sequence_reduce(batches, (start, rate), step)[0]


@tff.tensorflow.computation(MODEL, DATA.member)
def local_loss(model, batches):
    return batches.reduce(0.0, lambda loss, batch: loss + loss_of(model, batch))


@tff.tensorflow.computation
def zeros():
    return Named(weights=tf.zeros([2, 3]), bias=tf.zeros([3]))


@tff.federated_computation
def initialize():
    return tff.federated_eval(zeros, tff.SERVER)


@tff.federated_computation(initialize.type_signature.result, DATA)
def one_round(model, data):
    shared, rate = tff.federated_broadcast(model), tff.federated_value(0.5, tff.CLIENTS)
    trained = tff.federated_map(local_train, [shared, rate, data])
    loss = tff.federated_mean(tff.federated_map(local_loss, (shared, data)))
    return tff.federated_mean(trained), loss


def batch_of(*rows):
    return Named(x=np.float32([[r, 1 - r] for r in rows]), y=np.int32([int(r) % 3 for r in rows]))


process = tff.templates.IterativeProcess(initialize_fn=initialize, next_fn=one_round)
print(process.state_type, process.next.type_signature.parameter[1], process.next.type_signature)
state, clients = process.initialize(), [[batch_of(0, 1), batch_of(2)], [batch_of(1, 1.5, 2.5)]]
show(batch_loss(state, clients[0][0]))
for _ in range(3):
    state, loss = process.next(state, clients)
    show([type(state).__name__, state, loss])


# Measured processes.
@attrs.define
class Tally:
    rounds: object
    scale: object


Output = tff.templates.MeasuredProcessOutput
start = tff.federated_computation(lambda: tff.federated_value(Tally(0, 2.0), tff.SERVER))
STATE = start.type_signature.result
advance = tff.tensorflow.computation(lambda s: tff.structure.update_struct(s, rounds=s.rounds + 1))
times = tff.tensorflow.computation(lambda a, b: a * b)


@tff.federated_computation(STATE, FLOATS)
def scale(state, value):
    scaled = tff.federated_map(times, (value, tff.federated_broadcast(state.scale)))
    return Output(tff.federated_map(advance, state), scaled, tff.federated_min(scaled))


@tff.federated_computation(STATE, FLOATS)
def add_up(state, value):
    return Output(tff.federated_map(advance, state), tff.federated_sum(value), state.rounds)


scaling = tff.templates.MeasuredProcess(start, scale)
summing = tff.templates.AggregationProcess(start, add_up)
chained = tff.templates.chain_measured_processes(Named(s=scaling, a=summing))
together = tff.templates.concatenate_measured_processes(Named(s=scaling, a=summing))
print(summing.is_weighted, summing.next.type_signature.result.result, chained.next.type_signature)
print(together.next.type_signature)
show(chained.next(chained.next(chained.initialize(), [1.0]).state, [1.0, 2.0]))
show(together.next(together.initialize(), Named(s=[1.0, 2.0], a=[3.0, 4.0])))

count = tff.federated_computation(lambda s: tff.federated_map(advance, s), STATE)
rounds = tff.federated_computation(lambda s: s.rounds, STATE)
doubled = tff.federated_computation(
    lambda n: tff.federated_map(tff.tensorflow.computation(lambda n: 2 * n), n),
    rounds.type_signature.result,
)
estimation = tff.templates.EstimationProcess(start, count, rounds).map(doubled)
show(estimation.report(estimation.next(estimation.next(estimation.initialize()))))
print(
    refused(lambda: tff.templates.IterativeProcess(count, count)),
    refused(lambda: tff.templates.IterativeProcess(initialize, count)),
    refused(lambda: tff.templates.IterativeProcess(start, rounds)),
    refused(lambda: tff.templates.IterativeProcess(start, count, next_is_multi_arg=True)),
    refused(lambda: tff.templates.IterativeProcess(start, scale, next_is_multi_arg=False)),
    refused(lambda: tff.templates.IterativeProcess(start, lambda state: state)),
    refused(lambda: tff.templates.MeasuredProcess(start, count)),
    refused(lambda: tff.templates.AggregationProcess(start, scale)),
    refused(lambda: tff.templates.EstimationProcess(start, count, add_half)),
    refused(lambda: estimation.map(add_half)),
)

# The number of clients, where no argument shows it.
tff.backends.native.set_sync_local_cpp_execution_context(default_num_clients=4)
heads = tff.federated_computation(lambda: tff.federated_sum(tff.federated_value(1, tff.CLIENTS)))
show([heads(), summarize([1.0])])
