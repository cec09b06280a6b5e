"""Small programs that run with either `tff`. `record_cases.py` stores what TFF gives for each.

They use only what TensorFlow 2.14 with Keras 2 and today's TensorFlow with Keras 3 both have.
"""

import collections
import contextlib
import functools
import inspect
import sqlite3
import tempfile
from pathlib import Path

import attrs
import numpy as np
import tensorflow as tf

Named = collections.OrderedDict
CASES = {}
SPEC = Named(x=tf.TensorSpec([None, 4]), y=tf.TensorSpec([None], tf.int32))


def case(function):
    CASES[function.__name__] = function
    return function


def plain(value):
    """A value as JSON, with the kind of each container and the dtype of each tensor."""
    if attrs.has(type(value)):
        return {"attrs": plain(attrs.asdict(value, recurse=False))}
    if hasattr(value, "_fields"):
        return {"namedtuple": plain(value._asdict())}
    if isinstance(value, dict):
        return {type(value).__name__: [[name, plain(x)] for name, x in value.items()]}
    if isinstance(value, list | tuple):
        return {type(value).__name__: [plain(x) for x in value]}
    if isinstance(value, str | bytes):
        return value if isinstance(value, str) else value.decode()
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        return plain(array.tolist())
    if array.dtype == np.float32:
        return {"float32": np.vectorize(lambda x: float(f"{x:.7g}"), [float])(array).tolist()}
    return {array.dtype.name: array.tolist()}


def numbers(seed, *shape):
    return np.random.RandomState(seed).uniform(-1, 1, shape).astype(np.float32)


def client(seed, rows):
    x = numbers(seed, rows, 4)
    return tf.data.Dataset.from_tensor_slices(Named(x=x, y=x[:, :3].argmax(1).astype(np.int32)))


def clients(sizes=(7, 4, 0)):
    return [client(n, rows).batch(3) for n, rows in enumerate(sizes)]


def broken_client():
    return client(9, 3).map(lambda row: Named(x=row["x"] * np.nan, y=row["y"])).batch(3)


def dense(seed, inputs, units, activation=None, **options):
    kernel = numbers(seed, inputs, units)
    return tf.keras.layers.Dense(
        units, activation, kernel_initializer=lambda *_, **__: tf.constant(kernel), **options
    )


def network(*first):
    return tf.keras.Sequential([tf.keras.Input([4]), *first, dense(1, 4, 3, "softmax")])


def keras_model(tff, make_network=network, spec=SPEC):
    return lambda: tff.learning.models.from_keras_model(
        make_network(),
        tf.keras.losses.SparseCategoricalCrossentropy(),
        spec,
        metrics=[tf.keras.metrics.SparseCategoricalAccuracy()],
    )


def functional_model(tff):
    return tff.learning.models.functional_model_from_keras(
        network,
        tf.keras.losses.SparseCategoricalCrossentropy(),
        SPEC,
        Named(accuracy=tf.keras.metrics.SparseCategoricalAccuracy),
    )


def own_model(tff):
    """A user's class. It counts only some rows as examples, and has a variable that it hides."""

    class Linear(tff.learning.models.VariableModel):
        non_trainable_variables, input_spec = (), SPEC

        def __init__(self):
            self.kernel = tf.Variable(numbers(2, 4, 3))
            self.unused = tf.Variable([1.0])
            self.loss_sum, self.rows = (tf.Variable(0.0, trainable=False) for _ in range(2))
            self.calls = tf.Variable(0.0, trainable=False)

        @property
        def trainable_variables(self):
            return [self.kernel, self.unused]

        @property
        def local_variables(self):
            return [self.loss_sum, self.rows]

        @tf.function
        def predict_on_batch(self, x, training=True):
            return x @ self.kernel / (1 + self.calls)

        @tf.function
        def forward_pass(self, batch, training=True):
            logits = self.predict_on_batch(batch["x"], training)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["y"], logits)
            loss = tf.reduce_mean(losses) + 0 * self.unused[0]
            self.loss_sum.assign_add(tf.reduce_sum(losses))
            self.rows.assign_add(tf.cast(tf.size(losses), tf.float32))
            self.calls.assign_add(1)
            return tff.learning.models.BatchOutput(loss, logits, tf.reduce_sum(batch["y"]) + 1)

        @tf.function
        def report_local_unfinalized_metrics(self):
            return Named(loss=[self.loss_sum.read_value(), self.rows.read_value()])

        def metric_finalizers(self):
            return Named(loss=tf.function(lambda sums: sums[0] / sums[1]))

        @tf.function
        def reset_metrics(self):
            for variable in self.local_variables:
                variable.assign(0.0)

    return Linear


def rounds(process, *cohorts):
    state, outputs = process.initialize(), []
    for cohort in cohorts or (clients(), clients()):
        outputs.append(process.next(state, cohort))
        state = outputs[-1].state
    return str(process.next.type_signature), [x.metrics for x in outputs], state


def sgd(tff, rate=0.5, **options):
    return tff.learning.optimizers.build_sgdm(rate, **options)


@case
def fed_avg_with_broken_and_empty_clients(tff):
    process = tff.learning.algorithms.build_weighted_fed_avg(
        keras_model(tff), sgd(tff), sgd(tff, 1.0, momentum=0.9)
    )
    return rounds(process, [*clients(), broken_client()], clients([0, 0]), clients())


@case
def unweighted_fed_avg_with_adam_and_new_hparams(tff):
    optimizers = tff.learning.optimizers
    process = tff.learning.algorithms.build_unweighted_fed_avg(
        keras_model(tff), optimizers.build_adam(0.1), optimizers.build_yogi(0.1)
    )
    hparams = process.get_hparams(process.initialize())
    hparams["client_work"]["beta_1"], hparams["finalizer"]["learning_rate"] = 0.5, 0.2
    state = process.set_hparams(process.initialize(), hparams)
    return process.next(state, [*clients(), broken_client()]), process.get_hparams(state)


@case
def fed_avg_with_a_seeded_shuffle_and_a_new_rate(tff):
    process = tff.learning.algorithms.build_weighted_fed_avg(keras_model(tff), sgd(tff))
    data = [client(n, 5).repeat(2).shuffle(6, seed=n + 1).batch(2) for n in range(2)]
    state = process.next(process.initialize(), data).state
    hparams = process.get_hparams(state)
    hparams["client_work"]["learning_rate"] = 0.1
    return process.next(process.set_hparams(state, hparams), data)


@case
def regularizers_constraints_frozen_layers_and_batch_normalization(tff):
    def make():
        return network(
            dense(3, 4, 4, trainable=False),
            tf.keras.layers.BatchNormalization(),
            dense(
                4,
                4,
                4,
                kernel_regularizer=tf.keras.regularizers.L2(0.1),
                kernel_constraint=tf.keras.constraints.NonNeg(),
            ),
        )

    process = tff.learning.algorithms.build_weighted_fed_avg(keras_model(tff, make), sgd(tff, 0.1))
    return rounds(process, clients([6, 3]), clients([6, 3]))


@case
def masked_tokens_and_saturated_probabilities(tff):
    def make():
        table = 30 * numbers(5, 5, 3)
        embedding = tf.keras.layers.Embedding(
            5, 3, lambda *_, **__: tf.constant(table), mask_zero=True
        )
        return tf.keras.Sequential(
            [tf.keras.Input([3], dtype="int32"), embedding, dense(6, 3, 5, "softmax")]
        )

    tokens = np.array([[1, 2, 0], [3, 0, 0], [4, 4, 1]], np.int32)
    data = tf.data.Dataset.from_tensor_slices((tokens, tokens[::-1])).batch(2)
    model = keras_model(tff, make, data.element_spec)
    return rounds(tff.learning.algorithms.build_weighted_fed_avg(model, sgd(tff, 0.01)), [data])


@case
def several_outputs(tff):
    def model_fn():
        x = tf.keras.Input([4])
        return tff.learning.models.from_keras_model(
            tf.keras.Model(x, [dense(1, 4, 1)(x), dense(2, 4, 2)(x)]),
            [tf.keras.losses.MeanSquaredError(), tf.keras.losses.MeanAbsoluteError()],
            data.element_spec,
            loss_weights=[0.5, 2.0],
        )

    rows = numbers(0, 5, 4), (numbers(1, 5, 1), numbers(2, 5, 2))
    data = tf.data.Dataset.from_tensor_slices(rows).batch(2)
    return rounds(tff.learning.algorithms.build_weighted_fed_avg(model_fn, sgd(tff, 0.1)), [data])


@case
def a_stateful_layer(tff):
    def make():
        first, second = (tf.keras.initializers.Constant(x) for x in (0.3, -0.4))
        recurrent = tf.keras.layers.SimpleRNN(
            4, stateful=True, kernel_initializer=first, recurrent_initializer=second
        )
        layers = [tf.keras.layers.Reshape([2, 2]), recurrent, dense(1, 4, 3, "softmax")]
        return tf.keras.Sequential([tf.keras.Input([4], batch_size=3), *layers])

    data = [client(n, 6).batch(3, drop_remainder=True) for n in range(2)]
    model = keras_model(tff, make, data[0].element_spec)
    return rounds(tff.learning.algorithms.build_weighted_fed_avg(model, sgd(tff)), data, data)


class WithFunction(tf.keras.Model):
    """Its regularizer would give the kernel a gradient, even if its `tf.function` gave none."""

    def __init__(self):
        super().__init__()
        self.kernel = self.add_weight(
            name="kernel", shape=[4, 3], initializer="ones", regularizer="l2"
        )

    def call(self, x):
        return tf.nn.softmax(self.logits(x))

    @tf.function
    def logits(self, x):
        return x @ self.kernel


class FullBatches(tf.keras.metrics.Sum):
    def update_state(self, y_true, y_pred, sample_weight=None):
        if tf.size(y_true) > 2:
            super().update_state(1.0)


@case
def a_keras_model_with_a_tf_function(tff):
    return rounds(
        tff.learning.algorithms.build_weighted_fed_avg(keras_model(tff, WithFunction), sgd(tff))
    )


@case
def a_metric_with_a_branch(tff):
    def model_fn():
        loss = tf.keras.losses.SparseCategoricalCrossentropy()
        return tff.learning.models.from_keras_model(network(), loss, SPEC, metrics=[FullBatches()])

    return rounds(tff.learning.algorithms.build_fed_eval(model_fn))


@case
def an_unused_weight_does_not_decay(tff):
    class Bypassed(tf.keras.layers.Dense):
        def call(self, x):
            return x

    def make():
        return network(Bypassed(4, kernel_initializer="ones"))

    adamw = tff.learning.optimizers.build_adamw(0.1, weight_decay=0.5)
    return rounds(tff.learning.algorithms.build_weighted_fed_avg(keras_model(tff, make), adamw))


class Opposite(float):
    """A negative number that passes TFF's checks for a positive one."""

    def __lt__(self, other):
        return False

    def __gt__(self, other):
        return True


def proximal_strength(tff):
    """TFF 0.87's proximal term has the wrong sign, so there the paper's takes a negative one."""
    return Opposite(-0.4) if tff.__name__ == "tensorflow_federated" else 0.4


@case
def fed_prox(tff):
    build = tff.learning.algorithms.build_weighted_fed_prox
    return rounds(build(keras_model(tff), proximal_strength(tff), sgd(tff)))


@case
def unweighted_fed_prox_of_a_functional_model(tff):
    build = tff.learning.algorithms.build_unweighted_fed_prox
    return rounds(build(functional_model(tff), proximal_strength(tff), sgd(tff, momentum=0.5)))


@case
def fed_sgd(tff):
    return rounds(tff.learning.algorithms.build_fed_sgd(keras_model(tff)))


@case
def fed_eval_with_metrics_that_keras_numbers(tff):
    def model_fn():
        return tff.learning.models.from_keras_model(
            tf.keras.Sequential([tf.keras.Input([4]), dense(1, 4, 1, "sigmoid")]),
            tf.keras.losses.BinaryCrossentropy(),
            data[0].element_spec,
            metrics=[tf.keras.metrics.Precision(), tf.keras.metrics.Recall()],
        )

    data = [x.map(lambda b: (b["x"], tf.cast(b["y"][:, None] > 0, tf.float32))) for x in clients()]
    model_fn()
    process = tff.learning.algorithms.build_fed_eval(model_fn)
    weights = tff.learning.models.ModelWeights([numbers(7, 4, 1), numbers(8, 1)], [])
    state = process.next(process.set_model_weights(process.initialize(), weights), data).state
    return str(process.next.type_signature), process.next(state, data[:1])


@case
def functional_models(tff):
    algorithms, model = tff.learning.algorithms, functional_model(tff)
    return [
        rounds(algorithms.build_weighted_fed_avg(model, sgd(tff))),
        rounds(algorithms.build_fed_eval(model)),
    ]


@case
def a_functional_model_by_hand_with_variables(tff):
    def loss_fn(output, label, sample_weight):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(label, output))

    def add_short_batch(state, labels, batch_output, sample_weight):
        total = state["short"]
        if batch_output.num_examples < 3:
            total += batch_output.loss
        return Named(short=total)

    model = tff.learning.models.FunctionalModel(
        initial_weights=((numbers(1, 4, 3),), (numbers(2, 3),)),
        predict_on_batch_fn=tf.function(lambda w, x, training: x @ w[0][0] + w[1][0]),
        loss_fn=loss_fn,
        metrics_fns=(lambda: Named(short=0.0), add_short_batch, lambda state: state),
        input_spec=SPEC,
    )
    metrics = [tf.keras.metrics.SparseCategoricalAccuracy]
    with_variables = functools.partial(tff.learning.models.model_from_functional, model, metrics)
    return [
        rounds(tff.learning.algorithms.build_fed_sgd(model)),
        rounds(tff.learning.algorithms.build_weighted_fed_avg(with_variables, sgd(tff))),
    ]


@case
def a_users_model_class(tff):
    algorithms, model = tff.learning.algorithms, own_model(tff)
    adagrad = tff.learning.optimizers.build_adagrad(0.2)
    return [
        rounds(algorithms.build_weighted_fed_avg(model, adagrad), [*clients(), broken_client()]),
        rounds(algorithms.build_weighted_fed_prox(model, proximal_strength(tff), sgd(tff))),
        rounds(algorithms.build_fed_sgd(model)),
        rounds(algorithms.build_fed_eval(model)),
    ]


@case
def a_users_algorithm_on_the_federated_core(tff):
    model_fn, optimizer = keras_model(tff), sgd(tff, momentum=0.5)
    weights_type = tff.learning.models.weights_type_from_model(model_fn)
    data_type = tff.SequenceType(tff.types.tensorflow_to_type(SPEC))

    @tff.tensorflow.computation
    def first_weights():
        return model_fn().trainable_variables

    @tf.function
    def train(model, data, start):
        variables = tuple(model.trainable_variables)
        tf.nest.map_structure(lambda x, value: x.assign(value), variables, tuple(start))
        state = optimizer.initialize(tuple(tf.TensorSpec(x.shape, x.dtype) for x in variables))
        for batch in data:
            with tf.GradientTape() as tape:
                loss = model.forward_pass(batch).loss
            state, stepped = optimizer.next(state, variables, tape.gradient(loss, variables))
            tf.nest.map_structure(lambda x, value: x.assign(value), variables, stepped)
        return variables

    @tff.tensorflow.computation(data_type, weights_type.trainable)
    def at_client(data, start):
        return train(model_fn(), data, start)

    @tff.federated_computation(
        tff.FederatedType(weights_type.trainable, tff.SERVER),
        tff.FederatedType(data_type, tff.CLIENTS),
    )
    def run_round(weights, data):
        sent = tff.federated_broadcast(weights)
        return tff.federated_mean(tff.federated_map(at_client, (data, sent)))

    return str(weights_type), run_round(first_weights(), clients())


@case
def a_composed_process_with_a_users_parts(tff):
    learning, model_fn = tff.learning, keras_model(tff)

    class SignDescent(learning.optimizers.Optimizer):
        def initialize(self, specs):
            return Named(steps=0.0)

        def next(self, state, weights, gradients):
            steps = state["steps"] + 1
            moved = tf.nest.map_structure(lambda w, g: w - tf.sign(g) / steps, weights, gradients)
            return Named(steps=steps), moved

    def largest_loss(finalizers, *_):
        mean = tff.tensorflow.computation(lambda sums: finalizers["loss"](sums["loss"]))
        return tff.federated_computation(lambda x: tff.federated_max(tff.federated_map(mean, x)))

    first = tff.tensorflow.computation(lambda: learning.models.ModelWeights.from_model(model_fn()))
    weights = first.type_signature.result
    process = learning.templates.compose_learning_process(
        first,
        learning.templates.build_broadcast_process(weights),
        learning.templates.build_model_delta_client_work(
            model_fn, SignDescent(), learning.ClientWeighting.UNIFORM, largest_loss
        ),
        tff.aggregators.MeanFactory().create(weights.trainable, tff.TensorType(np.float32)),
        learning.templates.build_apply_optimizer_finalizer(sgd(tff, 0.1), weights),
    )
    return rounds(process)


@case
def optimizers(tff):
    module = tff.learning.optimizers
    results = {}
    for name, optimizer in {
        "sgd": module.build_sgdm(),
        "momentum": module.build_sgdm(0.1, 0.9),
        "adam": module.build_adam(0.1),
        "adamw": module.build_adamw(0.1, weight_decay=0.3),
        "adagrad": module.build_adagrad(0.1),
        "rmsprop": module.build_rmsprop(0.1),
        "yogi": module.build_yogi(0.1),
        "scheduled": module.schedule_learning_rate(
            module.build_adam(9.0, 0.5, 0.6, 0.1), lambda n: 1 / tf.cast(n + 2, tf.float32)
        ),
    }.items():
        weights = Named(b=tf.constant(numbers(0, 2, 1)), a=[tf.constant(2.0)])
        state = optimizer.initialize(tf.nest.map_structure(tf.TensorSpec.from_tensor, weights))
        for step, size in enumerate([1, 1e-4, 1e-7]):
            parts = map(tf.constant, (size * numbers(step, 1, 1), [step % 2], [2, 1]))
            gradients = Named(b=tf.IndexedSlices(*parts), a=[None if step == 1 else tf.ones([])])
            state, weights = optimizer.next(state, weights, gradients)
        results[name] = state, weights, optimizer.get_hparams(state)
    return results


def aggregated(tff, factory):
    """Three calls on values of very different sizes."""
    type_ = tff.to_type(Named(b=tff.TensorType(np.float32, [2]), a=np.float32))
    is_weighted = isinstance(factory, tff.aggregators.WeightedAggregationFactory)
    process = factory.create(type_, *[tff.TensorType(np.float32)] * is_weighted)
    state, outputs = process.initialize(), []
    for call in range(3):
        values = [Named(b=n * numbers(call, 2), a=np.float32(n / 2)) for n in (0, 0.05, 1, 3, 90)]
        outputs.append(process.next(state, values, *[[1.0, 2.0, 0.0, 4.0, 0.5]] * is_weighted))
        state = outputs[-1].state
    return str(process.next.type_signature), outputs[0], outputs[-1]


@case
def sums_and_means(tff):
    module = tff.aggregators
    return [
        aggregated(tff, factory)
        for factory in [
            module.SumFactory(),
            module.MeanFactory(no_nan_division=True),
            module.as_weighted_aggregator(module.UnweightedMeanFactory()),
        ]
    ]


@case
def clipping_and_zeroing(tff):
    module = tff.aggregators
    return [
        aggregated(tff, factory)
        for factory in [
            module.clipping_factory(1.0, module.MeanFactory()),
            module.zeroing_factory(1.5, module.SumFactory()),
            module.zeroing_factory(1.0, module.SumFactory(), norm_order=1.0),
            module.zeroing_factory(1.0, module.MeanFactory(), norm_order=2.0),
            tff.learning.robust_aggregator(),
            tff.learning.robust_aggregator(zeroing=False, weighted=False),
        ]
    ]


@case
def privacy_without_noise(tff):
    fixed = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.0, 4, 2.0)
    return aggregated(tff, fixed), aggregated(tff, tff.learning.dp_aggregator(0.0, 5))


@case
def the_first_states_of_privacy_with_noise(tff):
    private = tff.aggregators.DifferentiallyPrivateFactory
    factories = private.gaussian_fixed(0.5, 10, 2.0), private.gaussian_adaptive(0.7, 30)
    return [factory.create(tff.TensorType(np.float32)).initialize() for factory in factories]


@case
def a_users_factory_in_fed_avg(tff):
    class GrowingSum(tff.aggregators.UnweightedAggregationFactory):
        def create(self, value_type):
            start = tff.federated_computation(lambda: tff.federated_value(1.0, tff.SERVER))
            grow = tff.tensorflow.computation(lambda factor: factor + 0.5)
            scale = tff.tensorflow.computation(
                lambda value, factor: tf.nest.map_structure(lambda x: x * factor, value)
            )

            @tff.federated_computation(
                start.type_signature.result, tff.FederatedType(value_type, tff.CLIENTS)
            )
            def add_up(state, value):
                scaled = tff.federated_map(scale, (value, tff.federated_broadcast(state)))
                return tff.templates.MeasuredProcessOutput(
                    tff.federated_map(grow, state), tff.federated_sum(scaled), state
                )

            return tff.templates.AggregationProcess(start, add_up)

    factory = tff.aggregators.clipping_factory(0.3, tff.aggregators.MeanFactory(GrowingSum()))
    build = tff.learning.algorithms.build_weighted_fed_avg
    return rounds(build(keras_model(tff), sgd(tff), model_aggregator=factory))


def elements(dataset):
    return list(dataset.as_numpy_iterator())


@case
def client_data(tff):
    module = tff.simulation.datasets
    rows = {name: Named(y=np.arange(n), x=[0.5] * n) for n, name in enumerate("edcba", 1)}
    data = module.TestClientData(rows)
    sums = data.preprocess(lambda rows: rows.batch(9).map(lambda x: tf.reduce_sum(x["y"])))
    counted = module.ClientData.from_clients_and_tf_fn(
        ["0", "2", "1", "3"], lambda id_: tf.data.Dataset.range(tf.strings.to_number(id_, tf.int64))
    )
    splits = [module.ClientData.train_test_client_split(counted, 3, seed) for seed in (1, 2)]
    sample = tff.simulation.build_uniform_sampling_fn(data.client_ids, random_seed=4)
    return [
        data.client_ids,
        str(tff.types.tensorflow_to_type(data.element_type_structure)),
        elements(data.create_tf_dataset_for_client("d")),
        elements(sums.create_tf_dataset_from_all_clients(seed=3)),
        [elements(each) for each in sums.datasets(limit_count=2, seed=5)],
        str(sums.dataset_computation.type_signature),
        [part.client_ids for split in splits for part in split],
        [sample(round_, 2) for round_ in range(3)],
    ]


def write_database(path, rows):
    """A file in TFF's layout, from (split, client, features) rows."""

    def feature(value):
        kind = {"f": "float_list", "i": "int64_list", "S": "bytes_list"}[np.array(value).dtype.kind]
        return tf.train.Feature(**{kind: {"value": np.ravel(value).tolist()}})

    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE examples (split_name, client_id, serialized_example_proto)")
        database.execute("CREATE TABLE client_metadata (client_id, split_name, num_examples)")
        for split, client_id, features in rows:
            example = tf.train.Example(features={"feature": {k: feature(x) for k, x in features}})
            stored = split, client_id, example.SerializeToString()
            database.execute("INSERT INTO examples VALUES (?, ?, ?)", stored)
            database.execute("INSERT INTO client_metadata VALUES (?, ?, 1)", (client_id, split))


DATABASE = Path(__file__).parent / "recorded" / "clients.sqlite"
DATABASE_SPEC = Named(
    word=tf.TensorSpec([], tf.string),
    grid=tf.TensorSpec([2, 2], tf.float64),
    count=tf.TensorSpec([], tf.int16),
)


@case
def a_database_that_tff_wrote(tff):
    module = tff.simulation.datasets
    parts = [
        module.load_and_parse_sql_client_data(str(DATABASE), DATABASE_SPEC, split)
        for split in (None, "train")
    ]
    return [
        [(part.client_ids, elements(part.create_tf_dataset_from_all_clients(1))) for part in parts],
        elements(parts[1].create_tf_dataset_for_client("ada")),
        len(
            elements(module.SqlClientData(str(DATABASE), "test").create_tf_dataset_for_client("bo"))
        ),
    ]


@case
def downloaded_datasets(tff):
    module = tff.simulation.datasets
    features = [
        ("label", 3),
        ("coarse_label", 1),
        ("pixels", numbers(0, 28, 28)),
        ("image", np.arange(3072) % 251),
        ("snippets", b"Anon"),
    ]
    splits = [f"{a}{b}" for a in ("", "all_", "digits_only_") for b in ("train", "test")]
    with tempfile.TemporaryDirectory() as folder:
        for name in ("emnist_all", "cifar100", "shakespeare"):
            write_database(f"{folder}/{name}.sqlite", [(x, f"of_{x}", features) for x in splits])
        loaded = [
            *module.emnist.load_data(cache_dir=folder),
            *module.emnist.load_data(False, folder),
            *module.cifar100.load_data(folder),
            *module.shakespeare.load_data(folder),
        ]
        return [
            (
                data.client_ids,
                str(tff.types.tensorflow_to_type(data.element_type_structure)),
                [np.ravel(x)[-2:] for x in tf.nest.flatten(elements(next(data.datasets())))],
            )
            for data in loaded
        ]


@case
def the_training_loop_over_client_ids(tff):
    log, saved = [], {}

    class Manager:
        async def release(self, value, key):
            log.append((key, Named((k, 0 if "seconds" in k else x) for k, x in value.items())))

        async def save(self, state, version):
            saved[version] = state

        async def load_latest(self, structure):
            return (saved[max(saved)], max(saved)) if saved else (None, 0)

    rows = {f"c{n}": next(iter(client(n, 4).batch(4).as_numpy_iterator())) for n in range(3)}
    data = tff.simulation.datasets.TestClientData(rows).preprocess(lambda x: x.batch(3))
    process = tff.simulation.compose_dataset_computation_with_learning_process(
        data.dataset_computation,
        tff.learning.algorithms.build_weighted_fed_avg(keras_model(tff), sgd(tff)),
    )
    for total in (3, 4):
        state = tff.simulation.run_training_process(
            process,
            lambda round_: ["c0", f"c{round_ % 2 + 1}"],
            total,
            evaluation_fn=lambda state, at: Named(bias=process.get_model_weights(state)[0][1][at]),
            evaluation_selection_fn=lambda round_: round_ % 3,
            rounds_per_evaluation=2,
            program_state_manager=Manager(),
            rounds_per_saving_program_state=2,
            metrics_managers=[Manager()],
        )
    return log, list(saved), state


def signature_of(function):
    """Each parameter's name and kind, and its default if that is a plain value."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        is_plain = isinstance(value, int | float | str | None)
        return repr(value) if is_plain else getattr(value, "name", "object")

    parameters = inspect.signature(function).parameters.values()
    return [f"{x.name} {x.kind.name} {default(x.default)}" for x in parameters]


@case
def signatures(tff):
    names = {
        "aggregators": """MeanFactory UnweightedMeanFactory as_weighted_aggregator clipping_factory
            zeroing_factory PrivateQuantileEstimationProcess.no_noise
            DifferentiallyPrivateFactory.gaussian_fixed
            DifferentiallyPrivateFactory.gaussian_adaptive""",
        "learning": "dp_aggregator robust_aggregator",
        "learning.algorithms": """build_fed_eval build_fed_sgd build_unweighted_fed_avg
            build_unweighted_fed_prox build_weighted_fed_avg build_weighted_fed_prox""",
        "learning.metrics": """SumThenFinalizeFactory create_functional_metric_fns
            create_keras_metric_finalizer sum_then_finalize""",
        "learning.models": """BatchOutput FunctionalModel ModelWeights from_keras_model
            functional_model_from_keras model_from_functional weights_type_from_model""",
        "learning.optimizers": """build_adagrad build_adam build_adamw build_rmsprop build_sgdm
            build_yogi check_weights_gradients_match handle_indexed_slices_gradients
            schedule_learning_rate""",
        "learning.templates": """ClientResult ClientWorkProcess DistributionProcess FinalizerProcess
            LearningAlgorithmState LearningProcess LearningProcessOutput
            build_apply_optimizer_finalizer build_broadcast_process compose_learning_process
            build_functional_model_delta_client_work build_model_delta_client_work""",
        "simulation": """build_uniform_sampling_fn run_training_process
            compose_dataset_computation_with_computation
            compose_dataset_computation_with_iterative_process
            compose_dataset_computation_with_learning_process""",
        "simulation.datasets": """SqlClientData TestClientData load_and_parse_sql_client_data
            ClientData.datasets ClientData.from_clients_and_tf_fn ClientData.train_test_client_split
            emnist.load_data cifar100.load_data shakespeare.load_data""",
    }
    paths = [f"{module}.{name}" for module, own in names.items() for name in own.split()]
    return {x: "; ".join(signature_of(functools.reduce(getattr, x.split("."), tff))) for x in paths}
