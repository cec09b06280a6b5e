"""Algorithms, optimizers, aggregators, data and runtimes, with a PyTorch module."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812
from torch.utils.checkpoint import checkpoint

import fedra as fd
from fedra import aggregators, learning
from fedra.errors import DataError, InvalidValueError, RefusedError, TypeCheckError
from tests.learning.torch.architectures import ARCHITECTURES, Forward, classify, features, mlp
from tests.learning.torch.plain_loop import assert_same_weights, batches_of, plain_round
from tests.support.workers import forked_workers

SGD = functools.partial(torch.optim.SGD, lr=0.1)


def fit(process, clients, rounds=1, **options):
    data = fd.ClientData(clients) if isinstance(clients, list) else clients
    settings = {"batch_size": 4, "shuffle": False, "progress": False, **options}
    return learning.fit(process, data, rounds=rounds, **settings)


def trained(process, clients, rounds=1, **options):
    return process.weights(fit(process, clients, rounds, **options).state)


def fed_avg(module, **options):
    options = {"client_optimizer": learning.sgd(0.1), **options}
    return learning.fed_avg(module, loss=F.cross_entropy, **options)


@pytest.fixture(scope="module")
def case():
    """One model for many tests, so that it is captured once."""
    module, clients = ARCHITECTURES["mlp"].build()
    return module, learning.from_torch(module, loss=F.cross_entropy), clients


def by_plain_loop(module, clients, rounds=1, make_optimizer=SGD, batch_loss=classify):
    expected = copy.deepcopy(module)
    for _ in range(rounds):
        plain_round(expected, clients, batch_loss, make_optimizer, 4)
    return expected


OPTIMIZERS = {
    "AdamW": lambda own: torch.optim.AdamW(own, lr=1e-2, amsgrad=True, foreach=True),
    "groups": lambda own: torch.optim.SGD(
        [{"params": own[:1], "weight_decay": 0.1}, {"params": own[1:3], "lr": 0.3}], 0.1, 0.9
    ),
    "dampening": lambda own: torch.optim.SGD(own, 0.1, momentum=0.9, dampening=0.5),
    "RMSprop": lambda own: torch.optim.RMSprop(own, momentum=0.5, centered=True),
    "Adagrad": lambda own: torch.optim.Adagrad(own, lr_decay=0.1, initial_accumulator_value=0.1),
    "NAdam": torch.optim.NAdam,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_pytorchs_own_optimizers_step_as_they_do_in_a_plain_loop(name, case):
    module, model, clients = case
    process = learning.fed_avg(model, client_optimizer=OPTIMIZERS[name])
    assert_same_weights(
        trained(process, clients), by_plain_loop(module, clients, 1, OPTIMIZERS[name])
    )


def test_one_at_the_server_keeps_its_state_across_a_checkpoint(case, tmp_path):
    module, model, clients = case
    make, expected = functools.partial(torch.optim.Adam, lr=0.01), copy.deepcopy(module)
    server = make(expected.parameters())
    for _ in range(3):
        means = by_plain_loop(expected, clients).parameters()
        for weight, mean in zip(expected.parameters(), means, strict=True):
            weight.grad = (weight - mean).detach()
        server.step()
    process = learning.fed_avg(model, client_optimizer=learning.sgd(0.1), server_optimizer=make)
    fit(process, clients, 2, checkpoint_dir=tmp_path)
    assert_same_weights(trained(process, clients, 3, checkpoint_dir=tmp_path), expected, 1e-4)


class Counting(torch.optim.SGD):
    def step(self):
        self.steps = getattr(self, "steps", 0) + 1
        super().step()


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda module: lambda _: SGD(module.parameters()), "from the function's argument"),
        (lambda module: SGD(module.parameters()), "lambda parameters: torch.optim.AdamW"),
        (lambda _: functools.partial(Counting, lr=0.1), "keeps state in Python numbers"),
    ],
)
def test_an_optimizer_that_would_step_wrongly_is_refused(make, fix, case):
    with pytest.raises(TypeError, match=fix):
        learning.fed_avg(case[1], client_optimizer=make(case[0]))


class ClampedSgd(learning.Optimizer):
    def step(self, weight, gradient, slots, rate, count):
        return weight - rate * gradient.clamp(-0.05, 0.05), ()


def test_a_subclass_and_a_penalty_may_be_pytorch_code(case):
    module, model, clients = case

    def update(trainer, weights, state, data, seed):
        pull = lambda own: (own[0] - weights.trainable[0]).pow(2).sum()  # noqa: E731
        return trainer.train(weights, data, seed, penalty=pull)

    def penalized(local, batch):
        return classify(local, batch) + (local[0].weight - module[0].weight.detach()).pow(2).sum()

    def clamping(own):
        for weight in own:
            weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
        return SGD(own)

    process = learning.Process(model, update, client_optimizer=ClampedSgd(0.1))
    expected = by_plain_loop(module, clients, 1, clamping, penalized)
    assert_same_weights(trained(process, clients), expected)


def test_fed_prox(case):
    module, model, clients = case

    def pulled(local, batch):
        pairs = zip(local.parameters(), module.parameters(), strict=True)
        return classify(local, batch) + 0.25 * sum(
            (a - b.detach()).square().sum() for a, b in pairs
        )

    process = learning.fed_prox(model, client_optimizer=learning.sgd(0.1), mu=0.5)
    assert_same_weights(trained(process, clients), by_plain_loop(module, clients, 1, SGD, pulled))


def test_fed_sgd_is_one_step_on_the_pooled_rows(case):
    module, model, clients = case
    expected = copy.deepcopy(module)
    classify(expected, tuple(map(torch.cat, zip(*clients, strict=True)))).backward()
    SGD(expected.parameters()).step()
    process = learning.fed_sgd(model, server_optimizer=learning.sgd(0.1))
    assert_same_weights(trained(process, clients), expected)


def test_scaffold_corrects_the_second_round_by_the_first(case):
    module, model, clients = case
    clients = [tuple(column[:4] for column in rows) for rows in clients]
    # With one step for each client, the corrections cancel, so that it is federated averaging.
    process = learning.scaffold(model, client_learning_rate=0.1, population=3)
    state = fit(process, clients, 2).state
    assert_same_weights(process.weights(state), by_plain_loop(module, clients, 2))
    after_one = by_plain_loop(module, clients)
    (gradient,) = torch.autograd.grad(classify(after_one, clients[1]), after_one[0].weight)
    np.testing.assert_allclose(state.clients[1][0], gradient, atol=1e-5)


def changes_of(module, clients):
    """Each client's change of the weights, as one row."""
    flat = lambda own: nn.utils.parameters_to_vector(own.parameters()).detach()  # noqa: E731
    return torch.stack([flat(by_plain_loop(module, [rows])) - flat(module) for rows in clients])


def clipped(changes, norm):
    return changes * (norm / changes.norm(dim=1, keepdim=True)).clamp(max=1)


WEIGHTS = torch.tensor([9.0, 6.0, 4.0]) / 19
AGGREGATORS = {
    "clipping": (
        lambda: aggregators.adaptive_clipping(initial_norm=0.1),
        lambda x: WEIGHTS @ clipped(x, 0.1),
    ),
    "median": (aggregators.median, lambda x: x.median(0).values),
    "quantized": (
        lambda: aggregators.drop_non_finite(aggregators.quantized(16)),
        lambda x: WEIGHTS @ x,
    ),
    "secure": (lambda: aggregators.secure_mean(0.1), lambda x: WEIGHTS @ clipped(x, 0.1)),
    "private": (
        lambda: aggregators.differentially_private(
            noise_multiplier=1e-5, clip_norm=0.1, population=3, inner=aggregators.secure_mean(1)
        ),
        lambda x: clipped(x, 0.1).mean(0),
    ),
}


@pytest.mark.parametrize("where", ["device", "workers"])
@pytest.mark.parametrize("name", AGGREGATORS)
def test_aggregators(name, where, case, addresses):
    (module, model, clients), (make, combine) = case, AGGREGATORS[name]
    process = learning.fed_avg(model, client_optimizer=learning.sgd(0.1), aggregator=make())
    with fd.local(backends="torch:zero_copy=false") if where == "device" else fd.connect(addresses):
        found = trained(process, clients)
    change = torch.cat([(found[key] - old).flatten() for key, old in module.state_dict().items()])
    torch.testing.assert_close(change, combine(changes_of(module, clients)), rtol=0, atol=1e-5)


def test_approved_training_on_held_data(case, tmp_path):
    module, _, clients = case
    process = fed_avg(module, metrics=["accuracy"])
    files = [tmp_path / "east.npz", tmp_path / "west.npz"]
    for file, ids in zip(files, ([0, 1], [2]), strict=True):
        x, y = map(torch.cat, zip(*(clients[id_] for id_ in ids), strict=True))
        np.savez(
            file, x=x.double(), y=y.int(), id=np.repeat(ids, [len(clients[n][1]) for n in ids])
        )
    approved = process.save(tmp_path, "{<x=float32[?,6],y=int32[?]>*}@CLIENTS")
    arguments = [f"--approve={path}" for path in approved]
    with (
        forked_workers(2, data={"rows": files}, client_column="id", arguments=arguments) as sites,
        fd.connect(sites),
    ):
        data = fd.held("rows").select(x="x", y="y")
        history = fit(process, data, 2, validation_data=data)
        with pytest.raises(RefusedError, match="not approved"):
            fit(fed_avg(module), data)
    expected = by_plain_loop(module, clients, 2)
    assert_same_weights(process.weights(history.state), expected)
    x, y = map(torch.cat, zip(*clients, strict=True))
    assert history["val_accuracy"][-1] == pytest.approx(
        (expected(x).argmax(1) == y).sum().item() / 19
    )


def test_many_small_clients_in_lockstep_equal_a_plain_loop(case):
    module, model, _ = case
    torch.manual_seed(1)
    clients = [features(6)(rows) for rows in [5, 8, 3] * 20 + [7]]
    process = learning.fed_avg(model, client_optimizer=learning.sgd(0.1, momentum=0.5))
    make = functools.partial(SGD, momentum=0.5)
    assert_same_weights(trained(process, clients), by_plain_loop(module, clients, 1, make))
    clients[31][1][2] = 3
    with pytest.raises(InvalidValueError, match=r"client 31.*label is out of range"):
        fit(process, clients)


def masks_of(module):
    """With this loss, a client's change is the sum of the masks of its two batches."""
    process = learning.Process(
        learning.from_torch(module, batch_loss=lambda own, x: -own(x).sum(1).mean()),
        lambda trainer, weights, _, data, seed: (
            update := trainer.train(weights, data, seed)
        ).replace(state=update.change[0]),
        client_optimizer=learning.sgd(0.5),
        client_state=lambda weights: weights.trainable[0],
    )

    def masks(count, seed):
        data = [torch.ones(2, 400)] * count
        state = fit(process, data, seed=seed, batch_size=1).state
        return np.stack([state.clients[id_] for id_ in range(count)])

    return masks


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_follows_the_seed_the_client_and_the_batch(is_checkpointed):
    def forward(self, x):
        dropped = lambda weight: self.dropout(x * weight)  # noqa: E731
        return (
            checkpoint(dropped, self.weight, use_reentrant=False)
            if is_checkpointed
            else dropped(self.weight)
        )

    module = Forward(forward, dropout=nn.Dropout(), weight=nn.Parameter(torch.zeros(400)))
    masks = masks_of(module)
    in_lockstep = masks(40, seed=1)
    # Two batches that drew alike would give only 0 and 2.
    assert np.bincount(in_lockstep.astype(int).ravel()) / 16_000 == pytest.approx(
        [0.25, 0.5, 0.25], abs=0.02
    )
    assert len(np.unique(in_lockstep, axis=0)) == 40
    np.testing.assert_array_equal(masks(3, seed=1), in_lockstep[:3])
    assert (masks(3, seed=2) != in_lockstep[:3]).mean() > 0.5


def test_dropout_between_recurrent_layers_is_kept_in_training_only():
    layer = nn.LSTM(6, 3, 2, dropout=0.5, batch_first=True)
    process = fed_avg(Forward(lambda self, x: self.layer(x)[0][:, -1], layer=layer))
    rows = features(2, 6)(4)
    losses = [fit(process, [rows], seed=seed)["loss"][0] for seed in (0, 1, 0)]
    assert losses[0] == losses[2] != losses[1]
    expected = F.cross_entropy(layer.eval()(rows[0])[0][:, -1], rows[1]).item()
    scores = process.evaluate(process.initialize(), fd.ClientData([rows]).batch(4))
    assert scores["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_submodule_in_evaluation_mode_stays_so():
    module = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3).eval())
    clients = [features(6)(5)]
    assert_same_weights(trained(fed_avg(module), clients), by_plain_loop(module, clients))


def test_a_batch_that_pytorch_fails_on_fails_with_its_words():
    process = fed_avg(nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)))
    with pytest.raises(InvalidValueError, match=r"client 1.*has 1 row.*more than 1 value per"):
        fit(process, [features(6)(4), features(6)(5)])


def counting(self, x):
    self.calls += 1
    return self.head(x) * (self.calls < 100)


def remembering(self, x):
    output = self.head(x) + self.last
    self.last = output.detach().mean(0)
    return output


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: Forward(counting, head=mlp(), calls=0), r"changes Forward\.calls in each call"),
        (lambda: Forward(remembering, head=mlp(), last=0), "stored in an earlier call"),
        (
            lambda: (other := mlp()) and Forward(lambda _, x: other(x), head=mlp()),
            "does not depend",
        ),
        (lambda: (own := mlp()) and Forward(lambda self, x: own(x), head=own), "original module"),
        (lambda: nn.LazyLinear(3), "Call the module on a batch first"),
        (lambda: nn.Linear(6, 3, device="meta"), "meta device"),
    ],
)
def test_a_module_that_would_train_wrongly_is_refused(make, fix):
    with pytest.raises(TypeCheckError, match=fix):
        fit(fed_avg(make()), [features(6)(4)])


class Examples(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows[1])

    def __getitem__(self, index):
        return self.rows[0][index].requires_grad_(), int(self.rows[1][index])


def test_each_client_may_be_a_dataset(case):
    module, model, clients = case
    datasets = [
        Examples(clients[0]),
        torch.utils.data.TensorDataset(*clients[1]),
        torch.utils.data.Subset(Examples(clients[2]), range(4)),
    ]
    process = learning.fed_avg(model, client_optimizer=learning.sgd(0.1))
    assert_same_weights(trained(process, datasets), by_plain_loop(module, clients))
    with pytest.raises(DataError, match=r"pass its \.dataset"):
        fd.ClientData([torch.utils.data.DataLoader(datasets[0])])


def test_metrics_are_those_of_the_pooled_rows():
    torch.manual_seed(0)
    module, clients = nn.Linear(6, 1), [(torch.randn(n, 6), torch.randn(n)) for n in (9, 2)]
    signs = lambda output, y: ((output[:, 0] > 0) == (y > 0)).float().mean()  # noqa: E731
    loss = lambda output, y: F.mse_loss(output[:, 0], y)  # noqa: E731
    evaluate = learning.fed_eval(module, loss=loss, metrics={"mae": "mae", "signs": signs})
    scores = evaluate(module.state_dict(), fd.ClientData(clients).batch(4))
    ((x, y),) = batches_of(tuple(map(torch.cat, zip(*clients, strict=True))), 11)
    expected = [loss(module(x), y), F.l1_loss(module(x)[:, 0], y), signs(module(x), y)]
    found = [scores[name] for name in ("loss", "mae", "signs")]
    assert found == pytest.approx([each.item() for each in expected], rel=1e-5)


@pytest.mark.parametrize(("frozen", "most_rows"), [(1, 12), (2**25, 3)])
def test_the_metrics_of_a_large_model_are_tried_on_few_rows(frozen, most_rows):
    module, rows = nn.Linear(2, 1), []
    module.register_buffer("table", torch.zeros(frozen, dtype=torch.uint8))

    def batch_loss(module, x):
        rows.append(x.shape[0])
        return module(x).mean()

    model = learning.from_torch(module, batch_loss=batch_loss)
    process = learning.fed_avg(model, client_optimizer=learning.sgd(0.1))
    process.initialize(fd.ClientData([torch.zeros(4, 2)]).batch(2))
    assert max(rows) == most_rows
