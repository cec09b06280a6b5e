"""The packed form of values: a list of flat arrays whose meaning follows from the type.

Equal values pack to equal arrays however they were held, and the packed forms of several values
join by concatenation. So a driver and a worker use this one form to store, send, hash and collect
them. Each atom of the type adds these arrays:

    tensors of a known shape   entries
    other tensors              entries, the sizes in their shapes, their ranks
    sequences                  their lengths, then all their elements, packed
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedra.errors import FormatError
from fedra.types import SequenceType, TensorType, Type, dtypes
from fedra.values import arrays
from fedra.values.columns import Atom, Column, Nested, Records, Reshaped, Sliced, Stacked

INDEX = np.dtype(np.int64)
MAX_COUNT = 2**31 - 1
_MAX_EMPTY_ELEMENTS = 2**24


def packed_dtypes(types: Sequence[Type]) -> list[np.dtype]:
    """The dtype of each array in the packed form of atoms of these types."""
    found = []
    for type_ in types:
        if isinstance(type_, SequenceType):
            found += [INDEX, *packed_dtypes(type_.element.atoms)]
        elif isinstance(type_, TensorType):
            found.append(dtypes.storage_of(type_.dtype))
            if type_.static_shape is None:
                found += [INDEX, INDEX]
    return found


def pack(records: Records, types: Sequence[Type]) -> list[np.ndarray]:
    packed = []
    for column, type_ in zip(records.columns, types, strict=True):
        if isinstance(column, Nested):
            assert isinstance(type_, SequenceType)
            elements = column.elements.take(arrays.ranges(column.starts, column.lengths))
            packed += [column.lengths, *pack(elements, type_.element.atoms)]
            continue
        assert isinstance(type_, TensorType)
        packed.append(column.entries())
        if type_.static_shape is None:
            shapes = column.shapes()
            packed += [shapes.entries(), shapes.lengths]
    return packed


def pack_atom(atom: Atom, type_: Type) -> list[np.ndarray]:
    if isinstance(atom, Records):
        assert isinstance(type_, SequenceType)
        return [np.array([atom.count], INDEX), *pack(atom, type_.element.atoms)]
    assert isinstance(type_, TensorType)
    atom = np.asarray(atom)  # It may be on a device.
    if type_.static_shape is None:
        return [atom.reshape(-1), np.array(atom.shape, INDEX), np.array([atom.ndim], INDEX)]
    return [atom.reshape(-1)]


def unpack(packed: Iterator[np.ndarray], types: Sequence[Type], count: int) -> Records:
    """Reads `count` records, checking that the arrays fit the types."""
    _require(0 <= count <= MAX_COUNT)
    return Records(count, [_unpack_column(packed, type_, count) for type_ in types])


def unpack_atom(packed: Iterator[np.ndarray], type_: Type) -> Atom:
    if isinstance(type_, TensorType) and (shape := type_.static_shape) is not None:
        return _next(packed, dtypes.storage_of(type_.dtype), math.prod(shape)).reshape(shape)
    return _unpack_column(packed, type_, 1)[0]


def stack(rows: Sequence[Sequence[Atom]], types: Sequence[Type]) -> Records:
    """Copies values, each given as its atoms, into columns."""
    packed = [
        [array for atom, type_ in zip(row, types, strict=True) for array in pack_atom(atom, type_)]
        for row in rows
    ]
    return _join(packed, types, len(rows))


def concatenate(parts: Sequence[Records], types: Sequence[Type]) -> Records:
    if len(parts) == 1:
        return parts[0]
    return _join([pack(part, types) for part in parts], types, sum(part.count for part in parts))


def compact(records: Records, types: Sequence[Type]) -> Records:
    """The same records in the usual layout for their types, without any unused rows."""
    return unpack(iter(pack(records, types)), types, records.count)


def _join(packed: Sequence[Sequence[np.ndarray]], types: Sequence[Type], count: int) -> Records:
    # Starting from empty arrays gives the right dtypes even if there are no values.
    empty = [np.empty(0, dtype) for dtype in packed_dtypes(types)]
    return unpack(map(arrays.concatenate, zip(empty, *packed, strict=True)), types, count)


def _unpack_column(packed: Iterator[np.ndarray], type_: Type, count: int) -> Column:
    if isinstance(type_, SequenceType):
        lengths = _next_counts(packed, count)
        total = int(lengths.sum())
        # Empty elements take no bytes, so the size of the input does not limit their number.
        _require(total <= _MAX_EMPTY_ELEMENTS or not all(map(_is_empty, type_.element.atoms)))
        return Nested.of_lengths(unpack(packed, type_.element.atoms, total), lengths)
    if not isinstance(type_, TensorType):
        raise FormatError(f"There are no stored values of type {type_}.")
    if (shape := type_.static_shape) is not None:
        entries = _next(packed, dtypes.storage_of(type_.dtype), count * math.prod(shape))
        return Stacked(entries.reshape(count, *shape), np.arange(count))
    return _unpack_varying_shapes(packed, type_, count)


def _unpack_varying_shapes(packed: Iterator[np.ndarray], type_: TensorType, count: int) -> Column:
    """Gives a `Sliced` if the type leaves only the first size open, and otherwise a `Reshaped`."""
    dtype = dtypes.storage_of(type_.dtype)
    entries, sizes, ranks = _next(packed, dtype), _next(packed, INDEX), _next_counts(packed, count)
    _require(ranks.sum() == len(sizes) and (sizes >= 0).all())
    dims = Sliced.of_lengths(sizes, ranks)
    if type_.shape is None:
        volumes = np.array([math.prod(dims[index].tolist()) for index in range(count)], object)
    else:
        _require((ranks == len(type_.shape)).all())
        shapes = sizes.reshape(count, len(type_.shape))
        known = [(axis, dim) for axis, dim in enumerate(type_.shape) if dim is not None]
        _require(all((shapes[:, axis] == dim).all() for axis, dim in known))
        volumes = shapes.prod(axis=1, dtype=np.float64)  # Floats cannot wrap around.
    _require(volumes.sum() == len(entries))
    if type_.shape and (row := TensorType(dtype, type_.shape[1:]).static_shape) is not None:
        lengths = shapes[:, 0]
        _require((lengths <= MAX_COUNT**2 // max(count, 1)).all())  # Their sum must fit int64.
        return Sliced.of_lengths(entries.reshape(int(lengths.sum()), *row), lengths)
    return Reshaped(Sliced.of_lengths(entries, volumes.astype(INDEX)), dims)


def _is_empty(type_: Type) -> bool:
    return isinstance(type_, TensorType) and 0 in (type_.static_shape or ())


def _next(packed: Iterator[np.ndarray], dtype: np.dtype, length: int | None = None) -> np.ndarray:
    array = next(packed, None)
    _require(array is not None and array.dtype == dtype and length in (None, len(array)))
    assert array is not None
    return array


def _next_counts(packed: Iterator[np.ndarray], length: int) -> np.ndarray:
    counts = _next(packed, INDEX, length)
    _require(((counts >= 0) & (counts <= MAX_COUNT)).all())
    return counts


def _require(condition: object) -> None:
    if not condition:
        raise FormatError("A value is damaged: its arrays do not fit its type.")
