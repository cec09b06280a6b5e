"""No framework and no autograd: factored updates in lockstep, written by hand in PyTorch's kernels.

It shows what PyTorch could reach where all clients have the same number of rows. It takes only
dense layers, and gives its large products to the same kernels as Fedra does.
"""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from fedra.backends.torch.products import product

# The quickest sizes of group that a search found.
_GROUP = {"linear": 63, "mlp": 50}


def _times(x, kernel, near, far):
    """The product with the clients' kernels, which are the server's plus each nearᵀ·far."""
    result = product(x, kernel)
    for a, b in zip(near, far, strict=True):
        result.baddbmm_(x @ a.mT, b)
    return result


def _add_group(workload, weights, totals, batches):
    kernels, biases = weights[::2], weights[1::2]
    inputs, steps = [[] for _ in kernels], [[] for _ in kernels]
    for pixels, labels in batches:
        xs = [pixels]
        for at, kernel in enumerate(kernels):
            x = xs[at].relu_() if at else pixels
            xs.append(_times(x, kernel.T, inputs[at], steps[at]).add_(biases[at]))
        step = xs.pop().softmax(2).scatter_(2, labels[..., None], -1.0, reduce="add")
        step.mul_(-workload.learning_rate / workload.batch_size)
        for at, x in reversed(list(enumerate(xs))):
            earlier = _times(step, kernels[at], steps[at], inputs[at]) if at else None
            inputs[at].append(x)
            steps[at].append(step)
            biases[at] = biases[at] + step.sum(1, keepdim=True)
            totals[2 * at] += product(step.flatten(0, 1).T, x.flatten(0, 1))
            totals[2 * at + 1] += step.sum((0, 1))
            step = torch.ops.aten.threshold_backward(earlier, x, 0) if at else None


def _summed_changes(workload, columns, weights, clients):
    torch.set_num_threads(1)
    totals, rows = list(map(torch.zeros_like, weights)), columns[0].shape[1]
    for group in clients.split(_GROUP[workload.model]):
        cuts = (slice(at, at + workload.batch_size) for at in range(0, rows, workload.batch_size))
        batches = ([x[:, cut].index_select(0, group) for x in columns] for cut in cuts)
        _add_group(workload, weights, totals, batches)
    return totals


def train(workload, stopwatch):
    pixels, labels = (torch.from_numpy(np.stack(x)) for x in zip(*workload.clients(), strict=True))
    module, cores = workload.torch_model(torch), len(os.sched_getaffinity(0))
    weights = [weight.data for weight in module.parameters()]
    add_up = functools.partial(_summed_changes, workload, [pixels, labels.long()], weights)
    stopwatch.start()
    with ThreadPoolExecutor(cores) as pool:
        for round_ in range(workload.rounds):
            shards = torch.from_numpy(workload.cohort(round_)).chunk(cores)
            for totals in list(pool.map(add_up, shards)):
                torch._foreach_add_(weights, totals, alpha=1 / workload.cohort_size)
            stopwatch.lap()
    return workload.weights_of(module)
