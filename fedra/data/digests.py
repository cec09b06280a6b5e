"""Content digests."""

import blake3
import numpy as np

from fedra.data import arrays


def digest_of(*parts: str | bytes | memoryview | np.ndarray) -> str:
    """A collision-resistant digest of the parts, and of where each ends."""
    hasher = blake3.blake3()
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
