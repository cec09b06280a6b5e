"""Rounds in lockstep, and with factors, equal those of the general path."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import fedra as fd
from fedra import aggregators, learning
from fedra.backends.tensorflow import cross_entropy
from fedra.backends.torch import products

WORDS, CONTEXT, CLASSES = 40, 3, 4
TOLERANCES = {"float32": 3e-6, "float64": 1e-10}
BOTH = {"factors, groups", "factors, alone"}
UNROLLED = {"factors, unrolled", "factors, alone"}


def random_layers(chance):
    """Whether there is an embedding, and each hidden layer's width, activation and other traits."""
    traits = ["plain", "dropout", "frozen", "normalized", "adapted"]
    layers = [
        (int(chance.integers(3, 9)), chance.choice(["relu", "tanh"]), chance.choice(traits))
        for _ in range(chance.integers(1, 4))
    ]
    return chance.random() < 0.5, layers


def keras_model(has_embedding, hidden):
    given = keras.Input([CONTEXT], dtype="int32" if has_embedding else None)
    x = keras.layers.Embedding(WORDS, 5)(given) if has_embedding else given
    for width, activation, trait in hidden:
        y = keras.layers.Dense(width, activation, trainable=trait not in ("frozen", "adapted"))(x)
        if trait == "adapted":
            y += keras.layers.Dense(width)(keras.layers.Dense(2, use_bias=False)(x))
        after = {
            "dropout": keras.layers.Dropout(0.3),
            "normalized": keras.layers.RMSNormalization(),
        }
        x = after[trait](y) if trait in after else y
    model = keras.Model(given, keras.layers.Dense(CLASSES)(keras.layers.Flatten()(x)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return learning.from_keras(model, loss=loss, metrics=["accuracy"])


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        down = nn.Linear(base.in_features, 2, bias=False)
        self.base, self.adapter = base, nn.Sequential(down, nn.Linear(2, base.out_features))

    def forward(self, x):
        return self.base(x) + self.adapter(x)


def torch_model(has_embedding, hidden, dtype):
    layers, size = ([nn.Embedding(WORDS, 5, padding_idx=0)], 5) if has_embedding else ([], CONTEXT)
    for width, activation, trait in hidden:
        dense = nn.Linear(size, width).requires_grad_(trait not in ("frozen", "adapted"))
        after = {"dropout": nn.Dropout(0.3), "normalized": nn.LayerNorm(width)}
        layers += [Adapted(dense) if trait == "adapted" else dense, after.get(trait, nn.Identity())]
        layers, size = [*layers, nn.ReLU() if activation == "relu" else nn.Tanh()], width
    head = nn.Linear(size * (CONTEXT if has_embedding else 1), CLASSES)
    module = nn.Sequential(*layers, nn.Flatten(), head).to(getattr(torch, dtype))
    return learning.from_torch(module, loss=nn.functional.cross_entropy, metrics=["accuracy"])


def random_clients(chance, has_embedding):
    """Two sizes that fill groups, and some that do not, among them an empty client."""
    sizes = [*np.repeat(chance.integers(2, 12, 2), [9, 8]), 0, 1, *chance.integers(12, 20, 2)]
    clients = []
    for size in chance.permutation(sizes):
        ids, labels = chance.integers(WORDS, size=(size, CONTEXT)), chance.integers(4, size=size)
        clients.append((np.int32(ids) if has_embedding else np.float32(ids / 20 - 1), labels))
    return clients


def private():
    return aggregators.differentially_private(
        noise_multiplier=0.1, clip_norm=0.05, population=21, insecure_seed=0
    )


SGD = learning.sgd(0.1)
ALGORITHMS = {
    "plain": lambda model: learning.fed_avg(model, client_optimizer=SGD),
    "decay": lambda model: learning.fed_avg(
        model, client_optimizer=learning.sgd(0.1, weight_decay=0.3)
    ),
    "proximal": lambda model: learning.fed_prox(model, mu=0.7, client_optimizer=SGD),
    "clipping": lambda model: learning.fed_avg(
        model, client_optimizer=SGD, aggregator=aggregators.clipping(0.05)
    ),
    "private": lambda model: learning.fed_avg(model, client_optimizer=SGD, aggregator=private()),
    "gradients": lambda model: learning.fed_sgd(model, server_optimizer=SGD),
    "momentum": lambda model: learning.fed_avg(
        model, client_optimizer=learning.sgd(0.1, momentum=0.5)
    ),
    "scaffold": lambda model: learning.scaffold(model, client_learning_rate=0.1, population=21),
}
WITH_FACTORS = ("plain", "decay", "proximal", "clipping", "private")


def rounds(process, data, backend):
    """The weights after two rounds, and the last one's metrics."""
    with fd.local(backends=[backend, "numpy"], threads=1):
        state = process.initialize()
        for _ in range(2):
            state, metrics = process.next(state, data)
    weights = process.weights(state)
    return list(
        map(np.asarray, weights.values() if hasattr(weights, "values") else weights)
    ), metrics


def assert_like_the_general_path(process, data, backend):
    weights, metrics = rounds(process, data, backend)
    expected, expected_metrics = rounds(process, data, f"{backend}:fuse=false")
    for found, wanted in zip(weights, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=TOLERANCES[found.dtype.name], equal_nan=True)
    assert metrics == pytest.approx(expected_metrics, rel=1e-4, nan_ok=True)
    return weights, metrics


def model_of(backend, has_embedding, hidden, seed=0):
    keras.utils.set_random_seed(seed)
    torch.manual_seed(seed)
    # To normalize a few numbers may magnify their rounding errors a thousand times.
    dtype = "float64" if any("normalized" in layer for layer in hidden) else "float32"
    if backend == "torch":
        return torch_model(has_embedding, hidden, dtype)
    try:
        keras.config.set_floatx(dtype)
        keras.config.set_dtype_policy(dtype)
        return keras_model(has_embedding, hidden)
    finally:
        keras.config.set_floatx("float32")
        keras.config.set_dtype_policy("float32")


def check_a_random_case(backend, seed, variants):
    chance, name = np.random.default_rng(seed), list(ALGORITHMS)[seed % len(ALGORITHMS)]
    has_embedding, hidden = random_layers(chance)
    process = ALGORITHMS[name](model_of(backend, has_embedding, hidden, seed))
    data = fd.ClientData(random_clients(chance, has_embedding)).shuffle(seed)
    data = data.repeat(int(chance.integers(1, 3))).batch(int(chance.integers(3, 6)))
    assert_like_the_general_path(process, data, backend)
    assert "failure" not in variants
    assert variants == BOTH if name in WITH_FACTORS else variants & {"groups", "factors, groups"}


@pytest.mark.parametrize("seed", range(len(ALGORITHMS)))
@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_random_models_and_cohorts(backend, seed, variants):
    check_a_random_case(backend, seed, variants)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(ALGORITHMS), 80))
@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_more_random_models_and_cohorts(backend, seed, variants):
    check_a_random_case(backend, seed, variants)


def clients_with_steps(chance, has_embedding, steps):
    """Two groups whose clients have as many batches of four, and one client that has more."""
    rows = [np.concatenate(x) for x in zip(*random_clients(chance, has_embedding), strict=True)]
    sizes = [*np.repeat(4 * steps - chance.choice(3, 2, replace=False), [11, 9]), 4 * steps + 1]
    chosen = (chance.integers(len(rows[0]), size=size) for size in chance.permutation(sizes))
    return [(rows[0][own], rows[1][own]) for own in chosen]


def check_a_random_case_of_few_steps(backend, seed, variants):
    chance, name = np.random.default_rng(seed), WITH_FACTORS[seed % len(WITH_FACTORS)]
    has_embedding, hidden = random_layers(chance)
    process = ALGORITHMS[name](model_of(backend, has_embedding, hidden, seed))
    data = fd.ClientData(clients_with_steps(chance, has_embedding, 1 + seed % 3))
    assert_like_the_general_path(process, data.shuffle(seed).batch(4), backend)
    assert variants == UNROLLED


@pytest.mark.parametrize("seed", range(len(WITH_FACTORS)))
@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_random_models_with_unrolled_steps(backend, seed, variants, unrolling):
    check_a_random_case_of_few_steps(backend, seed, variants)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(WITH_FACTORS), 45))
@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_more_random_models_with_unrolled_steps(backend, seed, variants, unrolling):
    check_a_random_case_of_few_steps(backend, seed, variants)


@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_a_client_that_is_not_finite_is_left_out_of_an_unrolled_group(backend, variants, unrolling):
    clients = clients_with_steps(np.random.default_rng(0), False, steps=2)
    min(clients, key=lambda client: len(client[1]))[0][0, 0] = np.inf
    process = ALGORITHMS["plain"](model_of(backend, False, [(6, "relu", "dropout")]))
    data = fd.ClientData(clients).batch(4)
    weights, metrics = assert_like_the_general_path(process, data, backend)
    assert metrics["non_finite_clients"] == 1
    assert variants == {"failure", *UNROLLED}
    np.testing.assert_equal(rounds(process, data, backend)[0], weights)


def test_cohorts_that_differ_only_in_their_shapes_are_scheduled_anew(variants, unrolling):
    chance = np.random.default_rng(0)
    process = ALGORITHMS["plain"](model_of("torch", False, [(6, "tanh", "plain")]))
    clients = clients_with_steps(chance, False, steps=2)
    cohorts = [clients, clients[::-1], clients_with_steps(chance, False, steps=3), clients]
    found = []
    for backend in ("torch", "torch:fuse=false"):
        with fd.local(backends=[backend, "numpy"], threads=1):
            state = process.initialize()
            for cohort in cohorts:
                state, _ = process.next(state, fd.ClientData(cohort).batch(4))
        found.append(process.weights(state))
    torch.testing.assert_close(*found, atol=TOLERANCES["float32"], rtol=0)
    assert variants == UNROLLED


@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_a_client_that_is_not_finite_is_left_out_of_its_group_and_runs_repeat(backend, variants):
    clients = random_clients(np.random.default_rng(0), has_embedding=False)
    sizes = [len(labels) for _, labels in clients]
    for at in (sizes.index(max(sizes)), sizes.index(np.bincount(sizes).argmax())):
        clients[at][0][-1, 0] = np.nan
    process = ALGORITHMS["clipping"](model_of(backend, False, [(6, "tanh", "dropout")]))
    data = fd.ClientData(clients).batch(4)
    weights, metrics = assert_like_the_general_path(process, data, backend)
    assert metrics["clients"] == len(clients) - 3  # One is empty.
    assert variants == {"failure", *BOTH}
    np.testing.assert_equal(rounds(process, data, backend)[0], weights)


@pytest.mark.parametrize("name", ["plain", "clipping"])
@pytest.mark.parametrize("steps", [2, 4], ids=["unrolled", "in a loop"])
@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_a_client_with_huge_inputs_is_kept_though_its_factors_overflow(
    backend, steps, name, unrolling
):
    clients = clients_with_steps(np.random.default_rng(0), False, steps)
    min(clients, key=lambda client: len(client[1]))[0][:, 0] = 1e20
    process = ALGORITHMS[name](model_of(backend, False, [(6, "tanh", "plain")]))
    _, metrics = assert_like_the_general_path(process, fd.ClientData(clients).batch(4), backend)
    assert metrics["clients"] == len(clients)


@pytest.mark.parametrize(("mu", "epochs"), [(5, 25), (10, 1)], ids=["by halves", "at once"])
@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_factors_may_decay_to_nothing(backend, mu, epochs, variants):
    model = model_of(backend, True, [(6, "tanh", "plain")])
    process = learning.fed_prox(model, mu=mu, client_optimizer=SGD)
    data = fd.ClientData(clients_with_steps(np.random.default_rng(0), True, steps=2))
    assert_like_the_general_path(process, data.repeat(epochs).batch(4), backend)
    assert variants == BOTH


@pytest.mark.parametrize("steps", [2, 4], ids=["unrolled", "in a loop"])
def test_a_weight_that_is_infinite_leaves_every_client_out_even_if_none_reads_it(steps, unrolling):
    module = nn.Sequential(nn.Embedding(WORDS + 1, 5), nn.Flatten(), nn.Linear(15, CLASSES))
    module[0].weight.data[WORDS] = np.inf
    process = learning.fed_avg(module, loss=nn.functional.cross_entropy, client_optimizer=SGD)
    data = fd.ClientData(clients_with_steps(np.random.default_rng(0), True, steps)).batch(4)
    assert assert_like_the_general_path(process, data, "torch")[1]["clients"] == 0


@pytest.mark.parametrize("rows", [4, 8], ids=["unrolled", "in a loop"])
@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_an_id_outside_the_table_names_its_client(backend, rows, variants, unrolling):
    clients = [(np.zeros((rows, CONTEXT), np.int32), np.zeros(rows, np.int64)) for _ in range(9)]
    clients[6][0][2, 1] = WORDS
    process = ALGORITHMS["plain"](model_of(backend, True, []))
    with pytest.raises(fd.errors.ExecutionError, match="client 6"):
        rounds(process, fd.ClientData(clients).batch(2), backend)
    assert "failure with masks" in variants


def with_classes(count):
    """A round's process and clients. Some logits are too far apart for a plain softmax."""

    def loss(weights, batch):
        (table,), (ids, labels) = weights, batch
        logits = tf.reduce_mean(tf.gather(table, ids), 1) + np.float32([150] + [0] * (count - 1))
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    chance = np.random.default_rng(0)
    model = learning.from_function(loss, [chance.standard_normal((WORDS, count), np.float32)])
    clients = [(ids, labels * (count - 1) // 3) for ids, labels in random_clients(chance, True)]
    return ALGORITHMS["plain"](model), fd.ClientData(clients).batch(4)


@pytest.mark.parametrize(
    ("count", "form", "uses"),
    [(300, "_of_many_classes", 2), (4, "_of_many_rows", 1)],
    ids=["in groups and alone", "only in groups"],
)
def test_a_loss_in_a_quicker_form(count, form, uses, variants, monkeypatch):
    calls, original = [], getattr(cross_entropy, form)
    monkeypatch.setattr(cross_entropy, form, lambda *x: calls.append(x) or original(*x))
    assert_like_the_general_path(*with_classes(count), "tensorflow")
    assert variants == BOTH
    assert len(calls) >= uses


@pytest.mark.parametrize("count", [4, 300])
def test_a_quicker_loss_equals_the_kernel_where_logits_are_not_finite(count):
    logits = np.random.default_rng(0).standard_normal((8, count), np.float32)
    logits[:, 0] = np.repeat([np.inf, -np.inf, np.nan, 3e38], 2)
    labels = np.tile([0, 1], 4)
    found = cross_entropy.quicker_form(tf.constant(logits), True)(
        *map(tf.constant, (logits, labels))
    )
    expected = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=labels)
    for x, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(x, wanted, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("count", "label"), [(300, -1), (300, 300), (4, -1), (4, 4)])
@pytest.mark.parametrize("clients", [7, 9], ids=["alone", "in a group"])
def test_a_label_outside_the_classes_names_its_client(count, label, clients, variants):
    clients = [(np.zeros((4, CONTEXT), np.int32), np.zeros(4, np.int64)) for _ in range(clients)]
    clients[6][1][2] = label
    with pytest.raises(fd.errors.ExecutionError, match="client 6"):
        rounds(with_classes(count)[0], fd.ClientData(clients).batch(4), "tensorflow")
    assert "failure with masks" in variants


@pytest.mark.filterwarnings("ignore:What is reported as 'loss' depends on how the rows")
@pytest.mark.parametrize(
    "softmax", [nn.Softmax(0), nn.LogSoftmax(1), nn.Softmax(2), nn.LogSoftmax(-1)], ids=repr
)
def test_a_softmax_in_a_group_goes_along_its_own_axis(softmax, variants):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(WORDS, 4), softmax, nn.Flatten(), nn.Linear(12, CLASSES))
    process = learning.fed_avg(module, loss=nn.functional.cross_entropy, client_optimizer=SGD)
    data = fd.ClientData(clients_with_steps(np.random.default_rng(0), True, steps=2)).batch(4)
    assert_like_the_general_path(process, data, "torch")
    assert variants == BOTH


def test_a_function_with_a_tied_and_transposed_matrix(variants):
    def loss(weights, batch):
        (table,), (ids, labels) = weights, batch
        logits = tf.tanh(tf.reduce_mean(tf.gather(table, ids), 1)) @ tf.transpose(table)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    chance = np.random.default_rng(0)
    model = learning.from_function(loss, [chance.standard_normal((WORDS, 6), np.float32)])
    data = fd.ClientData(random_clients(chance, has_embedding=True)).batch(4)
    assert_like_the_general_path(ALGORITHMS["clipping"](model), data, "tensorflow")
    assert variants == BOTH


@pytest.mark.parametrize("large_model_bytes", [1, 2**24], ids=["float32 sums", "float64 sums"])
def test_tables_of_one_shape_are_summed_apart_and_anew(large_model_bytes, variants, monkeypatch):
    def loss(weights, batch):
        (first, second), (ids, labels) = weights, batch
        logits = tf.reduce_mean(tf.gather(first, ids) * tf.gather(second, ids // 4), 1)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    monkeypatch.setattr(aggregators.protocol, "LARGE_MODEL_BYTES", large_model_bytes)
    chance = np.random.default_rng(0)
    tables = list(chance.standard_normal((2, WORDS, CLASSES), np.float32))
    process = ALGORITHMS["plain"](learning.from_function(loss, tables))
    data = fd.ClientData(random_clients(chance, has_embedding=True)).batch(4)
    assert_like_the_general_path(process, data, "tensorflow")
    assert variants == BOTH


class WritingToSlices(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(CONTEXT, 8), nn.Linear(8, CLASSES)

    def forward(self, x):
        hidden = self.first(x)
        for factor, part in enumerate(np.s_[5:, -2:, 1:-3, ::3, 6:99, -99:2], 2):
            hidden[:, part] *= 1 / factor
        return self.head(hidden)


def test_writing_to_slices_with_open_or_negative_bounds(variants):
    torch.manual_seed(0)
    model = learning.from_torch(WritingToSlices(), loss=nn.functional.cross_entropy)
    data = fd.ClientData(random_clients(np.random.default_rng(0), has_embedding=False)).batch(4)
    assert_like_the_general_path(ALGORITHMS["plain"](model), data, "torch")
    assert variants == BOTH


def test_runs_repeat_once_the_steps_of_lone_clients_are_recorded(variants, monkeypatch):
    """These clients' factors lie on both sides of the size from which oneDNN's kernel pays."""
    monkeypatch.setattr(products, "is_onednn_quicker", lambda: True)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, CLASSES))
    clients = [(torch.randn(n, 1024), torch.randint(CLASSES, (n,))) for n in (2, 3, 450, 40, 0, 2)]
    process = learning.fed_avg(module, loss=nn.functional.cross_entropy, client_optimizer=SGD)
    state, data = process.initialize(), fd.ClientData(clients).batch(10)
    with fd.local(backends=["torch", "numpy"], threads=1):
        first, *later = (process.weights(process.next(state, data)[0]) for _ in range(4))
    torch.testing.assert_close(later, [first] * 3, atol=0, rtol=0)
    assert variants == {"factors, alone"}


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, CLASSES)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, ids):
        x, is_ignored = self.embedding(ids), (ids % 2 == 0) & (torch.arange(CONTEXT) > 0)
        return self.head(self.attention(x, x, x, is_ignored, need_weights=False)[0].mean(1))


def test_attention_with_a_mask_for_each_client(variants):
    torch.manual_seed(0)
    process = learning.fed_avg(Attending(), loss=nn.functional.cross_entropy, client_optimizer=SGD)
    data = fd.ClientData(random_clients(np.random.default_rng(0), has_embedding=True)).batch(4)
    assert_like_the_general_path(process, data, "torch")
    assert variants == BOTH


def one_round_of(model, clients, batch, backend="tensorflow"):
    """The metrics, once the weights have been found equal to the general path's."""
    data = fd.ClientData(clients).batch(batch)
    return assert_like_the_general_path(ALGORITHMS["plain"](model), data, backend)[1]


@pytest.mark.filterwarnings("ignore:What is reported as 'loss' depends on how the rows")
@pytest.mark.parametrize("count", [3, 9], ids=["alone", "in a group"])
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda w, x: -tf.nn.log_softmax(tf.reshape((x @ w)[::4], [1, -1]))[0, 0], np.log(2 * 6)),
        (lambda w, x: tf.reduce_mean(x @ w) + tf.cast(tf.size(x[::4]), tf.float32), 2 * CONTEXT),
    ],
    ids=["its entries", "only its size"],
)
def test_a_size_that_is_the_same_for_two_and_three_rows_may_differ_for_more(
    loss, expected, count, variants
):
    model = learning.from_function(loss, np.zeros((CONTEXT, 6), np.float32))
    metrics = one_round_of(model, [np.zeros((16, CONTEXT), np.float32)] * count, batch=8)
    assert metrics["loss"] == pytest.approx(expected)
    assert "failure" in variants


def test_a_squeeze_of_any_axis_keeps_out_only_the_clients_with_a_batch_of_one_row(variants):
    model = learning.from_function(
        lambda w, x: tf.reduce_mean(tf.sin(tf.squeeze(x @ w))), np.ones((CONTEXT, 1), np.float32)
    )
    clients = [np.ones((rows, CONTEXT), np.float32) for rows in [8] * 9 + [9] * 9]
    one_round_of(model, clients, batch=4)
    assert variants == {"factors, groups"}


@pytest.mark.filterwarnings("ignore:What is reported as 'loss' depends on how the rows")
@pytest.mark.parametrize(("batch", "fails"), [(2, False), (8, True)])
def test_pytorch_gives_up_its_plan_where_such_a_size_differs(batch, fails, variants):
    def loss(module, x):
        return -(x.new_zeros(x.shape[0] // 4 + 2) + module(x).sum()).log_softmax(0).mean()

    module = nn.Linear(CONTEXT, 6, bias=False)
    model = learning.from_torch(module, batch_loss=loss)
    metrics = one_round_of(model, [np.zeros((16, CONTEXT), np.float32)] * 9, batch, "torch")
    assert metrics["loss"] == pytest.approx(np.log(batch // 4 + 2))
    assert ("failure" in variants) == fails


@pytest.mark.parametrize(("dtype", "segments"), [(np.int32, 3), (np.int16, 2**12)])
def test_a_segment_id_that_is_too_large_does_not_reach_the_next_client(dtype, segments, variants):
    def loss(weight, ids):
        rows = tf.cast(tf.size(ids), tf.float32)
        counts = tf.math.unsorted_segment_sum(tf.ones_like(ids, tf.float32), ids, segments)
        return tf.reduce_mean(tf.cast(ids, tf.float32) * weight), {"zeros": counts[0] / rows}

    model = learning.from_function(loss, np.ones((2, 1), np.float32))
    clients = [np.array([0, -1, 2, 1], dtype) for _ in range(16)]
    assert one_round_of(model, clients, batch=4)["zeros"] == 1 / 4
    assert variants == {"groups"}
    clients[6][3] = segments
    with pytest.raises(fd.errors.ExecutionError, match="client 6"):
        rounds(ALGORITHMS["plain"](model), fd.ClientData(clients).batch(4), "tensorflow")


def test_a_label_for_each_token_keeps_the_factors_though_its_loss_has_a_check(variants):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(WORDS, 5), keras.layers.Dense(WORDS)]
    model = learning.from_keras(
        keras.Sequential([keras.Input([CONTEXT], dtype="int32"), *layers]),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    clients = random_clients(np.random.default_rng(0), has_embedding=True)
    one_round_of(model, [(ids, ids[::-1]) for ids, _ in clients], batch=4)
    assert variants == BOTH


def test_a_check_in_a_function_with_factors_names_its_client(variants):
    def loss(weights, x):
        tf.debugging.assert_less(x, 9.0, "An input is too large.")
        return tf.reduce_mean(tf.square(x @ weights))

    model = learning.from_function(loss, np.ones((CONTEXT, 6), np.float32))
    clients = [np.ones((4, CONTEXT), np.float32) for _ in range(7)]
    one_round_of(model, clients, batch=2)
    assert variants == {"factors, alone"}
    clients[5][3] = 9
    with pytest.raises(fd.errors.ExecutionError, match="client 5"):
        rounds(ALGORITHMS["plain"](model), fd.ClientData(clients).batch(2), "tensorflow")


@pytest.mark.parametrize(
    ("outputs", "loss", "metric"),
    [
        (1, "binary_crossentropy", keras.metrics.AUC),
        (CLASSES, "sparse_categorical_crossentropy", keras.metrics.SparseTopKCategoricalAccuracy),
    ],
    ids=["area under the curve", "top k"],
)
def test_common_metrics_go_in_groups(outputs, loss, metric, variants):
    keras.utils.set_random_seed(0)
    layer = keras.layers.Dense(outputs, "sigmoid" if outputs == 1 else "softmax")
    metrics = [metric() if outputs == 1 else metric(k=2)]
    model = keras.Sequential([keras.Input([CONTEXT]), layer])
    clients = random_clients(np.random.default_rng(0), has_embedding=False)
    clients = [(x, labels % max(2, outputs)) for x, labels in clients]
    one_round_of(learning.from_keras(model, loss=loss, metrics=metrics), clients, batch=4)
    assert variants == BOTH


def test_attention_in_keras(variants):
    keras.utils.set_random_seed(0)
    ids = keras.Input([CONTEXT], dtype="int32")
    x = keras.layers.Embedding(WORDS, 8)(ids)
    x = keras.layers.Flatten()(keras.layers.MultiHeadAttention(2, 4)(x, x))
    model = learning.from_keras(
        keras.Model(ids, keras.layers.Dense(CLASSES)(x)),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    one_round_of(model, random_clients(np.random.default_rng(0), has_embedding=True), batch=4)
    assert variants == BOTH


class Filling(nn.Module):
    def forward(self, x):
        return x.masked_fill(x < 0, x.mean())


@pytest.mark.filterwarnings("ignore:What is reported as 'loss' depends on how the rows")
@pytest.mark.parametrize("layer", [nn.Mish(), Filling()], ids=repr)
def test_ops_that_pytorch_cannot_batch_itself_go_in_groups_quietly(layer, variants, capfd):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(CONTEXT, 6), layer, nn.Linear(6, CLASSES))
    model = learning.from_torch(module, loss=nn.functional.cross_entropy)
    one_round_of(model, random_clients(np.random.default_rng(0), False), 4, "torch")
    assert variants == BOTH
    assert "performance drop" not in capfd.readouterr().err


def test_squares_and_other_powers(variants):
    def loss(weights, x):
        y = tf.sigmoid(x @ weights)
        return tf.reduce_mean((y - 1) ** 2 + y**3 + y ** np.float32([2, 1, 2, 2]))

    chance = np.random.default_rng(0)
    model = learning.from_function(loss, chance.standard_normal((CONTEXT, 4), np.float32))
    one_round_of(model, [x for x, _ in random_clients(chance, has_embedding=False)], batch=4)
    assert variants == BOTH


def test_rows_are_added_to_a_table_that_is_formed_in_a_group(variants):
    def loss(table, ids):
        return nn.functional.embedding(ids, table.weight.tanh()).square().mean()

    torch.manual_seed(0)
    model = learning.from_torch(nn.Embedding(WORDS, 128), batch_loss=loss)
    clients = random_clients(np.random.default_rng(0), has_embedding=True)
    one_round_of(model, [np.int64(ids) for ids, _ in clients], 4, "torch")
    assert variants == {"groups"}
