"""What the papers in this folder are tried on: a small PyTorch model, and clients that differ.

The data is scikit-learn's copy of the UCI handwritten digits. Each example has a function
`algorithm`, which takes a model and gives a process, and most take a Keras or JAX model as well.
"""

import collections

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import fedra as fd

CLIENTS = 10


def network(*after_body):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(64, 32), *after_body, nn.ReLU())
    return nn.Sequential(collections.OrderedDict(body=body, head=nn.Linear(32, 10)))


def model(module=None):
    module = network() if module is None else module
    return fd.learning.from_torch(module, loss=nn.functional.cross_entropy, metrics=["accuracy"])


def clients(alpha=0.5, change=lambda client, x, y: (x, y)):
    """Training and test data. A small `alpha` skews the labels, and `change` can alter the rows."""
    x, y = load_digits(return_X_y=True)
    rows = (np.float32(x / 16), y)
    skewed = fd.learning.partitions.dirichlet(rows, CLIENTS, labels=y, alpha=alpha, min_rows=40)
    data = fd.ClientData([change(client, *own) for client, own in enumerate(skewed)])
    return data.split(0.75, seed=0)


def run(process, data, rounds=30, **options):
    """Trains, prints the accuracy on the clients' test rows, and gives the last state."""
    train, test = data
    history = fd.learning.fit(process, train, rounds=rounds, batch_size=10, **options)
    each = [own["accuracy"] for own in process.evaluation.per_client(history.state, test.batch(99))]
    print(f"Accuracy: {np.mean(each):.0%} at the mean client, and {min(each):.0%} at the worst")
    return history.state
