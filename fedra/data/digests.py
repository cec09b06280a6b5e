"""Content digests."""

import blake3
import numpy as np

from fedra.cores import core_count
from fedra.data import arrays

_WORTH_THREADS = 2**24


def digest_of(*parts: str | bytes | memoryview | np.ndarray) -> str:
    """A collision-resistant digest of the parts, and of where each ends."""
    is_large = any(getattr(part, "nbytes", 0) > _WORTH_THREADS for part in parts)
    hasher = blake3.blake3(max_threads=core_count() if is_large else 1)
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(part.dtype.str.encode())
            if part.dtype.hasobject:
                lengths = np.fromiter(map(len, part), np.int64, len(part))
                content: bytes | memoryview = digest_of(lengths, b"".join(part)).encode()
            else:
                content = arrays.bytes_of(part)
        else:
            content = part.encode() if isinstance(part, str) else part
        hasher.update(len(content).to_bytes(8, "little"))
        hasher.update(content)
    return hasher.hexdigest()
