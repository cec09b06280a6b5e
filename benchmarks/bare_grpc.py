"""The baseline for a worker: grpc.aio alone, with each end in a process of its own.

With `serve`, it prints its address. With that address, it reads lines such as `echo 200`, and
prints the seconds that each of those calls took.
"""

import asyncio
import json
import sys

import grpc
import numpy as np

from benchmarks.timing import seconds_of_each

TENSOR_BYTES = 256 * 10**6
_CHUNK_BYTES = 2**20


async def serve():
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


async def call(address):
    tensor = np.ones(TENSOR_BYTES, np.uint8)

    def chunks():
        for at in range(0, len(tensor), _CHUNK_BYTES):
            yield tensor[at : at + _CHUNK_BYTES].tobytes()

    async with grpc.aio.insecure_channel(address) as channel:
        echo, swallow = channel.unary_unary("/Bare/Echo"), channel.stream_unary("/Bare/Swallow")
        calls = {"echo": lambda: echo(b"1"), "stream": lambda: swallow(chunks())}
        while line := await asyncio.to_thread(sys.stdin.readline):
            name, count = line.split()
            print(json.dumps(await seconds_of_each(calls[name], int(count))), flush=True)


if __name__ == "__main__":
    asyncio.run(serve() if sys.argv[1] == "serve" else call(sys.argv[1]))
