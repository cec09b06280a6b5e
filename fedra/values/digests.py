"""Content digests."""

import blake3
import numpy as np

from fedra.cores import core_count
from fedra.values import arrays

_WORTH_THREADS = 2**24
_WORTH_JOINING = 2**12


def digest_of(*parts: str | bytes | memoryview | np.ndarray) -> str:
    """A collision-resistant digest of the parts, and of where each ends."""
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
    if size < _WORTH_JOINING:
        return blake3.blake3(b"".join(pieces)).hexdigest()
    hasher = blake3.blake3(max_threads=core_count() if size > _WORTH_THREADS else 1)
    for piece in pieces:
        hasher.update(piece)
    return hasher.hexdigest()


def _of_strings(strings: np.ndarray) -> bytes:
    lengths = np.fromiter(map(len, strings), np.int64, len(strings))
    return digest_of(lengths, b"".join(strings)).encode()
