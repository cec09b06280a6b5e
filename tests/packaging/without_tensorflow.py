"""Trains a PyTorch module here and on workers, in an environment that has no TensorFlow."""

import importlib.util

import torch
from torch.nn import functional as F  # noqa: N812

import fedra as fd

assert not any(map(importlib.util.find_spec, ["tensorflow", "keras"]))
torch.manual_seed(0)
data = fd.ClientData([(x, (x[:, 0] > 0).long()) for x in torch.randn(20, 64, 4)])
module = torch.nn.Linear(4, 2)
process = fd.learning.fed_avg(
    module, loss=F.cross_entropy, metrics=["accuracy"], client_optimizer=fd.learning.sgd(0.5)
)
with fd.launch_workers(2) as addresses:
    for runtime in (fd.local(), fd.connect(addresses)):
        with runtime:
            history = fd.learning.fit(
                process, data, rounds=10, clients_per_round=10, batch_size=32, progress=False
            )
        module.load_state_dict(process.weights(history.state))
        assert history["accuracy"][-1] > 0.9, history["accuracy"]
