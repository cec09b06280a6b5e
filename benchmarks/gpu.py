"""Rounds on a GPU, beside a plain eager loop on the same one. Prints JSON.

It needs neither TensorFlow nor a data set, since the time does not depend on the pixels. With the
argument `cpu`, a CPU stands in for the GPU, which only tries the code.
"""

import dataclasses
import json
import os
import sys

import jax
import numpy as np
import torch

import fedra as fd
from benchmarks.timing import Stopwatch
from benchmarks.workloads import WORKLOADS

# JAX would otherwise take most of the memory that PyTorch needs too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def made_up_clients(workload):
    chance, rows = np.random.default_rng(0), 60_000 // workload.population
    return [
        (chance.random((rows, 784), np.float32), chance.integers(10, size=rows))
        for _ in range(workload.population)
    ]


def by_fedra(workload, clients, model, backend):
    data, stopwatch = fd.ClientData(clients), Stopwatch()
    with fd.local(backends=backend):
        stopwatch.start()
        process = fd.learning.fed_avg(
            model, client_optimizer=fd.learning.sgd(workload.learning_rate)
        )
        state = process.initialize()
        for round_ in range(workload.rounds):
            cohort = data.subset(workload.cohort(round_)).batch(workload.batch_size)
            state, metrics = process.next(state, cohort)  # Reading the metrics waits for the GPU.
            stopwatch.lap()
    return stopwatch.summary() | {"loss": metrics["loss"]}


def by_plain_loop(workload, clients, device):
    module, stopwatch = workload.torch_model(torch).to(device), Stopwatch()
    clients = [[torch.from_numpy(column).to(device) for column in rows] for rows in clients]
    weights = [weight.data for weight in module.parameters()]
    server = [weight.clone() for weight in weights]
    optimizer = torch.optim.SGD(module.parameters(), workload.learning_rate)
    stopwatch.start()
    for round_ in range(workload.rounds):
        totals, losses = list(map(torch.zeros_like, server)), []
        for id_ in workload.cohort(round_):
            torch._foreach_copy_(weights, server)
            for pixels, labels in zip(
                *(x.split(workload.batch_size) for x in clients[id_]), strict=True
            ):
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(module(pixels), labels)
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            torch._foreach_add_(totals, weights)
        server = torch._foreach_div(totals, workload.cohort_size)
        mean_loss = torch.stack(losses).mean().item()
        stopwatch.lap()
    return stopwatch.summary() | {"loss": mean_loss}


def dense_jax_model(workload):
    def loss(weights, batch):
        hidden, labels = batch
        for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
            hidden = jax.nn.relu(hidden @ kernel + bias)
        scores = jax.nn.log_softmax(hidden @ weights[-2] + weights[-1])
        return -jax.numpy.take_along_axis(scores, labels[:, None], 1).mean()

    return fd.learning.from_jax(loss, workload.initial_weights())


def compare(workload, device):
    options = ":zero_copy=false" if device == "cpu" else f":device={device}"
    clients, module = made_up_clients(workload), workload.torch_model(torch)
    model = fd.learning.from_torch(module, loss=torch.nn.functional.cross_entropy)
    runs = {
        "A plain PyTorch loop": by_plain_loop(workload, clients, device),
        "Fedra with PyTorch": by_fedra(workload, clients, model, f"torch{options}"),
    }
    if workload.model != "cnn":
        runs["Fedra with JAX"] = by_fedra(
            workload, clients, dense_jax_model(workload), f"xla{options}"
        )
    losses = [run["loss"] for run in runs.values()]
    np.testing.assert_allclose(losses, losses[0], rtol=1e-2)
    return runs


if __name__ == "__main__":
    device = sys.argv[1] if sys.argv[1:] else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU.")
    even = (dataclasses.replace(WORKLOADS[name], rounds=6) for name in ("devices", "mlp", "cnn"))
    print(json.dumps({workload.name: compare(workload, device) for workload in even}))
