"""A worker beside a bare gRPC server: a small call, and a large tensor. Prints JSON."""

import asyncio
import itertools
import json
import statistics
import subprocess
import sys

import numpy as np

import fedra as fd
from benchmarks import bare_grpc
from benchmarks.timing import seconds_of_each

_TURNS = 20


async def compare(bare):
    increment = fd.federated_computation(
        lambda x: fd.federated_map(lambda n: n + 1, x), "{int32}@CLIENTS"
    )
    last = fd.federated_computation(
        lambda x: fd.federated_map(lambda v: v[-1], x), "{uint8[?]}@CLIENTS"
    )
    # Each call has an argument of its own, so that no cache can answer it.
    numbers, tensor = itertools.count(1), np.ones(bare_grpc.TENSOR_BYTES, np.uint8)

    async def small():
        number = next(numbers)
        assert await runtime.call(increment, [number]) == [number + 1]

    async def large():
        tensor[-1] += 1
        assert await runtime.call(last, [tensor]) == [tensor[-1]]

    async def in_turns(ours, theirs, repeats):
        """The median seconds of both. They take turns, so that noise falls on both alike."""
        own, baseline = [], []
        for _ in range(_TURNS):
            own += await seconds_of_each(ours, repeats)
            print(theirs, repeats, file=bare.stdin, flush=True)
            baseline += json.loads(bare.stdout.readline())
        return statistics.median(own[repeats:]), statistics.median(baseline[repeats:])

    figures = {}
    with fd.launch_workers(1) as addresses:
        async with fd.connect(addresses) as runtime:
            figures["call"], figures["echo"] = await in_turns(small, "echo", 200)
            figures["tensor"], figures["stream"] = await in_turns(large, "stream", 1)
            (worker,) = (await runtime.run(increment, [0])).report.workers.values()
    return figures | {"round_trips": worker.round_trips}


def _bare(argument):
    command = [sys.executable, "-m", bare_grpc.__name__, argument]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


if __name__ == "__main__":
    with _bare("serve") as server, _bare(server.stdout.readline().strip()) as client:
        print(json.dumps(asyncio.run(compare(client))))
