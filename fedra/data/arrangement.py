"""Shuffles, repeats and batches clients' rows, as an `Arrangement` says.

It only computes indices and copies no rows. It runs where the clients run: on a worker, or in the
driver's process.
"""

import numpy as np

from fedra.data import seeds
from fedra.data.views import Arrangement
from fedra.errors import DataError, TypeCheckError
from fedra.types import SequenceType, TensorType, Type
from fedra.types.relations import map_tensors, tensors_of
from fedra.values import arrays
from fedra.values.clients import Clients
from fedra.values.columns import Column, Nested, Records, Sliced, Stacked

# The rows are not copied, but each repeated row needs an index in memory.
_MAX_REPEATED_ROWS = 2**28


def row_type(member: Type, arrangement: Arrangement, where: str) -> Type:
    """The type of one row, given the type that a client's data should have."""
    is_batched = arrangement.batch_size is not None
    if isinstance(member, SequenceType):
        if not is_batched:
            return member.element
    elif is_batched:
        raise TypeCheckError(
            f"{where} should be {member} at each client, but is a sequence of batches. "
            "Leave out batch(), or declare a sequence."
        )

    def one_row(tensor: TensorType) -> Type:
        if tensor.shape == ():
            raise TypeCheckError(
                f"{where} should be {member} at each client, but its columns have an axis of "
                "rows. Declare that axis, as in float32[?]."
            )
        return TensorType(tensor.dtype, None if tensor.shape is None else tensor.shape[1:])

    return map_tensors(one_row, member.element if isinstance(member, SequenceType) else member)


def member_type(row: Type, arrangement: Arrangement) -> Type:
    """The type that a client's data has when none is declared."""
    length = arrangement.batch_size if arrangement.drop_remainder else None
    rows = map_tensors(
        lambda tensor: TensorType(tensor.dtype, (length, *(tensor.shape or ()))), row
    )
    return rows if arrangement.batch_size is None else SequenceType(rows)


def arrange(cohort: Clients, arrangement: Arrangement, member: Type) -> Clients:
    """Views a cohort's rows, which come from a `Projection`, as values of type `member`."""
    columns = [column for column in cohort.records.columns if isinstance(column, Sliced)]
    epochs, size = arrangement.epochs, arrangement.batch_size
    if epochs > 1 and epochs * (len(cohort) + int(columns[0].lengths.sum())) > _MAX_REPEATED_ROWS:
        raise DataError(f"repeat() can give at most {_MAX_REPEATED_ROWS:,} rows. Use fewer epochs.")
    # A run is the rows of one client in one epoch.
    starts, lengths = np.repeat(columns[0].starts, epochs), np.repeat(columns[0].lengths, epochs)
    is_sequence_of_rows = isinstance(member, SequenceType) and size is None
    order = None
    if arrangement.shuffle_seed is not None or epochs > 1 or is_sequence_of_rows:
        order = arrays.ranges(starts, lengths)
        if arrangement.shuffle_seed is not None:
            order = order[_shuffled(cohort.ids, lengths, epochs, arrangement.shuffle_seed)]
        starts = arrays.offsets_of(lengths)[:-1]

    def per_client(counts: np.ndarray) -> np.ndarray:
        return counts.reshape(len(cohort), epochs).sum(axis=1)

    arranged: list[Column]
    if not isinstance(member, SequenceType):
        firsts, totals = starts[::epochs], per_client(lengths)
        _check_lengths(member, totals, np.arange(len(cohort)), cohort)
        arranged = [Sliced(column.data, firsts, firsts + totals, order) for column in columns]
    elif size is None:
        assert order is not None
        rows = Records(len(order), [Stacked(column.data, order) for column in columns])
        arranged = [Nested.of_lengths(rows, per_client(lengths))]
    else:
        # The number of batches in each run. Negating twice rounds up, and cannot overflow.
        counts = lengths // size if arrangement.drop_remainder else -(-lengths // size)
        firsts = np.repeat(starts, counts) + size * arrays.ranges(np.zeros_like(counts), counts)
        lasts = np.minimum(firsts + size, np.repeat(starts + lengths, counts))
        owners = np.repeat(np.arange(len(cohort)), per_client(counts))
        _check_lengths(member.element, lasts - firsts, owners, cohort)
        batches = Records(len(firsts), [Sliced(c.data, firsts, lasts, order) for c in columns])
        arranged = [Nested.of_lengths(batches, per_client(counts))]
    return Clients(cohort.ids, Records(len(cohort), arranged))


def _shuffled(ids: np.ndarray, lengths: np.ndarray, epochs: int, seed: int) -> np.ndarray:
    """A permutation within each run, which follows from the seed, the client's id and the epoch."""
    client_seeds = np.repeat(seeds.mix(seeds.keys_of(ids), seed), epochs)
    run_seeds = seeds.mix(np.tile(np.arange(epochs, dtype=np.uint64), len(ids)), client_seeds)
    rows = arrays.ranges(np.zeros_like(lengths), lengths).astype(np.uint64)
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return np.lexsort((seeds.mix(rows, run_seeds[runs]), runs))


def _check_lengths(type_: Type, lengths: np.ndarray, owners: np.ndarray, cohort: Clients) -> None:
    """Checks row counts against a declared first axis. `owners` gives the client of each count."""
    for tensor in tensors_of(type_):
        declared = tensor.shape[0] if tensor.shape else None
        if declared is not None and (wrong := lengths != declared).any():
            raise TypeCheckError(
                f"The data should be {tensor}, but has another number of rows. Declare the first "
                "size as ?, or batch with drop_remainder=True.",
                detail=f"It has {lengths[wrong][0]}.",
            ).at(client=cohort.id_at(owners[wrong][0]))
