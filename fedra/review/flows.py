"""Flows: what a review knows about a value without computing it."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Hashable, Iterable
from typing import Final, NamedTuple

from fedra.types import SequenceType, TensorType, Type

# The size of an axis that has an entry, or a fixed number of entries, for each row.
ROWS: Final = "rows"
# A size is a number, `ROWS`, or None if it is not known.
Size = int | str | None
Shape = tuple[Size, ...]
# Shapes and lists of sizes are not followed beyond this length, so each rule takes bounded time.
MOST_AXES = 16


class Trait(enum.Flag):
    """A fact about a value. What is computed from the value has it too, unless a rule ends it."""

    NONE = 0
    DATA = enum.auto()  # It depends on what the site's rows hold.
    DRIVER = enum.auto()  # It depends on a value that the driver chooses.
    MODEL = enum.auto()  # It has been through a layer whose weights the driver chooses.
    POSITION = enum.auto()  # It numbers the rows.
    ONE_ROW = enum.auto()  # It belongs to the one row that a loop has reached.
    CARRIED = enum.auto()  # It depends on the state of that loop.
    FILTERED = enum.auto()  # Its number of rows depends on values.
    FIXED = enum.auto()  # Its type declares how many rows there are.

    # These are the ways to leak.
    SLOTS = enum.auto()
    PICKED = enum.auto()
    EXTREME = enum.auto()
    STEERED = enum.auto()
    UNFOLLOWED = enum.auto()


class Flow(NamedTuple):
    """Where a value comes from, and where the rows are in it.

    Attributes:
        sources: A bit for each of the program's inputs whose values it may depend on.
        counted: A bit for each input whose number of rows it may depend on.
        cells: The most cells that rows were sorted into by their own values, on the way to it.
        entries: Its own values, if it is a few integers, as an axis or a shape is.
        weight: Identifies the argument or constant that it is, perhaps in another layout.
        elements: For a sequence, a flow for each tensor of an element.
    """

    sources: int = 0
    counted: int = 0
    traits: Trait = Trait.NONE
    cells: int = 0
    shape: Shape | None = None
    entries: Shape | None = None
    weight: Hashable = None
    elements: tuple[Flow, ...] | None = None

    @property
    def has_row_axis(self) -> bool:
        return self.shape is not None and ROWS in self.shape

    @property
    def is_by_row(self) -> bool:
        """Whether it has separate values for the rows, which need not come from the data."""
        return self.has_row_axis or Trait.ONE_ROW in self.traits or self.elements is not None

    @property
    def holds_rows(self) -> bool:
        return Trait.DATA in self.traits and self.is_by_row

    @property
    def is_steerable(self) -> bool:
        """Whether the driver sets it more directly than through the weights of a model."""
        return self.traits & (Trait.DRIVER | Trait.MODEL) == Trait.DRIVER

    @property
    def number(self) -> Size:
        """Its value, if it is one known size."""
        return self.entries[0] if self.entries and len(self.entries) == 1 else None

    def having(self, traits: Trait, condition: object = True) -> Flow:
        return self._replace(traits=self.traits | traits) if condition else self

    def without(self, traits: Trait, condition: object = True) -> Flow:
        return self._replace(traits=self.traits & ~traits) if condition else self

    def shaped(self, shape: Iterable[Size] | None) -> Flow:
        return self._replace(shape=_bounded(shape))


# A list that has no items yet, and so takes on the shape of whatever is put into it.
BLANK = Flow(entries=())


def mixed(*flows: Flow, shape: Iterable[Size] | None = None) -> Flow:
    """A value that may depend on all of these."""
    sources, counted, traits, cells = 0, 0, Trait.NONE, 0
    for flow in flows:
        sources, counted = sources | flow.sources, counted | flow.counted
        traits, cells = traits | flow.traits, max(cells, flow.cells)
    return Flow(sources, counted, traits, cells, _bounded(shape))


def sequence(elements: Iterable[Flow], *others: Flow) -> Flow:
    elements = tuple(elements)
    return mixed(*elements, *others).without(Trait.ONE_ROW)._replace(elements=elements)


def either(a: Flow, b: Flow) -> Flow:
    """What is known of a value that is one of two."""
    if a == b or b == BLANK:
        return a
    if a == BLANK:
        return b
    if a.elements is not None and b.elements is not None and len(a.elements) == len(b.elements):
        return sequence(map(either, a.elements, b.elements), a, b)
    weight = a.weight if a.weight == b.weight else None
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return mixed(a, b).having(Trait.UNFOLLOWED, a.holds_rows or b.holds_rows)
    pairs = zip(a.shape, b.shape, strict=True)
    shape = [x if x == y else ROWS if ROWS in (x, y) else None for x, y in pairs]
    entries = a.entries if a.entries == b.entries else None
    return mixed(a, b, shape=shape)._replace(weight=weight, entries=entries)


def declared(flow: Flow, type_: Type) -> Flow:
    """A flow, with what the declared type of its value adds to it."""
    if isinstance(type_, SequenceType):
        atoms = type_.element.atoms
        if flow.elements is not None and len(flow.elements) == len(atoms):
            return sequence(map(declared, flow.elements, atoms), flow)
        elements = [declared(mixed(flow), atom) for atom in atoms]
        # Tensors that have no axis for the rows are one row each.
        is_one = Trait.DATA in flow.traits and not any(x.has_row_axis for x in elements)
        return sequence((x.having(Trait.ONE_ROW, is_one) for x in elements), flow)
    assert isinstance(type_, TensorType)
    if type_.shape is None:
        is_unknown = flow.shape is None and Trait.DATA in flow.traits
        return flow.having(Trait.UNFOLLOWED, is_unknown)
    if flow.shape is None or len(flow.shape) != len(type_.shape):
        shape: list[Size] = list(type_.shape)
        if Trait.DATA in flow.traits and shape[:1] == [None]:
            shape[0] = ROWS
    else:
        pairs = zip(flow.shape, type_.shape, strict=True)
        is_fixed = Trait.FIXED in flow.traits
        shape = [x if size is None or (is_fixed and x == ROWS) else size for x, size in pairs]
    return flow.shaped(shape).having(Trait.SLOTS, flow.has_row_axis and ROWS not in shape)


def count_of(shape: Iterable[Size] | None) -> int | None:
    """The number of entries in a shape, if that is fixed."""
    sizes = _bounded(shape)
    if sizes is None or not all(isinstance(size, int) for size in sizes):
        return None
    return math.prod(size for size in sizes if isinstance(size, int))


def _bounded(sizes: Iterable[Size] | None) -> Shape | None:
    if sizes is None:
        return None
    first = tuple(itertools.islice(sizes, MOST_AXES + 1))
    return first if len(first) <= MOST_AXES else None
