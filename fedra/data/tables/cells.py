"""Columns of text that has no type yet, such as those of a CSV file, where the table is.

A use of a column, or a declaration, says what type to read its cells as. Only where there is
neither does the type follow from the cells themselves, which is the column's `kind`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs
import numpy as np

from fedra.attributes import cached_property
from fedra.data.tables import date_cells, number_cells
from fedra.data.tables.chunks import CellPattern, cells_in, empty_in
from fedra.data.tables.notation import Notation
from fedra.data.views import Scalar
from fedra.errors import DataError, TypeCheckError
from fedra.values import arrays

EMPTY = "empty"
NUMBER_KINDS = ("int64", "float64")
ADVICE_IF_NUMBERS = (
    "If these are numbers, look for words that stand for a missing value (read the file with the "
    "missing option), marks between thousands (the thousands option), or units."
)
_CELLS_IN_CHUNK = 2**14


@attrs.frozen(eq=False, slots=False)
class Run:
    """The cells that one file has of a column.

    Attributes:
        declared: The cells' kind, if the site or the file has said what it is.
    """

    chunks: tuple[bytes, ...]
    notation: Notation
    declared: str | None = None

    @classmethod
    def of_texts(cls, texts: np.ndarray, notation: Notation, declared: str | None = None) -> Run:
        """A run from an array of bytes objects."""
        starts = range(0, len(texts), _CELLS_IN_CHUNK)
        chunks = (_joined(texts[start : start + _CELLS_IN_CHUNK].tolist()) for start in starts)
        return cls(tuple(chunks), notation, declared)

    @cached_property
    def length(self) -> int:
        return sum(chunk.count(0) - 1 for chunk in self.chunks)

    @cached_property
    def kind(self) -> str:
        if self.declared:
            return self.declared
        if not any(chunk.strip(b"\0") for chunk in self.chunks):
            return EMPTY
        if number_cells.TRUTH.fits_all(self.chunks):
            return "bool"
        numbers = number_cells.kind_of(self.chunks, self.notation)
        return numbers or date_cells.kind_of(self.chunks) or "str"

    def missing(self) -> Iterator[np.ndarray]:
        for chunk in self.chunks:
            if b"nan" in chunk.lower() and self.kind == "float64":
                is_nan = number_cells.NAN.matches
                yield np.array([not cell or bool(is_nan(cell)) for cell in cells_in(chunk)])
            else:
                yield empty_in(chunk)

    def with_points(self) -> Run:
        """A run in which the numbers have all their digits, but are written as Python does."""
        chunks = tuple(number_cells.with_points(self.chunks, self.notation))
        return Run(chunks, Notation(has_stored_numbers=True), self.declared)

    def evident_notation(self) -> Notation:
        """The notation with what these cells show, for a run that has only some of them."""
        orders = date_cells.possible_orders(self.chunks)
        order = self.notation.date_order or (orders[0] if len(orders) == 1 else None)
        notation = attrs.evolve(self.notation, date_order=order)
        if number_cells.has_decimal_commas(self.chunks):
            return attrs.evolve(notation, has_decimal_commas=True, may_have_decimal_commas=True)
        return notation

    def parse(self, name: str, kind: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if kind in NUMBER_KINDS:
            are_valid = self.kind in (kind, "int64")
            return number_cells.parse(name, self.chunks, self.notation, kind, are_valid=are_valid)
        if kind in date_cells.KINDS:
            return date_cells.parse(name, self.chunks, self.notation, kind)
        return map(_texts_in, self.chunks)


@attrs.frozen(eq=False, slots=False)
class _Text:
    """All the cells of a column, and what they have been read as so far.

    Attributes:
        order: For each of the table's rows, its position among the runs' cells.
    """

    runs: tuple[Run, ...]
    order: np.ndarray | None = None
    _parsed: dict[str, tuple[np.ndarray, np.ndarray]] = attrs.field(init=False, factory=dict)

    @cached_property
    def length(self) -> int:
        return self.cell_count if self.order is None else len(self.order)

    @property
    def cell_count(self) -> int:
        return sum(run.length for run in self.runs)

    @cached_property
    def kind(self) -> str:
        return common_kind(run.kind for run in self.runs)

    @cached_property
    def missing(self) -> np.ndarray:
        masks = [mask for run in self.runs for mask in run.missing()]
        return self._in_order(np.concatenate([np.zeros(0, bool), *masks]))

    def parsed(self, name: str, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """Each row's value, and a mask of the rows whose cell is not of that kind."""
        if kind not in self._parsed:
            values = arrays.allocate([self.cell_count], _storage_of(kind))
            is_invalid, start = np.empty(self.cell_count, bool), 0
            for part, mask in (each for run in self.runs for each in run.parse(name, kind)):
                values[start : start + len(part)], is_invalid[start : start + len(part)] = (
                    part,
                    mask,
                )
                start += len(part)
            self._parsed[kind] = self._in_order(values), self._in_order(is_invalid)
        return self._parsed[kind]

    def remember_texts(self, texts: np.ndarray) -> None:
        self._parsed["str"] = arrays.freeze(texts), np.broadcast_to(np.False_, self.length)

    def _in_order(self, array: np.ndarray) -> np.ndarray:
        if array.dtype == bool and not array.any():
            return np.broadcast_to(np.False_, self.length)  # This takes no memory.
        return arrays.freeze(array) if self.order is None else arrays.snapshot(array[self.order])


@attrs.frozen(eq=False)
class Cells:
    """A column of text, or some rows of one. Choosing rows copies and reads nothing.

    Attributes:
        filler: What stands in the place of each missing value, if anything does.
    """

    _text: _Text
    _rows: np.ndarray | None = None
    filler: Scalar | None = None
    ndim = 1

    @classmethod
    def of_run(cls, run: Run) -> Cells:
        return cls(_Text((run,)))

    @classmethod
    def interleaved(cls, runs: Sequence[Run], run_of_row: np.ndarray) -> Cells:
        """A column in which each row is the next cell of the run that has its number."""
        order = np.argsort(np.argsort(run_of_row, kind="stable")) if len(runs) > 1 else None
        return cls(_Text(tuple(runs), order))

    @classmethod
    def joined(cls, parts: Sequence[Cells]) -> Cells:
        """Whole columns, one after another. Each keeps the notation of its own file."""
        texts, order = [part.settled()._text for part in parts], None
        if any(text.order is not None for text in texts):
            starts = arrays.offsets_of([text.cell_count for text in texts])
            orders = (np.arange(t.length) if t.order is None else t.order for t in texts)
            order = np.concatenate([own + at for own, at in zip(orders, starts, strict=False)])
        return cls(_Text(tuple(run for text in texts for run in text.runs), order))

    @property
    def kind(self) -> str:
        """What the whole column looks like: numbers, `bool`, a kind of date, `str` or `EMPTY`."""
        if self.filler is None or not self._text.missing.any():
            return self._text.kind
        own = {float: "float64", str: "str"}.get(type(self.filler), "int64")
        is_widened = self._text.kind == EMPTY or (self._text.kind, own) == NUMBER_KINDS
        return own if is_widened else self._text.kind

    @property
    def runs(self) -> tuple[Run, ...]:
        """The cells of the whole column."""
        return self._text.runs

    @property
    def declared(self) -> str | None:
        return self._text.runs[0].declared

    @property
    def dtype(self) -> np.dtype:
        """The dtype that the column has if nothing says otherwise. Dates are text."""
        return np.dtype(self.kind if self.kind in NUMBER_KINDS else object)

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def nbytes(self) -> int:
        return sum(len(chunk) for run in self._text.runs for chunk in run.chunks)

    @property
    def missing(self) -> np.ndarray:
        return self._own(self._text.missing) if self.filler is None else np.zeros(len(self), bool)

    def __len__(self) -> int:
        return self._text.length if self._rows is None else len(self._rows)

    def __getitem__(self, rows: np.ndarray | slice) -> Cells:
        if self._rows is not None:
            rows = self._rows[rows]
        elif isinstance(rows, slice):
            rows = np.arange(*rows.indices(len(self)))
        elif rows.dtype == bool:
            rows = np.flatnonzero(rows)
        return Cells(self._text, rows, self.filler)

    def has(self, pattern: CellPattern) -> bool:
        """Whether any cell of the whole column matches."""
        return any(pattern.fits_any(run.chunks) for run in self._text.runs)

    def filled(self, value: Scalar) -> Cells:
        return attrs.evolve(self, filler=value) if self.filler is None else self

    def declared_as_text(self) -> Cells:
        return self.with_each_run(lambda run: attrs.evolve(run, declared="str"))

    def with_each_run(self, changed: Callable[[Run], Run]) -> Cells:
        """The same rows of other runs, each of which must be as long as before."""
        return attrs.evolve(self, text=_Text(tuple(map(changed, self.runs)), self._text.order))

    def settled(self) -> Cells:
        """These rows as a column of their own, which remembers its values in their order."""
        if self._rows is None:
            return self
        order = self._rows if self._text.order is None else self._text.order[self._rows]
        return Cells(_Text(self._text.runs, order))

    def sharing(self, texts: np.ndarray) -> Cells:
        """These rows as a column whose text is an array that exists anyway, and not a copy."""
        text = _Text(self.runs, self.settled()._text.order)
        text.remember_texts(texts)
        return Cells(text)

    def copied(self) -> Cells:
        """These rows, without the others' text, but with what that showed."""
        order = self.settled()._text.order
        ends = np.cumsum([run.length for run in self.runs])
        run_of_row = np.searchsorted(
            ends, np.arange(len(self)) if order is None else order, "right"
        )
        texts = np.where(self.missing, b"", self.parsed("", "str")[0])
        runs = [
            Run.of_texts(texts[run_of_row == number], run.evident_notation(), run.declared)
            for number, run in enumerate(self.runs)
        ]
        return Cells.interleaved(runs, run_of_row)

    def parsed(self, name: str, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """The values as int64, float64, str or a kind of date, and a mask of those that are not.

        Where a value is missing, both are arbitrary.
        """
        if not len(self):  # No cell is looked at, so no error can tell about one.
            return np.empty(0, _storage_of(kind)), np.zeros(0, bool)
        values, is_invalid = map(self._own, self._text.parsed(name, kind))
        if self.filler is None or not (gaps := self._own(self._text.missing)).any():
            return values, is_invalid
        filler = np.array(self._filler_as(name, kind), values.dtype)
        return np.where(gaps, filler, values), is_invalid & ~gaps

    def read(self, name: str, kind: str, wanted: str | None = None) -> np.ndarray:
        """Like `parsed`, but a cell of another kind is an error, which calls the type `wanted`."""
        values, is_invalid = self.parsed(name, kind)
        if is_invalid.any() and (rows := np.flatnonzero(is_invalid & ~self.missing)).size:
            example = self[rows[:1]].parsed(name, "str")[0][0]
            raise TypeCheckError(
                f"Column {name!r} should be {wanted or kind}, but {self._fault(example, kind)}",
                detail=f"The first such value is {example.decode(errors='replace')!r:.80}.",
            )
        return values

    def _own(self, array: np.ndarray) -> np.ndarray:
        return array if self._rows is None else array[self._rows]

    def _fault(self, example: bytes, kind: str) -> str:
        if kind in date_cells.KINDS:
            return (
                "has a value that is not one. Years need four digits. For another form, read the "
                f"file with a type such as {kind}(%d.%m.%y) for the column, or with the missing "
                "option. To compare text, declare the column as str."
            )
        if self._text.kind in date_cells.KINDS:
            return f"holds dates or times. To get them in days, declare it as {self._text.kind}."
        if number_cells.NUMBER.matches(example.replace(b",", b".")):
            return "holds a number that the dtype cannot represent. Declare a float, or str."
        return f"holds text. Map categories to numbers with encode(). {ADVICE_IF_NUMBERS}"

    def _filler_as(self, name: str, kind: str) -> object:
        value, filler = self.filler, None
        if isinstance(value, str):
            text = Cells.of_run(Run.of_texts(np.array([value.encode()], object), Notation()))
            values, is_invalid = text.parsed(name, kind)
            filler = None if is_invalid[0] or (kind != "str" and not value) else values[0]
        elif kind == "float64":
            filler = value
        elif kind == "int64":
            filler = number_cells.number_in(str(value).encode(), kind)
        if filler is None:
            raise DataError(f"Column {name!r} is used as {kind}, unlike its filler {value!r:.80}.")
        return filler


def common_kind(kinds: Iterable[str]) -> str:
    """The kind that several parts of a column would have as one."""
    distinct = set(kinds) - {EMPTY}
    if len(distinct) < 2:
        return next(iter(distinct), EMPTY)
    if distinct == {"date", "datetime"}:
        return "datetime"
    return "float64" if distinct == set(NUMBER_KINDS) else "str"


def _storage_of(kind: str) -> np.dtype:
    return np.dtype({"str": object, "float64": np.float64}.get(kind, np.int64))


def _joined(texts: list[bytes]) -> bytes:
    chunk = b"\0".join([b"", *texts, b""])
    if chunk.count(0) == len(texts) + 1:
        return chunk
    return _joined([text.replace(b"\0", "\ufffd".encode()) for text in texts])


def _texts_in(chunk: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Equal cells share one bytes object."""
    cells = cells_in(chunk)
    seen: dict[bytes, bytes] = {}
    texts = np.fromiter(map(seen.setdefault, cells, cells), object, len(cells))
    return texts, np.zeros(len(cells), bool)
