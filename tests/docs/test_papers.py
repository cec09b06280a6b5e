"""Each algorithm in `examples/papers` against a plain loop that is written from its paper."""

import copy
import importlib
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import fedra as fd
from tests.learning import alike
from tests.learning.alike import (
    BATCH,
    CLIENTS,
    assert_close,
    batches_of,
    combined,
    descended,
    gradients_of,
    loss_of,
    mean_of,
    start,
)
from tests.support.workers import forked_workers

PAPERS = Path(__file__).parents[2] / "examples" / "papers"
ROUNDS, RATE = 3, 0.1


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(PAPERS)


@pytest.fixture(scope="module")
def two_sites(tmp_path_factory):
    """Workers with the default policy, which each hold two of the clients."""
    files = [tmp_path_factory.mktemp("papers") / "rows.npz" for _ in range(2)]
    for site, file in enumerate(files):
        own = CLIENTS[2 * site : 2 * site + 2]
        x, y = map(np.concatenate, zip(*own, strict=True))
        np.savez(file, x=x, y=y, id=np.repeat([2 * site, 2 * site + 1], [len(y) for _, y in own]))
    with forked_workers(2, data={"rows": files}, client_column="id") as addresses:
        yield addresses


@pytest.fixture
def data(request):
    if request.param == "here":
        yield fd.ClientData(CLIENTS)
        return
    with fd.connect(request.getfixturevalue("two_sites")):
        yield fd.held("rows").select("x", "y")


def anywhere(*others):
    """Runs with PyTorch here and on workers, and with some other frameworks here."""
    cases = [("torch", "here"), ("torch", "held"), *((other, "here") for other in others)]
    return pytest.mark.parametrize(("framework", "data"), cases, indirect=["data"])


def trained(process, data, **options):
    options = {"rounds": ROUNDS, "batch_size": BATCH, "shuffle": False, **options}
    return fd.learning.fit(process, data, progress=False, **options)


def algorithm_of(name):
    return importlib.import_module(name).algorithm


def whole(client):
    return batches_of(client, 99)[0]


def mean_loss(models):
    pairs = zip(models, CLIENTS, strict=True)
    return np.average(
        [loss_of(w, whole(c)) for w, c in pairs], weights=[len(y) for _, y in CLIENTS]
    )


@anywhere("keras", "jax")
def test_fedper(framework, data):
    base, heads = start()[:2], [start()[2:]] * len(CLIENTS)
    for _ in range(ROUNDS):
        own = [
            descended(base + h, batches_of(c), RATE) for h, c in zip(heads, CLIENTS, strict=True)
        ]
        base, heads = mean_of(own)[:2], [weights[2:] for weights in own]
    model, listed = alike.FRAMEWORKS[framework]()
    process = algorithm_of("fedper")(model)
    history = trained(process, data, validation_data=data)
    assert_close(listed(process.weights(history.state)), base + start()[2:])
    assert history["val_loss"][-1] == pytest.approx(mean_loss([base + h for h in heads]), rel=1e-5)
    assert history["bytes_from_client"][0] == history["bytes_to_client"][0] == 4 * (4 * 5 + 5)
    if isinstance(data, fd.ClientData):
        assert_close(listed(process.weights(history.state, client=2)), base + heads[2])


@anywhere()
def test_fedbn(framework, data):
    module = alike.module()
    module.body.insert(1, torch.nn.BatchNorm1d(5))
    models = [copy.deepcopy(module).double() for _ in CLIENTS]
    for _ in range(ROUNDS):
        for model, client in zip(models, CLIENTS, strict=True):
            optimizer = torch.optim.SGD(model.parameters(), RATE)
            for x, y in batches_of(client):
                optimizer.zero_grad()
                functional.cross_entropy(model(x), y).backward()
                optimizer.step()
        states = [model.state_dict() for model in models]
        names = [name for name in states[0] if not name.startswith("body.1.")]
        shared = {name: torch.stack([own[name] for own in states]).mean(0) for name in names}
        for model in models:
            model.load_state_dict(shared, strict=False)
    losses = [
        functional.cross_entropy(model.eval()(x), y, reduction="sum").item()
        for model, (x, y) in zip(models, map(whole, CLIENTS), strict=True)
    ]
    model = fd.learning.from_torch(module, loss=functional.cross_entropy)
    process = algorithm_of("fedbn")(model, module)
    history = trained(process, data, validation_data=data)
    weights = process.weights(history.state)
    assert_close([weights[name] for name in shared], shared.values())
    assert weights["body.1.running_mean"].tolist() == [0] * 5
    assert history["val_loss"][-1] == pytest.approx(sum(losses) / 47, rel=1e-5)


@anywhere("keras")
@pytest.mark.parametrize("local_steps", [None, 3])
def test_fednova(framework, data, local_steps):
    weights, shares = start(), np.array([len(y) for _, y in CLIENTS]) / 47
    batches = [(batches_of(client) * (local_steps or 1))[:local_steps] for client in CLIENTS]
    steps = np.array(list(map(len, batches)))
    for _ in range(ROUNDS):
        ends = [descended(weights, own, RATE) for own in batches]
        gradients = [
            combined([1 / (RATE * n), -1 / (RATE * n)], [weights, end])
            for n, end in zip(steps, ends, strict=True)
        ]
        weights = combined([1, -RATE * (shares @ steps)], [weights, combined(shares, gradients)])
    model, listed = alike.FRAMEWORKS[framework]()
    process = algorithm_of("fednova")(model)
    history = trained(process, data, local_steps=local_steps)
    assert_close(listed(process.weights(history.state)), weights)
    assert history["steps"] == pytest.approx([shares @ steps] * ROUNDS)


@anywhere("jax")
def test_per_fedavg(framework, data):
    alpha, beta, delta, weights = 0.05, 0.1, 0.01, start()
    full = [[batch for batch in batches_of(client) if len(batch[1]) == BATCH] for client in CLIENTS]

    def step(w, x, y):
        first, second, third = ((x[at::3], y[at::3]) for at in range(3))
        outer = gradients_of(descended(w, [first], alpha), second)
        _, product = torch.autograd.functional.hvp(
            lambda *own: loss_of(own, third), tuple(w), outer
        )
        return combined([1, -beta, beta * alpha], [w, outer, product])

    def adapted_loss(batches):
        adapted = descended(weights, batches[:1], alpha)
        return sum(loss_of(adapted, batch).item() for batch in batches)

    expected = sum(map(adapted_loss, full)) / sum(map(len, full))
    for _ in range(ROUNDS):
        ends = [weights] * len(full)
        for client, batches in enumerate(full):
            for batch in batches:
                ends[client] = step(ends[client], *batch)
        weights = mean_of(ends, [1] * len(ends))
    model, listed = alike.FRAMEWORKS[framework]()
    process = algorithm_of("per_fedavg")(model, alpha, beta, delta)
    history = trained(process, data, drop_remainder=True)
    assert_close(listed(process.weights(history.state)), weights)
    assert history["adapted_loss"][0] == pytest.approx(expected, rel=1e-5)


@anywhere()
def test_moon(framework, data):
    weights, previous = start(), [start()] * len(CLIENTS)

    def loss_beside(*others):
        def loss(own, batch):
            z, *zs = (torch.tanh(batch[0] @ w[0] + w[1]) for w in (own, *others))
            positive, negative = (torch.exp(torch.cosine_similarity(z, x) / 0.5) for x in zs)
            return loss_of(own, batch) - 5 * torch.log(positive / (positive + negative)).mean()

        return loss

    for _ in range(ROUNDS):
        pairs = zip(previous, map(batches_of, CLIENTS), strict=True)
        previous = [
            descended(weights, rows, RATE, loss_beside(weights, own)) for own, rows in pairs
        ]
        weights = mean_of(previous)
    process = algorithm_of("moon")(alike.module(), mu=5)
    assert_close(alike.listed_from_torch(process.weights(trained(process, data).state)), weights)


@anywhere("tensorflow")
def test_q_fedavg(framework, data):
    q, lipschitz, weights = 2, 1 / RATE, start()
    for _ in range(ROUNDS):
        deltas, total = [], 0
        for client in CLIENTS:
            loss = loss_of(weights, whole(client))
            end = descended(weights, batches_of(client), RATE)
            gradient = combined([lipschitz, -lipschitz], [weights, end])
            deltas.append(combined([loss**q], [gradient]))
            squared_norm = sum(x.square().sum() for x in gradient)
            total += q * loss ** (q - 1) * squared_norm + lipschitz * loss**q
        weights = combined([1, *[-1 / total] * len(deltas)], [weights, *deltas])
    model, listed = alike.FRAMEWORKS[framework]()
    process = algorithm_of("q_fedavg")(model, q)
    assert_close(listed(process.weights(trained(process, data).state)), weights)


@anywhere("keras")
def test_ifca(framework, data):
    process = algorithm_of("ifca")(alike.FRAMEWORKS[framework]().model, clusters=3)

    def models_in(state):
        models = zip(*state.shared, strict=True)
        return [
            [torch.tensor(x.T if framework == "torch" else x).double() for x in own]
            for own in models
        ]

    models, chosen = models_in(process.initialize()), set()
    for _ in range(ROUNDS):
        members = [[] for _ in models]
        for client in CLIENTS:
            best = int(np.argmin([loss_of(model, whole(client)) for model in models]))
            members[best].append(descended(models[best], batches_of(client), RATE))
            chosen.add(best)
        pairs = zip(members, models, strict=True)
        models = [mean_of(own, [1] * len(own)) if own else model for own, model in pairs]
    assert len(chosen) > 1
    for found, expected in zip(models_in(trained(process, data).state), models, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize(
    "name",
    ["fedper.py", "fedbn.py", "fednova.py", "per_fedavg.py", "moon.py", "q_fedavg.py", "ifca.py"],
)
def test_each_learns_the_digits(name, capsys):
    runpy.run_path(str(PAPERS / name), run_name="__main__")
    assert int(re.search(r"(\d+)% at the mean client", capsys.readouterr().out)[1]) >= 85


@pytest.mark.parametrize(
    ("name", "right", "wrong", "complaint", "line"),
    [
        ("fedper", 'head="head"', 'head="haed"', "matches no weight.*head.weight", None),
        ("fednova", "change=change, extras=", "change=change, extra=", "has no extra", "extra="),
        ("fednova", '{"change": tuple', '{"changes": tuple', "any of change", "def server_update"),
        ("fednova", "steps * x for", "steps * x[0] for", r"change\[0\] should be", "def server_"),
        (
            "q_fedavg",
            "evaluate(weights, data)",
            "evaluate(data, weights)",
            "needs weights",
            "evalu",
        ),
        ("q_fedavg", "weight=weight", "weight=update.change", "should be a number", "def client_"),
        ("q_fedavg", "weight=weight", "weight=loss**q", "only routes values", "update.replace"),
        ("moon", "trainable, outputs,", "trainable, output,", "parameter 'output'", "def contrast"),
        ("moon", "[0].mean()", "[0]", "must give a scalar", "def contrast"),
        ("moon", "state=update.weights", "state=update.change", "state should be", "def client_"),
        ("per_fedavg", "steps=1", "steps=1.5", "whole number", "steps=1.5"),
        ("per_fedavg", "return outer -", "outer -", "return gradients", "def meta_gradient"),
        (
            "ifca",
            "train(cluster(number)",
            "train(pick(trainer.shared, number)",
            "Weights",
            "train(",
        ),
    ],
)
def test_a_mistake_is_told_at_its_line(name, right, wrong, complaint, line, tmp_path):
    source = (PAPERS / f"{name}.py").read_text()
    assert source.count(right) == 1
    (file := tmp_path / "mistaken.py").write_text(source.replace(right, wrong))
    with pytest.raises(fd.errors.TypeCheckError, match=complaint) as caught:
        runpy.run_path(str(file), run_name="__main__")
    place = str(caught.value).splitlines()[-1]
    assert line is None or (str(file) in place and line in place)
