"""Draws the batches of DP-SGD, where the clients run: on a worker, or in the driver's process.

A client with n rows and a batch size of B takes ceil(n / B) steps in an epoch. Each row is in each
step's batch by itself, with a chance of one over that number.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedra.data import seeds
from fedra.types import SequenceType, StructType, Type
from fedra.values import arrays
from fedra.values.columns import Column, Nested, Records, Stacked


class Draws(NamedTuple):
    """The batches of some clients, end to end.

    Attributes:
        rows: The position of each row that is drawn.
        sizes: How many rows each batch has.
        noise_seeds: An `int64[2]` for each batch.
        rates: For each batch, the chance that a row is in it.
        expected_sizes: For each batch, its mean number of rows.
    """

    rows: np.ndarray
    sizes: np.ndarray
    noise_seeds: np.ndarray
    rates: np.ndarray
    expected_sizes: np.ndarray

    def steps(self, rows: Records) -> Records:
        """A record of `step_type` for each batch, from one for each row that is drawn."""
        index = np.arange(len(self.sizes))
        facts = (self.noise_seeds, self.rates, self.expected_sizes)
        columns: list[Column] = [Nested.of_lengths(rows, self.sizes)]
        return Records(len(index), [*columns, *(Stacked(fact, index) for fact in facts)])


def step_type(batch: Type) -> StructType:
    """What a client gets for one step. Each of the `rows` is a batch of its own."""
    facts = [("noise_seed", "int64[2]"), ("rate", "float64"), ("expected_size", "float64")]
    return StructType([("rows", SequenceType(batch)), *facts])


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
    rows, sizes, noise_seeds = ([np.empty(0, np.int64)] for _ in range(3))
    for at, key in enumerate(_keys(ids, seed)):
        secrets = seeds.secret_draws(4 + 2 * steps[at], key)
        random = np.random.default_rng(secrets[:4])
        # A binomial number of rows, chosen evenly, is the same as a coin for each row.
        sizes.append(random.binomial(lengths[at], rates[at], steps[at]))
        rows += [starts[at] + random.choice(lengths[at], size, False) for size in sizes[-1]]
        noise_seeds.append(secrets[4:].view(np.int64))
    return Draws(
        np.concatenate(rows),
        np.concatenate(sizes),
        arrays.concatenate(noise_seeds).reshape(-1, 2),
        np.repeat(rates, steps),
        np.repeat(rates * lengths, steps),
    )


def _keys(ids: np.ndarray, seed: int | None) -> Iterator[int]:
    if seed is None:
        return (seeds.secret_key() for _ in ids)
    return (seed * 2**64 + key for key in seeds.keys_of(ids).tolist())
