"""No framework: an eager PyTorch loop in a process for each core, which share their memory."""

import multiprocessing
import os

import numpy as np
import torch


def take_steps(module, optimizer, client, batch_size):
    for inputs, labels in zip(*(column.split(batch_size) for column in client), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(inputs), labels).backward()
        optimizer.step()


def _add_clients(workload, module, weights, server, total, clients):
    """Trains each client from the server's weights, and adds its own to a total by its size."""
    optimizer = torch.optim.SGD(module.parameters(), workload.learning_rate)
    for client in clients:
        torch._foreach_copy_(weights, server)
        take_steps(module, optimizer, client, workload.batch_size)
        torch._foreach_add_(total, weights, alpha=len(client[1]))


def train(workload, stopwatch, add_clients=_add_clients):
    torch.set_num_threads(1)
    clients = [(torch.from_numpy(x), torch.from_numpy(y).long()) for x, y in workload.clients()]
    module, cores = workload.torch_model(torch), len(os.sched_getaffinity(0))
    weights = [weight.data for weight in module.parameters() if weight.requires_grad]
    server = [weight.clone().share_memory_() for weight in weights]
    totals = [[torch.zeros_like(x).share_memory_() for x in server] for _ in range(cores)]

    def serve(connection, total):
        while True:
            own = [clients[id_] for id_ in connection.recv()]
            torch._foreach_zero_(total)
            add_clients(workload, module, weights, server, total, own)
            connection.send(None)

    stopwatch.start()
    context, connections = multiprocessing.get_context("fork"), []
    for total in totals:
        near, far = context.Pipe()
        context.Process(target=serve, args=(far, total), daemon=True).start()
        connections.append(near)
    for round_ in range(workload.rounds):
        cohort = workload.cohort(round_)
        for connection, ids in zip(connections, np.array_split(cohort, cores), strict=True):
            connection.send(ids)
        for connection in connections:
            connection.recv()
        examples = sum(len(clients[id_][1]) for id_ in cohort)
        for weight, *parts in zip(server, *totals, strict=True):
            weight.copy_(sum(parts) / examples)
        stopwatch.lap()
    torch._foreach_copy_(weights, server)
    return workload.weights_of(module)
