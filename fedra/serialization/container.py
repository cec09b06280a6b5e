"""The file format: a versioned, checksummed container for one message and its buffers.

    8 bytes    the magic number
    uint32     the format version
    uint32     the number of buffers, of which the last is the message
    32 bytes   the BLAKE3 digest of all that follows
    uint64     the size of each buffer
    bytes      each buffer

Numbers are little-endian. The driver saves files in this format, and both it and a worker use it
for the values in a database of client state.
"""

import itertools
import struct
from collections.abc import Sequence

import blake3
import numpy as np
from google.protobuf.message import DecodeError

from fedra.errors import FormatError
from fedra.serialization import stored_pb2 as pb
from fedra.serialization.buffers import Buffer, Buffers

FORMAT_VERSION = 1

# The high bit and the line ending get changed if a file is copied as text, which is then noticed.
MAGIC = b"\x89FEDRA\r\n"
_HEADER = struct.Struct("<8sII32s")
_SIZE = np.dtype("<u8")
HEADER_SIZE = _HEADER.size


def wrap(document: pb.Document, buffers: Buffers) -> list[Buffer]:
    """The bytes of the container, in pieces, so that large values are not copied."""
    return wrap_pieces(document, [[item] for item in buffers.items])


def wrap_pieces(document: pb.Document, buffers: Sequence[Sequence[Buffer]]) -> list[Buffer]:
    """Like `wrap`, for buffers that are each given as a list of pieces."""
    items = [*buffers, [document.SerializeToString(deterministic=True)]]
    sizes = np.array([sum(map(len, item)) for item in items], _SIZE)
    body = [sizes.tobytes(), *itertools.chain.from_iterable(items)]
    checksum = blake3.blake3()
    for piece in body:
        checksum.update(piece)
    return [_HEADER.pack(MAGIC, FORMAT_VERSION, len(items), checksum.digest()), *body]


def check_header(start: Buffer) -> None:
    """Raises an error if the first bytes of a file show that this version cannot read it."""
    if not len(start):
        raise FormatError("It is empty. Save it again.")
    if not MAGIC.startswith(bytes(start[: len(MAGIC)])):
        raise FormatError(
            "It was not written by fedra.save or fedra.dumps, or was altered as text."
        )
    if len(start) < HEADER_SIZE:
        raise _truncated()
    version = _HEADER.unpack_from(start)[1]
    if version > FORMAT_VERSION:
        raise FormatError(
            f"It has format {version}, but this version of Fedra reads up to format "
            f"{FORMAT_VERSION}. Upgrade Fedra."
        )
    if version < 1:
        raise _damaged()


def unwrap(data: Buffer) -> tuple[pb.Document, Buffers]:
    """Checks a container, and gives its message and its buffers, which are views of `data`."""
    data = memoryview(data).cast("B")
    check_header(data)
    _, _, count, checksum = _HEADER.unpack_from(data)
    first = HEADER_SIZE + count * _SIZE.itemsize
    if len(data) < first:
        raise _truncated()
    sizes = np.frombuffer(data[HEADER_SIZE:first], _SIZE).tolist()
    bounds = list(itertools.accumulate(sizes, initial=first))
    if len(data) < bounds[-1]:
        raise _truncated()
    is_whole = count > 0 and len(data) == bounds[-1]
    if not is_whole or blake3.blake3(data[HEADER_SIZE:]).digest() != checksum:
        raise _damaged()
    *items, message = (data[start:stop] for start, stop in itertools.pairwise(bounds))
    try:
        return pb.Document.FromString(bytes(message)), Buffers(items)
    except DecodeError:
        raise _damaged() from None


def _truncated() -> FormatError:
    return FormatError("It is truncated or damaged: it ends too soon. Copy or save it again.")


def _damaged() -> FormatError:
    return FormatError("It is damaged: it does not match its checksum. Copy or save it again.")
