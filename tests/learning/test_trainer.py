"""What a client update can ask of its trainer, in each framework, against plain loops."""

import itertools

import jax
import keras
import numpy as np
import optax
import pytest
import tensorflow as tf
import torch
from torch import nn
from torch.nn import functional

import fedra as fd
from fedra import learning
from fedra.errors import ExecutionError, TypeCheckError
from tests.learning import alike
from tests.learning.alike import (
    CLIENTS,
    DATA,
    after_a_round,
    assert_close,
    batches_of,
    combined,
    descended,
    gradients_of,
    loss_of,
    mean_of,
    scores_of,
    start,
)
from tests.learning.torch.plain_loop import assert_same_weights, plain_round

each_framework = pytest.mark.parametrize("framework", alike.FRAMEWORKS)


def process_of(model, update, **parts):
    return learning.Process(model, update, **{"client_optimizer": learning.sgd(0.1), **parts})


@each_framework
def test_steps_optimizer_only_and_evaluate(framework):
    """The head trains for five steps, going round the batches, and then the body for one epoch."""

    def update(trainer, weights, state, data, seed):
        slow = learning.sgd(trainer.learning_rate / 2, momentum=0.5)
        head = trainer.train(weights, data, seed, steps=5, optimizer=slow, only="head")
        body = trainer.train(head.weights, data, seed, only=lambda name: "body" in name)
        scores = trainer.evaluate(head.weights, data)
        change = body.weights.trainable - weights.trainable
        return body.replace(
            change=change, metrics={"between": scores["loss"], "n": scores["examples"]}
        )

    ends, losses = [], []
    for client in CLIENTS:
        weights, velocity = start(), [0, 0]
        for batch in itertools.islice(itertools.cycle(batches_of(client)), 5):
            velocity = [
                0.5 * v + g for v, g in zip(velocity, gradients_of(weights, batch)[2:], strict=True)
            ]
            weights[2:] = combined([1, -0.05], [weights[2:], velocity])
        losses.append(loss_of(weights, batches_of(client, 99)[0]).item())
        for batch in batches_of(client):
            weights[:2] = descended(weights, [batch], 0.1)[:2]
        ends.append(weights)
    model, listed = alike.FRAMEWORKS[framework]()
    with_an_empty_client = fd.ClientData([*CLIENTS, (np.zeros((0, 4), "f"), np.zeros(0, int))])
    process = process_of(model, update)
    with fd.local().with_options() as runtime, runtime.reports() as reports:
        found, metrics = after_a_round(process, with_an_empty_client.batch(6))
    assert_close(listed(found), mean_of(ends))
    assert {stage.path for stage in reports[0].stages if stage.clients} == {"fused"}
    rows = [len(y) for _, y in CLIENTS]
    assert metrics["between"] == pytest.approx(np.average(losses, weights=rows), rel=1e-5)
    assert metrics["n"] == pytest.approx(np.average(rows, weights=rows))


def test_each_client_may_take_its_own_number_of_steps_on_the_general_path():
    count = fd.array_computation(lambda examples: examples // 4)

    def update(trainer, weights, state, data, seed):
        return trainer.train(
            weights, data, seed, steps=count(trainer.evaluate(weights, data)["examples"])
        )

    batches = [
        list(itertools.islice(itertools.cycle(batches_of(c)), len(c[1]) // 4)) for c in CLIENTS
    ]
    expected = mean_of([descended(start(), own, 0.1) for own in batches])
    with fd.local(backends=["torch:fuse=false", "numpy"]):
        found, _ = after_a_round(process_of(alike.in_torch().model, update))
    assert_close(alike.listed_from_torch(found), expected)


@each_framework
def test_a_penalty_sees_the_batch_and_the_outputs_of_two_models(framework):
    def penalty(trainable, batch, outputs, references):
        xp = outputs.__array_namespace__()
        gaps = xp.sum(xp.square(outputs - references[0]), axis=1)
        return xp.mean(gaps * xp.abs(batch[0][:, 0])) + 0.1 * xp.sum(trainable[1] ** 2)

    def update(trainer, weights, state, data, seed):
        halved = learning.Weights(weights.trainable * 0.5, weights.non_trainable)
        return trainer.train(weights, data, seed, penalty=penalty, references=[halved])

    def loss(weights, batch):
        gaps = scores_of(weights, batch[0]) - scores_of([x / 2 for x in start()], batch[0])
        term = (gaps.square().sum(1) * batch[0][:, 0].abs()).mean() + 0.1 * weights[
            1
        ].square().sum()
        return loss_of(weights, batch) + term

    model, listed = alike.FRAMEWORKS[framework]()
    expected = mean_of([descended(start(), batches_of(c), 0.1, loss) for c in CLIENTS])
    assert_close(listed(after_a_round(process_of(model, update))[0]), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.optimizers.SGD(0.1, momentum=0.5, clipnorm=0.1, weight_decay=0.3),
        lambda: keras.optimizers.Adagrad(0.1, clipvalue=0.05),
        lambda: keras.optimizers.AdamW(0.01, weight_decay=2.0, global_clipnorm=0.2),
    ],
)
def test_keras_optimizers_with_decay_and_clipping_step_as_in_keras(make):
    def sparing_biases():
        optimizer = make()
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        return optimizer

    model, optimizer = alike.keras_model(), sparing_biases()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    process = learning.fed_avg(model, loss=loss, client_optimizer=sparing_biases())
    found, _ = after_a_round(process, DATA.subset([2]))
    for batch in batches_of(CLIENTS[2]):
        gradients = gradients_of([torch.tensor(x).double() for x in model.get_weights()], batch)
        optimizer.apply(
            [tf.constant(x.float().numpy()) for x in gradients], model.trainable_weights
        )
    assert_close(found, model.get_weights())


@pytest.mark.parametrize(
    ("framework", "adamw"),
    [
        ("keras", learning.adamw(0.01, weight_decay=0.5, epsilon=1e-12)),
        ("torch", lambda own: torch.optim.AdamW(own, 0.01, weight_decay=0.5, eps=1e-12)),
        ("jax", optax.adamw(0.01, weight_decay=0.5, eps=1e-12)),
    ],
)
def test_transforms_go_before_any_optimizer_and_see_only_the_weights_that_train(framework, adamw):
    def pulled(gradients, weights):
        return tuple(g + 0.1 * w for g, w in zip(gradients, weights, strict=True))

    weights = start()
    optimizer = torch.optim.AdamW(weights[2:], 0.01, weight_decay=0.5, eps=1e-12)
    for batch in batches_of(CLIENTS[2]):
        for weight, gradient in zip(weights[2:], gradients_of(weights, batch)[2:], strict=True):
            weight.grad = gradient
        nn.utils.clip_grad_norm_(weights[2:], 0.2)
        for weight in weights[2:]:
            weight.grad += 0.1 * weight
        optimizer.step()
    model, listed = alike.FRAMEWORKS[framework]()
    process = process_of(
        model,
        lambda trainer, weights, _, data, seed: trainer.train(weights, data, seed, only="head"),
        client_optimizer=learning.chain(learning.clip_by_norm(0.2), pulled, adamw),
    )
    assert_close(listed(after_a_round(process, DATA.subset([2]))[0]), weights)


def test_weights_have_the_names_that_their_frameworks_give():
    names = {key: make().model.names.trainable for key, make in alike.FRAMEWORKS.items()}
    assert names == {
        "torch": ("body.0.weight", "body.0.bias", "head.weight", "head.bias"),
        "keras": ("body/kernel", "body/bias", "head/kernel", "head/bias"),
        **dict.fromkeys(["jax", "tensorflow"], ("body/0", "body/1", "head/0", "head/1")),
    }


def test_local_weights_last_through_a_checkpoint_and_scaffold_tells_nothing_of_them(tmp_path):
    def fit(rounds, folder):
        process = learning.scaffold(
            alike.in_torch().model, client_learning_rate=0.1, population=4, local="*.bias"
        )
        options = {"batch_size": 6, "clients_per_round": 2, "progress": False}
        history = learning.fit(
            process, fd.ClientData(CLIENTS), rounds=rounds, checkpoint_dir=folder, **options
        )
        return history.state, [
            alike.listed_from_torch(process.weights(history.state, client=c)) for c in range(4)
        ]

    fit(2, tmp_path)
    (state, resumed), (_, straight) = fit(4, tmp_path), fit(4, None)
    for ours, theirs in zip(resumed, straight, strict=True):
        assert_close(ours, theirs, tolerance=0)
    assert [bool(x.any()) for x in state.shared] == [True, False, True, False]
    assert len({own[3].tobytes() for own in resumed}) > 2
    with pytest.raises(TypeCheckError, match=r"process\.evaluation"):
        learning.fed_eval(alike.in_torch().model)(state, DATA)


def test_spectral_normalization_trains_as_in_keras():
    dense = keras.layers.SpectralNormalization(keras.layers.Dense(5, "tanh"))
    model = keras.Sequential([keras.Input([4]), dense, keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", run_eagerly=True)
    found, _ = after_a_round(
        learning.fed_avg(model, client_optimizer=learning.sgd(0.1)), DATA.subset([2])
    )
    with pytest.raises(TypeCheckError, match="assigns to"):
        after_a_round(learning.fed_sgd(model, server_optimizer=learning.sgd(0.1)))
    for x, y in batches_of(CLIENTS[2]):
        model.train_on_batch(x.float().numpy(), y.numpy())
    assert_close(found, model.get_weights())


def test_modules_that_assign_to_their_parameters_train_as_in_pytorch():
    torch.manual_seed(0)
    head = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 3))
    module = nn.Sequential(nn.Embedding(9, 4, max_norm=1.0), nn.Flatten(), head)
    clients = [(torch.randint(7, (rows, 2)), torch.randint(3, (rows,))) for rows in (7, 10)]
    before = module[0].weight.clone()
    process = learning.fed_avg(
        module, loss=functional.cross_entropy, client_optimizer=learning.sgd(0.5)
    )
    found, _ = after_a_round(process, fd.ClientData(clients).batch(4))
    assert torch.equal(module[0].weight, before)

    def loss(module, batch):
        return functional.cross_entropy(module(batch[0]), batch[1])

    plain_round(module, clients, loss, lambda own: torch.optim.SGD(own, 0.5), 4)
    assert_same_weights(found, module)


def _counting_in_torch():
    def loss(scores, y):
        return learning.counted(functional.cross_entropy(scores, y, ignore_index=0), (y != 0).sum())

    def share(scores, y):
        return learning.counted((y == 1).sum() / (y != 0).sum(), (y != 0).sum())

    model = learning.from_torch(alike.module(), loss=loss, metrics={"share": share})
    return alike.Alike(model, alike.listed_from_torch)


def _counting_in(xp, make, one_hot, log_softmax, total):
    def loss(weights, batch):
        labels = one_hot(batch[1], 3)[:, 1:]
        scores = log_softmax(xp.tanh(batch[0] @ weights[0] + weights[1]) @ weights[2] + weights[3])
        count = total(labels)
        mean = -total(labels * scores[:, 1:]) / xp.maximum(count, 1)
        return learning.counted(mean, count), {
            "share": learning.counted(total(labels[:, 0]) / count, count)
        }

    return alike.Alike(make(loss, tuple(alike.START)), list)


@pytest.mark.parametrize(
    "make",
    [
        _counting_in_torch,
        lambda: _counting_in(
            jax.numpy, learning.from_jax, jax.nn.one_hot, jax.nn.log_softmax, jax.numpy.sum
        ),
        lambda: _counting_in(
            tf, learning.from_function, tf.one_hot, tf.nn.log_softmax, tf.reduce_sum
        ),
    ],
    ids=["torch", "jax", "tensorflow"],
)
def test_a_loss_with_its_own_count_is_a_mean_over_what_it_counts(make):
    """Rows of class 0 stand for padding, and one batch has nothing else."""
    clients = [*CLIENTS, (CLIENTS[0][0][:7], np.array([0] * 6 + [1]))]
    x, y = map(np.concatenate, zip(*clients, strict=True))
    (pooled,) = batches_of((x[y != 0], y[y != 0]), 99)
    model, listed = make()
    process = learning.fed_sgd(model, server_optimizer=learning.sgd(1.0))
    found, metrics = after_a_round(process, fd.ClientData(clients).batch(6))
    assert_close(listed(found), descended(start(), [pooled], 1.0))
    assert metrics["loss"] == pytest.approx(loss_of(start(), pooled).item(), rel=1e-5)
    assert metrics["share"] == pytest.approx((y == 1).sum() / (y != 0).sum())
    assert (metrics["examples"], metrics["non_finite_clients"]) == (len(y), 0)


@pytest.mark.parametrize("aggregator", [None, fd.aggregators.secure_mean(100)])
def test_what_is_not_finite_leaves_a_client_out_unless_it_is_only_a_metric(aggregator):
    unless = fd.array_computation(lambda examples, rows: examples / (examples - rows))

    def update(trainer, weights, state, data, seed):
        own = trainer.train(weights, data, seed)
        metrics = {
            "fine": unless(own.totals.examples, 6.0),
            "broken": unless(own.totals.examples, 9.0),
        }
        return own.replace(
            weight=2, extras={"x": unless(own.totals.examples, 6.0)}, metrics=metrics
        )

    def server_update(received):
        return {"metrics": {"extras": received.extras["x"], "weight": received.weight}}

    process = process_of(
        alike.in_torch().model, update, server_update=server_update, aggregator=aggregator
    )
    found, metrics = after_a_round(process)
    ends = [descended(start(), batches_of(CLIENTS[at]), 0.1) for at in (0, 2, 3)]
    assert_close(alike.listed_from_torch(found), mean_of(ends, [1, 1, 1]))
    values = [12 / 6, 20 / 14, 9 / 3]
    assert (metrics["non_finite_clients"], metrics["weight"]) == (1, 6)
    assert metrics["extras"] == pytest.approx(sum(values))
    assert metrics["fine"] == pytest.approx(np.average(values, weights=[12, 20, 9]))
    assert np.isnan(metrics["broken"])


@pytest.mark.parametrize(
    ("changes", "parts", "error", "complaint"),
    [
        ({"weight": -1.0}, {}, ExecutionError, "weight is negative"),
        ({"extras": 1.0}, {}, TypeCheckError, "Pass server_update"),
        ({"metrics": {"loss": 1.0}}, {}, fd.errors.MetricError, "loss"),
        (
            {"metrics": {"exact": 1.0}},
            {
                "aggregator": fd.aggregators.differentially_private(
                    noise_multiplier=1, clip_norm=1, population=4, sampling_rate=1
                )
            },
            TypeCheckError,
            "adds noise only to the change",
        ),
    ],
)
def test_an_update_that_would_mislead_is_refused(changes, parts, error, complaint):
    def update(trainer, weights, state, data, seed):
        return trainer.train(weights, data, seed).replace(**changes)

    with pytest.raises(error, match=complaint):
        after_a_round(process_of(alike.in_torch().model, update, **parts))


@pytest.mark.parametrize("parts", [{}, {"local": "head"}], ids=["plain", "local weights"])
def test_a_mistake_in_a_client_update_comes_out_as_it_is(parts):
    def update(trainer, weights, state, data, seed):
        return trainer.train(weights, data, seed, step=3)

    with pytest.raises(TypeError, match=r"^Trainer.train\(\) got an unexpected keyword") as caught:
        alike.after_a_round(process_of(alike.in_torch().model, update, **parts))
    assert "step=3" in str(caught.traceback[-1].statement)


def test_training_on_from_an_update_warns_if_its_first_change_is_lost():
    def update(trainer, weights, state, data, seed):
        first = trainer.train(weights, data, seed, only="head")
        return trainer.train(first.weights, data, seed, only="body")

    with pytest.warns(match="only the change of the last call"):
        alike.after_a_round(process_of(alike.in_torch().model, update))


def test_statistics_stay_as_they_were_when_no_client_has_weight():
    def update(trainer, weights, state, data, seed):
        return trainer.train(weights, data, seed).replace(weight=0)

    module = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 3))
    model = learning.from_torch(module, loss=torch.nn.functional.cross_entropy)
    weights, _ = alike.after_a_round(process_of(model, update))
    assert weights["0.running_var"].tolist() == [1] * 4
