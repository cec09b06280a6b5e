"""FedBN (Li et al., 2021): batch normalization stays at each client, with its statistics."""

import setting
from torch import nn

import fedra as fd


def algorithm(model, module, learning_rate=0.1):
    layers = [name for name, layer in module.named_modules() if isinstance(layer, nn.BatchNorm1d)]
    return fd.learning.fed_avg(
        model,
        client_optimizer=fd.learning.sgd(learning_rate),
        local=layers,
        aggregator=fd.aggregators.mean(weighted=False),
    )


def with_own_scanner(client, x, y):
    """Each client's images have their own contrast and brightness."""
    return x * (1 + client) + client, y


if __name__ == "__main__":
    module = setting.network(nn.BatchNorm1d(32))
    data = setting.clients(alpha=100, change=with_own_scanner)
    setting.run(algorithm(setting.model(module), module), data, drop_remainder=True)
