"""Refuses a set of rows that is nearly one on which a statistic has rested before, at a worker.

The difference of two such statistics would be that of a few rows. The ledger keeps a sketch of each
set: its rows are hashed into buckets, and each bucket has their count and the sum of their hashes.
Two sketches show how many rows their sets differ by, or a little less if some share a bucket.
"""

import zlib
from collections.abc import Iterable

import numpy as np

from fedra.errors import RefusedError
from fedra.values.digests import digest_of
from fedra.worker.ledger import Ledger

MOST_SUBSETS = 100_000

_BUCKET_BITS = 12


def note(ledger: Ledger, subsets: Iterable[np.ndarray], least_difference: int) -> None:
    """Remembers some sets, each given by its rows' hashes. If one is refused, it keeps none."""
    with ledger.transaction() as db:
        for hashes in subsets:
            sketch, rows = _sketch_of(hashes), len(hashes)
            digest = digest_of(sketch)
            if db.execute("SELECT 1 FROM subsets WHERE digest = ?", [digest]).fetchone():
                continue
            of_like_size = db.execute(
                "SELECT sketch FROM subsets WHERE rows > ? AND rows < ?",
                [rows - least_difference, rows + least_difference],
            )
            if any(_difference(sketch, each) < least_difference for (each,) in of_like_size):
                raise RefusedError(
                    f"The rows of this statistic, or of one of its cells, differ from those of an "
                    f"earlier one by fewer than {least_difference} (--min-cell). Use the same "
                    "filters and bounds as before, and drop_missing() on all the study's columns."
                )
            stored = zlib.compress(sketch.tobytes(), 1)
            added = db.execute("INSERT INTO subsets VALUES (?, ?, ?)", [digest, rows, stored])
            if (added.lastrowid or 0) > MOST_SUBSETS:
                raise RefusedError(
                    f"This site has answered for {MOST_SUBSETS:,} sets of rows, which is its "
                    "limit. Ask it to run `fedra ledger forget-subsets`."
                )


def count(ledger: Ledger) -> int:
    with ledger.transaction() as db:
        return int(db.execute("SELECT count(*) FROM subsets").fetchone()[0])


def forget(ledger: Ledger) -> int:
    """Gives how many there were."""
    with ledger.transaction() as db:
        return db.execute("DELETE FROM subsets").rowcount


def _sketch_of(hashes: np.ndarray) -> np.ndarray:
    buckets = (hashes >> np.uint64(64 - _BUCKET_BITS)).astype(np.intp)
    sketch = np.zeros((2, 2**_BUCKET_BITS), "<u4")
    sketch[0] = np.bincount(buckets, minlength=2**_BUCKET_BITS)
    np.add.at(sketch[1], buckets, hashes.astype(np.uint32))
    return sketch


def _difference(sketch: np.ndarray, stored: bytes) -> int:
    other = np.frombuffer(zlib.decompress(stored), "<u4").reshape(sketch.shape)
    counts = np.abs(sketch[0].astype(np.int64) - other[0])
    # Where the counts are equal but the sums are not, each set has a row that the other lacks.
    return int(np.where(counts > 0, counts, 2 * (sketch[1] != other[1])).sum())
