"""Protocol 1, read with the release's own descriptors and with none of Fedra's code."""

import contextlib
import functools
import itertools
import zipfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from tests.release.stored import DATA

WORKER_SERVICE = "fedra.v1.Worker"


@functools.cache
def _pool():
    pool = descriptor_pool.DescriptorPool()
    stored = (DATA / "session" / "descriptors.pb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(stored).file:
        pool.Add(file)
    return pool


def parse(kind, data):
    descriptor = _pool().FindMessageTypeByName(f"fedra.v1.{kind}")
    return message_factory.GetMessageClass(descriptor).FromString(data)


def messages_in(frames, kind):
    """Each message and its buffers. It takes no more frames than the next message needs."""
    frames = (parse("Frame", frame) for frame in frames)
    for first in frames:
        data = first.data
        while len(data) < sum(first.sizes):
            data += next(frames).data
        bounds = itertools.pairwise(itertools.accumulate(first.sizes, initial=0))
        *buffers, message = (data[start:stop] for start, stop in bounds)
        yield parse(kind, message), buffers


def arrays_of(value, buffers):
    """A value's flat arrays. One of strings is its bytes and its lengths."""
    return [
        [buffers[array.buffer], np.frombuffer(buffers[array.lengths_buffer], "<i8")]
        if array.dtype == "str"
        else np.frombuffer(buffers[array.buffer], array.dtype)
        for array in value.arrays
    ]


def channel_to(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def status_at(address):
    with channel_to(address) as channel:
        return channel.unary_unary(f"/{WORKER_SERVICE}/Status")(b"", timeout=60)


def open_session(channel, frames):
    """Sends an iterator of frames, and gives an iterator of those that come back."""
    return channel.stream_stream(f"/{WORKER_SERVICE}/Session")(frames, timeout=240)


@contextlib.contextmanager
def recording(worker_address, path):
    """Gives an address that leads to the worker, and writes the frames that pass to a zip file."""
    passed = []

    def noting(sender, frames):
        with contextlib.suppress(grpc.RpcError):  # The driver ends a session by cancelling it.
            for frame in frames:
                passed.append((sender, frame))
                yield frame

    def forward(frames, context):
        with channel_to(worker_address) as channel:
            yield from noting("worker", open_session(channel, noting("driver", frames)))

    handlers = {"Session": grpc.stream_stream_rpc_method_handler(forward)}
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler(WORKER_SERVICE, handlers)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
        for number, (sender, frame) in enumerate(passed):
            archive.writestr(f"{number:04d}.{sender}", frame)


def read_turns(path):
    """A recorded session as pairs: frames that the driver sent, and those that it then got."""
    with zipfile.ZipFile(path) as archive:
        runs = itertools.groupby(archive.namelist(), lambda name: name.partition(".")[2])
        frames = [list(map(archive.read, names)) for _, names in runs]
    return list(itertools.zip_longest(frames[::2], frames[1::2], fillvalue=[]))
