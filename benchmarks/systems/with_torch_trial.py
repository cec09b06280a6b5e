"""No framework and no autograd: the fewest of PyTorch's kernels, written by hand for one client.

It shows what PyTorch could reach where clients go one by one. It takes dense layers, perhaps after
an embedding table, and runs in the processes of the plain loop.
"""

import torch

from benchmarks.systems import with_plain_torch


def _take_step(table, layers, inputs, labels, rate):
    xs = [inputs if table is None else torch.embedding(table, inputs).flatten(1)]
    for kernel, bias in layers[:-1]:
        xs.append(torch.addmm(bias, xs[-1], kernel.T).relu_())
    kernel, bias = layers[-1]
    step = torch.addmm(bias, xs[-1], kernel.T).softmax(1)
    step.scatter_(1, labels[:, None], -1.0, reduce="add").mul_(-rate / len(labels))
    for at, (kernel, bias) in reversed(list(enumerate(layers))):
        earlier = step @ kernel if at or table is not None else None
        kernel.addmm_(step.T, xs[at])
        bias.add_(step.sum(0))
        step = torch.ops.aten.threshold_backward(earlier, xs[at], 0) if at else earlier
    if table is not None:
        table.index_add_(0, inputs.flatten(), step.view(-1, table.shape[1]))


def _add_clients(workload, _, weights, server, total, clients):
    # Of a table, only the rows that a client has touched are added up and put back.
    first = len(weights) % 2
    table, dense = weights[0] if first else None, weights[first:]
    layers = list(zip(dense[::2], dense[1::2], strict=True))
    torch._foreach_copy_(weights, server)
    for inputs, labels in clients:
        torch._foreach_copy_(dense, server[first:])
        for batch in zip(*(x.split(workload.batch_size) for x in (inputs, labels)), strict=True):
            _take_step(table, layers, *batch, workload.learning_rate)
        torch._foreach_add_(total[first:], dense, alpha=len(labels))
        if first:
            ids = inputs.unique().long()
            before = server[0].index_select(0, ids)
            total[0].index_add_(0, ids, table.index_select(0, ids) - before, alpha=len(labels))
            table.index_copy_(0, ids, before)
    if first:
        total[0].add_(server[0], alpha=sum(len(labels) for _, labels in clients))


def train(workload, stopwatch):
    return with_plain_torch.train(workload, stopwatch, _add_clients)
