"""Shuffles, repeats and batches clients' rows, as an `Arrangement` says.

It only computes indices, and copies no rows unless it must pad them. It runs where the clients run:
on a worker, or in the driver's process.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedra.data import poisson, seeds
from fedra.data.tables.ragged import Ragged, padded_batches
from fedra.data.views import Arrangement
from fedra.errors import DataError, TypeCheckError
from fedra.types import SequenceType, StructType, TensorType, Type
from fedra.types.caching import cached_by_types
from fedra.types.relations import map_tensors, tensors_of
from fedra.values import arrays
from fedra.values.clients import Clients
from fedra.values.columns import Column, Nested, Records, Sliced, Stacked

# The rows are not copied, but each repeated row needs an index in memory.
_MAX_REPEATED_ROWS = 2**28
_SEED = TensorType("int64", [2])
_ROW_COUNT = TensorType("int64")


def row_type(member: Type, arrangement: Arrangement, where: str) -> Type:
    """The type of one row, given the type that a client's data should have."""
    if arrangement.has_row_count:
        return row_type(*_without_row_count(member, arrangement), where)
    is_batched = arrangement.batch_size is not None
    if isinstance(member, SequenceType):
        if not is_batched:
            return member.element
    elif is_batched:
        raise TypeCheckError(
            f"{where} should be {member} at each client, but is a sequence of batches. "
            "Leave out batch(), or declare a sequence."
        )
    rows = rows_in(member, arrangement)
    if any(tensor.shape == () for tensor in tensors_of(rows)):
        raise TypeCheckError(
            f"{where} should be {member} at each client, but its columns have an axis of "
            "rows. Declare that axis, as in float32[?]."
        )
    return _without_row_axis(rows)


def rows_type(row: Type, arrangement: Arrangement) -> Type:
    """The type of the rows that a client gets at once: a batch, or all that it has."""
    return _with_row_axis(row, arrangement.batch_size if arrangement.drop_remainder else None)


def member_type(rows: Type, arrangement: Arrangement) -> Type:
    """The type of a client's data, from that of the rows which it gets at once."""
    if arrangement.has_seeds:
        rows = StructType([rows, _SEED])
    if arrangement.is_poisson:
        rows = poisson.step_type(rows)
    member = rows if arrangement.batch_size is None else SequenceType(rows)
    return StructType([member, _ROW_COUNT]) if arrangement.has_row_count else member


def rows_in(member: Type, arrangement: Arrangement) -> Type:
    """Undoes `member_type`."""
    if arrangement.has_row_count:
        return rows_in(*_without_row_count(member, arrangement))
    depth = isinstance(member, SequenceType) + arrangement.is_poisson + arrangement.has_seeds
    rows = member
    for _ in range(depth):
        rows = rows.children[0] if rows.children else rows
    if depth > isinstance(member, SequenceType) and member_type(rows, arrangement) != member:
        raise TypeCheckError(f"The data cannot be arranged as {member}.")
    return rows


@cached_by_types
def _with_row_axis(row: Type, length: int | None) -> Type:
    return map_tensors(lambda x: TensorType(x.dtype, (length, *(x.shape or ()))), row)


@cached_by_types
def _without_row_axis(rows: Type) -> Type:
    return map_tensors(lambda x: TensorType(x.dtype, x.shape and x.shape[1:]), rows)


def _without_row_count(member: Type, arrangement: Arrangement) -> tuple[Type, Arrangement]:
    if not member.children or member != StructType([member.children[0], _ROW_COUNT]):
        raise TypeCheckError(f"The data cannot be arranged as {member}.")
    return member.children[0], attrs.evolve(arrangement, has_row_count=False)


class _Pieces(NamedTuple):
    """Runs of rows that are each a batch, or all of a client's. They are cut as by `Sliced`."""

    starts: np.ndarray
    stops: np.ndarray
    order: np.ndarray | None


def arrange(cohort: Clients, arrangement: Arrangement, member: Type) -> Clients:
    """Views a cohort's rows, which come from a `Projection`, as values of type `member`."""
    columns = [column for column in cohort.records.columns if isinstance(column, Sliced)]
    if arrangement.has_row_count:
        member, arrangement = _without_row_count(member, arrangement)
        counts = Stacked(columns[0].lengths.astype(np.int64), np.arange(len(cohort)))
        rows = arrange(cohort, arrangement, member).records
        return Clients(cohort.ids, Records(len(cohort), [*rows.columns, counts]))
    tables: list[Any] = [column.data for column in columns]
    size, lengths = arrangement.batch_size, columns[0].lengths
    # The number of batches in an epoch. Negating twice rounds up, and cannot overflow.
    batches = lengths // size if size and arrangement.drop_remainder else -(-lengths // (size or 1))
    steps = _step_counts(cohort.ids, batches, arrangement)
    epochs = np.full(len(cohort), arrangement.epochs)
    if arrangement.steps is not None:
        epochs = -(-steps // np.maximum(batches, 1))
    if epochs.max(initial=0) > 1 and epochs @ (1.0 + lengths) > _MAX_REPEATED_ROWS:
        raise DataError(f"repeat() can give at most {_MAX_REPEATED_ROWS:,} rows. Use fewer epochs.")

    def records_of(pieces: _Pieces, counts: np.ndarray) -> Records:
        """A record for each piece, of which each client has its count."""
        _check_lengths(rows_in(member, arrangement), pieces.stops - pieces.starts, counts, cohort)
        own = _columns_of(tables, pieces)
        if arrangement.has_seeds:
            own.append(_seeds_of(cohort.ids, counts, arrangement))
        return Records(len(pieces.starts), own)

    if arrangement.is_poisson and size:
        draws = poisson.draw(
            cohort.ids, columns[0].starts, lengths, steps, size, arrangement.poisson_seed
        )
        bounds = np.arange(len(draws.rows) + 1) * draws.rows.shape[1]
        drawn = _Pieces(bounds[:-1], bounds[1:], draws.rows.reshape(-1))
        records = draws.steps(records_of(drawn, steps))
    else:
        is_sequence_of_rows = isinstance(member, SequenceType) and size is None
        runs = _epochs_of(cohort.ids, columns[0], epochs, arrangement, is_sequence_of_rows)
        if not isinstance(member, SequenceType):
            firsts = runs.starts[:: arrangement.epochs]
            whole = _Pieces(firsts, firsts + lengths * epochs, runs.order)
            return Clients(cohort.ids, records_of(whole, np.ones_like(lengths)))
        if size is None:
            assert runs.order is not None
            records = Records(len(runs.order), [_rows_of(table, runs.order) for table in tables])
        else:
            records = records_of(_batches_of(runs, batches, epochs, steps, size), steps)
    return Clients(cohort.ids, Records(len(cohort), [Nested.of_lengths(records, steps)]))


def _step_counts(ids: np.ndarray, batches: np.ndarray, arrangement: Arrangement) -> np.ndarray:
    """How many batches each client gets, given how many it has in an epoch."""
    if arrangement.steps is None:
        return batches * min(arrangement.epochs, _MAX_REPEATED_ROWS)
    least, most = (min(bound, _MAX_REPEATED_ROWS) for bound in arrangement.steps)
    draws = seeds.mix(seeds.keys_of(ids), seeds.to_seed((*arrangement.seeds, 3)))
    return np.where(batches > 0, least + (draws % np.uint64(most - least + 1)).astype(np.int64), 0)


def _epochs_of(
    ids: np.ndarray, rows: Sliced, epochs: np.ndarray, arrangement: Arrangement, needs_order: bool
) -> _Pieces:
    """A piece for each epoch of each client."""
    starts, lengths = np.repeat(rows.starts, epochs), np.repeat(rows.lengths, epochs)
    seed = arrangement.shuffle_seed
    if seed is None and not needs_order and epochs.max(initial=0) <= 1:
        return _Pieces(starts, starts + lengths, None)
    order = arrays.ranges(starts, lengths)
    if seed is not None:
        order = order[seeds.shuffled(ids, rows.lengths, epochs, seed)]
    offsets = arrays.offsets_of(lengths)
    return _Pieces(offsets[:-1], offsets[1:], order)


def _batches_of(
    runs: _Pieces, batches: np.ndarray, epochs: np.ndarray, steps: np.ndarray, size: int
) -> _Pieces:
    """The first `steps` batches of each client, which has `batches` in each of its `epochs`."""
    numbers = arrays.ranges(np.zeros_like(steps), steps)
    epoch, number = np.divmod(numbers, np.repeat(batches, steps))
    run = np.repeat(arrays.offsets_of(epochs)[:-1], steps) + epoch
    starts = runs.starts[run] + size * number
    return _Pieces(starts, np.minimum(starts + size, runs.stops[run]), runs.order)


def _columns_of(tables: Sequence[Any], pieces: _Pieces) -> list[Column]:
    padded: Any = iter(())
    if ragged := [table for table in tables if isinstance(table, Ragged)]:
        sizes = pieces.stops - pieces.starts
        rows = arrays.ranges(pieces.starts, sizes)
        rows = rows if pieces.order is None else pieces.order[rows]
        padded = iter(padded_batches([table[rows] for table in ragged], sizes))
    return [next(padded) if isinstance(x, Ragged) else Sliced(x, *pieces) for x in tables]


def _rows_of(table: Any, order: np.ndarray) -> Column:
    """A column of single rows. They need no padding, since each comes by itself."""
    if not isinstance(table, Ragged):
        return Stacked(table, order)
    starts = table.starts[order]
    return Sliced(table.values, starts, starts + table.lengths[order])


def _seeds_of(ids: np.ndarray, counts: np.ndarray, arrangement: Arrangement) -> Stacked:
    """A seed for each piece, which follows from its client's id and its number at that client."""
    own = seeds.mix(seeds.keys_of(ids), seeds.to_seed((*arrangement.seeds, 4)))
    numbers = 2 * arrays.ranges(np.zeros_like(counts), counts)[:, None] + np.arange(2)
    pairs = seeds.mix(numbers.astype(np.uint64), np.repeat(own, counts)[:, None])
    return Stacked(pairs.view(np.int64), np.arange(len(pairs)))


def _check_lengths(type_: Type, lengths: np.ndarray, counts: np.ndarray, cohort: Clients) -> None:
    """Checks row counts against a declared first axis. Each client has its count of them."""
    for tensor in tensors_of(type_):
        declared = tensor.shape[0] if tensor.shape else None
        if declared is not None and (wrong := lengths != declared).any():
            owners = np.repeat(np.arange(len(cohort)), counts)
            raise TypeCheckError(
                f"The data should be {tensor}, but has another number of rows. Declare the first "
                "size as ?, or batch with drop_remainder=True.",
                detail=f"It has {lengths[wrong][0]}.",
            ).at(client=cohort.id_at(owners[wrong][0]))
