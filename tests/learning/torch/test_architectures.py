"""Rounds of Fedra equal a plain eager PyTorch loop, for modules of many kinds."""

import copy

import pytest
import torch

import fedra as fd
from tests.learning.torch.architectures import ARCHITECTURES, BATCH_SIZE
from tests.learning.torch.plain_loop import assert_same_weights, plain_loss, plain_round


@pytest.mark.filterwarnings("error", "ignore:What is reported as 'loss'")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_rounds_equal_a_plain_loop_here_and_on_workers(name, addresses):
    architecture = ARCHITECTURES[name]
    module, clients = architecture.build()
    before, expected = copy.deepcopy(module), copy.deepcopy(module)
    settings = {"lr": 0.1, "weight_decay": 0.01}
    model = fd.learning.from_torch(module, batch_loss=architecture.batch_loss)
    process = fd.learning.fed_avg(model, client_optimizer=fd.learning.sgd(0.1, weight_decay=0.01))
    arguments = clients, architecture.batch_loss
    losses = [
        plain_round(expected, *arguments, lambda own: torch.optim.SGD(own, **settings), BATCH_SIZE)
        for _ in range(2)
    ]
    data, tolerance = fd.ClientData(clients), architecture.tolerance
    for runtime in (fd.local(), fd.connect(addresses)):
        with runtime:
            history = fd.learning.fit(
                process, data, rounds=2, batch_size=BATCH_SIZE, shuffle=False, progress=False
            )
            scores = process.evaluate(history.state, data.batch(BATCH_SIZE))
        assert_same_weights(process.weights(history.state), expected, tolerance)
        assert history["loss"] == pytest.approx(losses, rel=tolerance)
        assert scores["loss"] == pytest.approx(
            plain_loss(expected, *arguments, BATCH_SIZE), rel=tolerance
        )
    assert_same_weights(module.state_dict(), before, 0)
