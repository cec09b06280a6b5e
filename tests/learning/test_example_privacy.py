"""DP-SGD at each client, against Opacus."""

import numpy as np
import opacus
import pytest
import torch
from opacus.accountants import RDPAccountant
from opacus.optimizers import DPOptimizer
from scipy import stats
from torch.nn import functional

import fedra as fd
from fedra import learning
from fedra.errors import RefusedError, TypeCheckError
from tests.learning import alike
from tests.learning.alike import BATCH, CLIENTS, DATA, assert_close
from tests.support.workers import Worker

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:Optimal order")


def private(model, noise=1.0, clip=0.5, seed=None, rate=0.1):
    privacy = learning.dp_sgd(
        noise_multiplier=noise, clip_norm=clip, delta=1e-3, insecure_seed=seed
    )
    return learning.fed_avg(model, client_optimizer=learning.sgd(rate), example_privacy=privacy)


def steps_of(process, data, round_=0):
    """Each client's steps, as a round with an insecure seed draws them."""
    return list(process._as_trained_on(data, (0, round_)))


@pytest.mark.parametrize("framework", ["torch", "keras", "jax"])
def test_with_next_to_no_noise_the_steps_are_those_of_opacus(framework):
    model, listed = alike.FRAMEWORKS[framework]()
    process, data = private(model, noise=1e-9, seed=3), DATA.subset([2]).repeat(2)
    module = alike.module()
    wrapped = opacus.GradSampleModule(module)
    optimizer = DPOptimizer(
        torch.optim.SGD(module.parameters(), 0.1),
        noise_multiplier=0,
        max_grad_norm=0.5,
        expected_batch_size=5,
    )
    (steps,) = steps_of(process, data)
    assert len(steps) == 8
    assert len({step["size"] for step in steps}) > 2
    for step in (step for step in steps if step["size"]):
        x, y = (torch.tensor(column[: step["size"]]) for column in step["rows"])
        optimizer.zero_grad()
        functional.cross_entropy(wrapped(x), y).backward()
        optimizer.step()
    with fd.local() as runtime, runtime.reports() as reports:
        found, metrics = alike.after_a_round(process, data)
    assert {stage.path for stage in reports[0].stages if stage.clients} == {"fused"}
    assert_close(listed(found), alike.listed_from_torch(module.state_dict()))
    assert np.isnan([metrics["loss"], metrics["accuracy"]]).all()
    assert (metrics["examples"], metrics["clients"]) == (40, 1)


def test_each_row_is_in_each_batch_by_itself_with_the_stated_chance():
    data = fd.ClientData([(np.zeros((40, 4), "f"), np.arange(40))]).repeat(250).batch(10)
    (steps,) = steps_of(private(alike.in_torch().model, seed=0), data)
    is_drawn = np.zeros((len(steps), 40), int)
    for number, step in enumerate(steps):
        np.add.at(is_drawn[number], step["rows"][1][: step["size"]], 1)
    assert (len(steps), is_drawn.max(), steps[0]["rate"]) == (1000, 1, 0.25)
    np.testing.assert_allclose(is_drawn.mean(0), 0.25, atol=0.05)
    assert is_drawn.sum(1).var() == pytest.approx(40 * 0.25 * 0.75, rel=0.15)
    assert len({step["noise_seed"].tobytes() for step in steps}) == 1000


def test_the_noise_is_normal_and_secret_and_an_example_that_is_not_finite_is_hidden():
    module = torch.nn.Linear(4, 2000)
    process = private(
        learning.from_torch(module, loss=functional.mse_loss), noise=3, clip=2, rate=1
    )
    data = fd.ClientData([(np.full((8, 4), np.nan, "f"), np.zeros((8, 2000), "f"))]).batch(2)
    changes = [
        alike.after_a_round(process, data)[0]["weight"] - module.weight.detach() for _ in "ab"
    ]
    for change in changes:  # Four steps, each with a deviation of 3 * 2 over the expected 2 rows.
        assert stats.kstest(change.flatten() / 6, "norm").pvalue > 1e-9
    assert abs(np.corrcoef([change.flatten() for change in changes])[0, 1]) < 0.07


def epsilon_by_opacus(rows, rounds, noise=1.0):
    accountant, steps = RDPAccountant(), -(-rows // BATCH)
    accountant.history = [(noise, 1 / steps, steps * rounds)]
    return accountant.get_epsilon(1e-3) if rounds else 0


def test_each_client_has_the_epsilon_of_its_own_rounds_also_after_a_checkpoint(tmp_path):
    process, data = private(alike.in_torch().model, noise=2.0), fd.ClientData(CLIENTS)
    options = {"batch_size": BATCH, "checkpoint_dir": tmp_path, "progress": False}

    def cohort(round_, history):
        return [0, 1, 2][: 1 + round_ % 3]

    learning.fit(process, data, rounds=2, cohort=cohort, **options)
    state = learning.fit(process, data, rounds=6, cohort=cohort, **options).state
    expected = [
        epsilon_by_opacus(len(y), n, 2.0) for (_, y), n in zip(CLIENTS, [6, 4, 2, 0], strict=True)
    ]
    assert process.epsilons(state, DATA) == pytest.approx(expected, rel=0.01)


def test_a_seeded_checkpoint_is_not_taken_for_a_private_one(tmp_path):
    options = {"rounds": 1, "batch_size": BATCH, "checkpoint_dir": tmp_path, "progress": False}
    model, data = alike.in_torch().model, fd.ClientData(CLIENTS)
    learning.fit(private(model, seed=0), data, local_steps=2, **options)
    with pytest.raises(fd.errors.DataError, match="insecure_seed of dp_sgd was 0, and is now None"):
        learning.fit(private(model), data, local_steps=2, **options)


def test_a_site_draws_its_own_batches_and_can_refuse_a_seed(tmp_path):
    np.savez(tmp_path / "site.npz", x=CLIENTS[2][0], y=CLIENTS[2][1])
    process, held = private(alike.in_torch().model), fd.held("rows").select("x", "y").batch(BATCH)
    approved = [f"--approve={path}" for path in process.save(tmp_path, DATA)]
    rules = ["--release=sums,per-client", *approved]
    with Worker(f"--data=rows={tmp_path}/site.npz", *rules) as site, fd.connect(site.address):
        states = [process.next(process.initialize(), held, seed=seed)[0] for seed in (0, 1)]
        assert not np.allclose(*(state.weights.trainable[0] for state in states))
        assert process.epsilons(states[0], held) == pytest.approx(
            [epsilon_by_opacus(20, 1)], rel=0.02
        )
        with pytest.raises(RefusedError, match="Leave out insecure_seed"):
            alike.after_a_round(private(alike.in_torch().model, seed=1), held)


@pytest.mark.parametrize(
    ("update", "complaint"),
    [
        (lambda trainer, *own: trainer.train(*own) and trainer.train(*own), "only once"),
        (lambda trainer, *own: trainer.train(*own, steps=9), "only once"),
        (lambda trainer, *own: trainer.evaluate(*own), "adds no noise"),
        (lambda trainer, *own: trainer.descend(*own), "adds no noise"),
        (
            lambda trainer, weights, data, seed: fd.sequence_reduce(data, 0, lambda n, _: n + 1),
            r"only trainer.train\(\) may read",
        ),
    ],
)
def test_what_the_accountant_would_not_cover_is_refused(update, complaint):
    process = learning.Process(
        alike.in_torch().model,
        lambda trainer, weights, _, data, seed: update(trainer, weights, data, seed),
        client_optimizer=learning.sgd(0.1),
        example_privacy=learning.dp_sgd(noise_multiplier=1, clip_norm=1, delta=1e-3),
    )
    with pytest.raises(TypeCheckError, match=complaint):
        alike.after_a_round(process)


def test_what_lets_one_example_affect_another_is_refused():
    with pytest.raises(fd.errors.DataError, match="through map"):
        alike.after_a_round(
            private(alike.in_torch().model), DATA.map(fd.array_computation(lambda x: x))
        )
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 3))
    with pytest.raises(ValueError, match="DP-SGD cannot hide"):
        alike.after_a_round(private(learning.from_torch(module, loss=functional.cross_entropy)))
