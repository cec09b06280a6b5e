"""The least time that this machine needs for the matrix products of each round. Prints JSON."""

import json
import statistics
import timeit

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workloads import WORKLOADS

_SIZE = 2048


def operations_per_second():
    """For a product of two large float32 matrices on all cores, by the quickest library."""
    x = torch.rand(_SIZE, _SIZE)
    for_onednn = x.to_mkldnn()
    products = (
        lambda: x @ x,
        lambda: x.numpy() @ x.numpy(),
        lambda: torch.nn.functional.linear(for_onednn, for_onednn),
    )
    return 2 * _SIZE**3 / min(min(timeit.repeat(each, number=1, repeat=8)) for each in products)


def operations_per_round(workload):
    clients, module = workload.clients(), workload.torch_model(torch)
    with FlopCounterMode(display=False) as counter:
        module(torch.from_numpy(clients[0][0][:1])).sum().backward()
    cohorts = map(workload.cohort, range(workload.rounds))
    examples = statistics.median(sum(len(clients[id_][1]) for id_ in ids) for ids in cohorts)
    return counter.get_total_flops() * examples


if __name__ == "__main__":
    rate = operations_per_second()
    seconds = {name: operations_per_round(each) / rate for name, each in WORKLOADS.items()}
    print(json.dumps({"rate": rate, **seconds}))
