"""Training on devices that have their own memory gives the host's results, and stays there."""

import copy

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import fedra as fd
from fedra import learning
from fedra.backends import registry
from tests.learning.torch.architectures import ARCHITECTURES, BATCH_SIZE, features
from tests.learning.torch.plain_loop import assert_same_weights, plain_round

# A GPU may round the operands of convolutions to TensorFloat-32.
TOLERANCE = 3e-3
WIDTH = 3000


def fit(process, data, rounds, **options):
    return learning.fit(
        process, data, rounds=rounds, batch_size=BATCH_SIZE, progress=False, **options
    )


@pytest.mark.parametrize("name", ["convolutional", "lstm", "transformer", "llama_lora"])
def test_a_round_equals_a_plain_loop_on_the_host(name, torch_backend):
    architecture = ARCHITECTURES[name]
    module, clients = architecture.build()
    model = learning.from_torch(module, batch_loss=architecture.batch_loss)
    process = learning.fed_avg(model, client_optimizer=learning.sgd(0.1))
    with fd.local(backends=torch_backend):
        state = fit(process, fd.ClientData(clients), 1, shuffle=False).state
    expected = copy.deepcopy(module)
    plain_round(
        expected,
        clients,
        architecture.batch_loss,
        lambda own: torch.optim.SGD(own, 0.1),
        BATCH_SIZE,
    )
    assert_same_weights(process.weights(state), expected, TOLERANCE)


def torch_model():
    torch.manual_seed(0)
    layers = nn.Linear(WIDTH, 8).requires_grad_(False), nn.Dropout(), nn.Linear(8, WIDTH)
    return learning.from_torch(nn.Sequential(*layers), loss=F.cross_entropy)


def jax_model():
    def loss(weights, batch):
        scores = jax.nn.log_softmax(batch[0] @ weights)
        return -jax.numpy.take_along_axis(scores, batch[1][:, None], 1).mean()

    return learning.from_jax(loss, np.zeros((WIDTH, 8), np.float32))


@pytest.mark.parametrize("framework", ["torch", "xla"])
def test_later_rounds_copy_no_weights_or_data_and_use_each_device(
    framework, request, copies, tmp_path
):
    backend = request.getfixturevalue(f"{framework}_backend")
    data = fd.ClientData([features(WIDTH)(8) for _ in range(32)])
    process = learning.fed_avg(
        torch_model() if framework == "torch" else jax_model(),
        client_optimizer=learning.sgd(0.1),
        server_optimizer=learning.sgd(1.0, momentum=0.5),
    )
    expected = fit(process, data, 4).state
    with fd.local(backends=backend):
        state = fit(process, data, 2).state
        first = copies()
        state = fit(process, data, 4, state=state).state
        later = [size for size, *ends in copies() if "host" in ends]
        saved = fit(process, data, 5, state=state, checkpoint_dir=tmp_path).state
    devices = registry.to_backend(backend).by_device()
    assert {to for size, source, to in first if size == 32 * 8 * WIDTH * 4} == set(devices)
    assert max(later) < 8 * WIDTH * 4
    for part in (lambda own: own.weights, lambda own: own.optimizer):
        pairs = zip(jax.tree.leaves(part(state)), jax.tree.leaves(part(expected)), strict=True)
        for found, wanted in pairs:
            assert isinstance(found, np.ndarray | np.generic)
            np.testing.assert_allclose(found, wanted, atol=TOLERANCE / 10)
    resumed = fit(process, data, 5, checkpoint_dir=tmp_path).state
    np.testing.assert_array_equal(resumed.weights.trainable[0], saved.weights.trainable[0])


def test_a_bad_index_names_its_client_and_leaves_the_device_usable(torch_backend):
    table = torch.arange(10.0)
    leaf = fd.torch_computation(lambda at: table[at].sum(), "int64[2]")
    total = fd.federated_computation(
        lambda x: fd.federated_sum(fd.federated_map(leaf, x)), "{int64[2]}@CLIENTS"
    )
    with fd.local(backends=torch_backend):
        with pytest.raises(fd.errors.InvalidValueError, match=r"client 30.*out of range"):
            total([[1, 2]] * 30 + [[1, 10**9]] + [[1, 2]] * 9)
        assert total([[1, 2]] * 40) == 120


def test_a_tensor_that_does_not_fit_is_an_error_that_blames_no_client(torch_backend):
    leaf = fd.torch_computation(lambda x: (x[:, None, None] * x[:, None] * x).amax(), "float32[?]")
    largest = fd.federated_computation(
        lambda x: fd.federated_max(fd.federated_map(leaf, x)), "{float32[?]}@CLIENTS"
    )
    with fd.local(backends=torch_backend):
        with pytest.raises(fd.errors.ExecutionError, match="not enough memory") as raised:
            largest([np.ones(3), np.ones(10_000)])
        assert raised.value.client is None
        assert largest([np.full(3, 2.0)]) == 8
