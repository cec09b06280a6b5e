"""Content digests, by which a driver and a worker recognize the same value or function."""

import blake3
import numpy as np

from fedra.cores import core_count
from fedra.values import arrays

_MIN_BYTES_FOR_THREADS = 2**24
# Below this size, one call of the hasher on joined bytes is faster than a call for each piece.
_MAX_BYTES_TO_JOIN = 2**12


def digest_of(*parts: str | bytes | memoryview | np.ndarray) -> str:
    """A collision-resistant digest of the parts. It also depends on where each part ends."""
    pieces: list[bytes | memoryview] = []
    size = 0
    for part in parts:
        if isinstance(part, str):
            content: bytes | memoryview = part.encode()
        elif isinstance(part, np.ndarray):
            pieces.append(part.dtype.str.encode())
            content = _of_strings(part) if part.dtype.hasobject else arrays.bytes_of(part)
        else:
            content = part
        length = len(content)
        pieces += length.to_bytes(8, "little"), content
        size += length
    if size < _MAX_BYTES_TO_JOIN:
        return blake3.blake3(b"".join(pieces)).hexdigest()
    hasher = blake3.blake3(max_threads=core_count() if size > _MIN_BYTES_FOR_THREADS else 1)
    for piece in pieces:
        hasher.update(piece)
    return hasher.hexdigest()


def _of_strings(strings: np.ndarray) -> bytes:
    lengths = np.fromiter(map(len, strings), np.int64, len(strings))
    return digest_of(lengths, b"".join(strings)).encode()
