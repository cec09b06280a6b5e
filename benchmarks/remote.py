"""A worker beside a bare gRPC server: a small call, and a large tensor. Prints JSON."""

import asyncio
import json
import statistics
import subprocess
import sys
import time

import grpc
import numpy as np

_CHUNK_BYTES, _TENSOR_BYTES = 2**20, 256 * 10**6


async def serve_bare():
    async def echo(request, _):
        return request

    async def swallow(chunks, _):
        return b"%d" % sum([len(chunk) async for chunk in chunks])

    methods = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo),
        "Swallow": grpc.stream_unary_rpc_method_handler(swallow),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Bare", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(None)


async def in_turns(calls, turns, repeats):
    """The median seconds of each call. They take turns, so that noise falls on all alike."""
    seconds, number = {name: [] for name in calls}, 0
    for _ in range(turns):
        for name, call in calls.items():
            for _ in range(repeats):
                number += 1
                started = time.perf_counter()
                await call(number)
                seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[repeats:]) for name, times in seconds.items()}


async def compare(bare_address):
    import fedra as fd

    increment = fd.federated_computation(
        lambda x: fd.federated_map(lambda n: n + 1, x), "{int32}@CLIENTS"
    )
    last = fd.federated_computation(
        lambda x: fd.federated_map(lambda v: v[-1], x), "{uint8[?]}@CLIENTS"
    )
    tensor = np.ones(_TENSOR_BYTES, np.uint8)

    def chunks():
        return (
            tensor[at : at + _CHUNK_BYTES].tobytes() for at in range(0, len(tensor), _CHUNK_BYTES)
        )

    async def send(number):
        tensor[-1] = number  # Otherwise the worker would have it already.
        assert await runtime.call(last, [tensor]) == [number]

    with fd.launch_workers(1) as addresses:
        async with (
            fd.connect(addresses) as runtime,
            grpc.aio.insecure_channel(bare_address) as channel,
        ):
            echo, swallow = channel.unary_unary("/Bare/Echo"), channel.stream_unary("/Bare/Swallow")
            small = {"echo": lambda _: echo(b"1"), "call": lambda n: runtime.call(increment, [n])}
            large = {"stream": lambda _: swallow(chunks()), "tensor": send}
            figures = await in_turns(small, 6, 200) | await in_turns(large, 6, 1)
            (worker,) = (await runtime.run(increment, [0])).report.workers.values()
    return figures | {"round_trips": worker.round_trips}


if __name__ == "__main__":
    if sys.argv[1:] == ["bare"]:
        asyncio.run(serve_bare())
    else:
        command = [sys.executable, "-m", __spec__.name, "bare"]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as bare:
            print(json.dumps(asyncio.run(compare(bare.stdout.readline().strip()))))
