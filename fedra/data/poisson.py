"""Draws the batches of DP-SGD, where the clients run: on a worker, or in the driver's process.

A client with n rows and a batch size of B takes ceil(n / B) steps in an epoch. Each row is in each
step's batch by itself, with a chance of one over that number.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedra.data import seeds
from fedra.types import StructType, Type
from fedra.values import arrays
from fedra.values.columns import Records, Stacked


class Draws(NamedTuple):
    """The batches of some clients, end to end.

    Attributes:
        rows: For each batch, the positions of its rows. All are filled up to one width with rows
            that go unused, since some backends compile a model for each size of batch.
        sizes: How many rows each batch really has.
        noise_seeds: An `int64[2]` for each batch.
        rates: For each batch, the chance that a row is in it.
        expected_sizes: For each batch, its mean number of rows.
    """

    rows: np.ndarray
    sizes: np.ndarray
    noise_seeds: np.ndarray
    rates: np.ndarray
    expected_sizes: np.ndarray

    def steps(self, batches: Records) -> Records:
        """A record of `step_type` for each batch, from the records of its rows."""
        index = np.arange(batches.count)
        return Records(batches.count, [*batches.columns, *(Stacked(x, index) for x in self[1:])])


def step_type(batch: Type) -> StructType:
    """What a client gets for one step. Only the first `size` of the `rows` are drawn."""
    facts = {
        "size": "int32",
        "noise_seed": "int64[2]",
        "rate": "float64",
        "expected_size": "float64",
    }
    return StructType([("rows", batch), *facts.items()])


def draw(
    ids: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    steps: np.ndarray,
    batch_size: int,
    seed: int | None,
) -> Draws:
    """Draws `steps` batches for each client. With no seed, nobody else can predict them."""
    rates = 1 / np.maximum(1, -(-lengths // batch_size))
    drawn, sizes, noise_seeds = ([np.empty(0, np.int64)] for _ in range(3))
    for at, key in enumerate(_keys(ids, seed)):
        secrets = seeds.secret_draws(4 + 2 * steps[at], key)
        random = np.random.default_rng(secrets[:4])
        # A binomial number of rows, chosen evenly, is the same as a coin for each row.
        sizes.append(random.binomial(lengths[at], rates[at], steps[at]))
        drawn += [starts[at] + random.choice(lengths[at], size, False) for size in sizes[-1]]
        noise_seeds.append(secrets[4:].view(np.int64))
    counts = np.concatenate(sizes).astype(np.int32)
    width = 1 << int(counts.max(initial=1)).bit_length()
    rows = np.repeat(starts, steps * width).reshape(-1, width)
    rows[np.arange(width) < counts[:, None]] = np.concatenate(drawn)
    return Draws(
        rows,
        counts,
        arrays.concatenate(noise_seeds).reshape(-1, 2),
        np.repeat(rates, steps),
        np.repeat(rates * lengths, steps),
    )


def _keys(ids: np.ndarray, seed: int | None) -> Iterator[int]:
    if seed is None:
        return (seeds.secret_key() for _ in ids)
    return (seed * 2**64 + key for key in seeds.keys_of(ids).tolist())
