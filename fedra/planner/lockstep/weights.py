"""Follows one matrix around a client's loop, for the planner on a driver or a worker.

A factored weight is its first value, plus a multiple of each matrix that it drifts along, plus the
product of the factors that its steps have piled up. The loop carries only those multiples and
factors. Which of them there are is found by tracing the loop's body until nothing new turns up.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import attrs

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array, to_array
from fedra.arrays.graph import Node, placeholder
from fedra.planner.lockstep.factors import Coefficient, Combination, Factor, Outer, Term, Whole
from fedra.planner.lockstep.opened import is_like_a_weight, name_of
from fedra.planner.lockstep.plans import Lookups
from fedra.planner.lockstep.tracing import Tracer
from fedra.types import TensorType

# A smaller matrix stays in the cache anyway, and factors would only add ops.
LEAST_ENTRIES = 4096
# Factors stop paying when they have this many times the entries of a dense layer's kernel.
_MOST_GROWTH = 2.5
# Each step copies and reads the rows looked up so far, so they must be few beside the table's.
_MOST_SHARE_OF_TABLE = 0.25

# For the left and the right factor, its width if it is one-hot.
Kind = tuple[int | None, int | None]


class NotFactoredError(Exception):
    """The reason that a weight must be formed."""


class Carried(NamedTuple):
    """A tensor that a loop carries: its placeholder, its first value and its next one."""

    current: Node
    first: Node
    following: Node


def why_not_factor(type_: TensorType) -> str | None:
    """What a tensor's type alone has against keeping it as factors, if anything."""
    if len(type_.shape or ()) != 2:
        return "it is not a matrix"
    if not is_like_a_weight(type_):
        return "factors would not be rounded to 16 bits at each step"
    return "it is small" if math.prod(type_.static_shape or ()) < LEAST_ENTRIES else None


@attrs.define
class FactoredWeight:
    """A matrix that a loop carries as factors.

    Args:
        trial_rows: The number of rows in a batch, in the shapes that the tracer knows.

    Attributes:
        node: What stands for it within the loop, and after it.
        carried: The multiples and factors that the loop carries. `finish` sets this and the rest.
        most_rows: As for a `Weight`. So is `lookups`.
    """

    _tracer: Tracer
    _first: Combination
    _trial_rows: int
    node: Node = attrs.field(init=False)
    carried: list[Carried] = attrs.Factory(list)
    most_rows: float = math.inf
    lookups: Lookups | None = None
    _drifts: dict[Term, Array] = attrs.Factory(dict)
    _piled: dict[Kind, Outer] = attrs.Factory(dict)

    @property
    def placeholders(self) -> list[Node]:
        piles = [x for term in self._piled.values() for x in term.nodes]
        return [x.node for x in self._drifts.values()] + piles

    def start(self) -> Node:
        """Its node, for one more trace of the loop's body."""
        piled = ((term, 1.0) for term in self._piled.values())
        changes = Combination(self._first.type, [*self._drifts.items(), *piled])
        self.node = self._tracer.factored(self._first + changes)
        return self.node

    def learn(self, following: Node, is_invariant: Callable[[Term], bool]) -> bool:
        """Makes room for each term of its next value. Says whether the body needs another trace."""
        before, changes = len(self.placeholders), self._changes(following)
        for pile in self._piled.values():
            if pile not in changes:
                raise NotFactoredError("a step does not build on the one before")
            del changes[pile]
        for term in changes:
            if is_invariant(term):
                self._drifts.setdefault(term, self._new_scalar())
            elif isinstance(term, Whole):
                raise NotFactoredError(f"its update comes from {name_of(term.node)}, not a product")
            elif _kind_of(term) not in self._piled:
                self._piled[_kind_of(term)] = Outer(*map(self._new_factor, term, self._first.shape))
        return len(self.placeholders) > before

    def finish(self, following: Node) -> None:
        """Works out what the loop carries, once `learn` has found nothing new."""
        changes = self._changes(following)
        for term, multiple in self._drifts.items():
            values = (to_array(x, multiple.dtype).node for x in (0.0, changes.pop(term, 0.0)))
            self.carried.append(Carried(multiple.node, *values))
        decays = {kind: changes.pop(term) for kind, term in self._piled.items()}
        for kind, piled in self._piled.items():
            added = {term: c for term, c in changes.items() if _kind_of(term) == kind}
            self._pile(piled, decays[kind], added)

    def _pile(self, piled: Outer, decay: Coefficient, added: dict[Term, Coefficient]) -> None:
        shape, dtype = self._first.shape, self._first.type.dtype
        parts = [(piled, decay), *added.items()]
        terms = [term.scaled(c, shape, dtype) for term, c in parts if type(term) is Outer]
        for side, node in enumerate(piled.nodes):
            pile = Array(node)
            rows = [to_array(Array(term.nodes[side]), pile.dtype) for term in terms]
            empty = xp.zeros((0, *pile.shape[1:]), dtype=pile.dtype)
            self.carried.append(Carried(node, empty.node, xp.concat(rows).node))
        # How many rows each row of a batch adds to the factors, such as its number of tokens.
        lengths = (max(self._tracer.shape_of(x)[0] for x in term.nodes) for term in added)
        added_rows = max(1, sum(lengths))
        growth = added_rows / self._trial_rows
        if table_rows := piled.left.one_hot_width or piled.right.one_hot_width:
            earlier = self.lookups.ids_per_row if self.lookups else 0
            self.lookups = Lookups(table_rows, math.prod(shape) // table_rows, earlier + growth)
        most = _MOST_SHARE_OF_TABLE * table_rows if table_rows else most_factor_rows(shape)
        self.most_rows = min(self.most_rows, most / growth)
        for node, width in zip(piled.nodes, shape, strict=True):
            self._tracer.note_shape(node, (added_rows, width)[: Array(node).ndim])

    def _changes(self, following: Node) -> dict[Term, Coefficient]:
        return (self._tracer.combination(following) - self._first).coefficients()

    def _new_scalar(self) -> Array:
        return Array(placeholder(TensorType(self._first.type.dtype)))

    def _new_factor(self, like: Factor, width: int) -> Factor:
        if like.is_one_hot:
            return like._replace(node=placeholder(TensorType("int64", [None])))
        return Factor(placeholder(TensorType(self._first.type.dtype, [None, width])))


def most_factor_rows(shape: tuple[int, ...]) -> float:
    return _MOST_GROWTH * math.prod(shape) / sum(shape)


def _kind_of(term: Term) -> Kind:
    assert isinstance(term, Outer)
    return term.left.one_hot_width, term.right.one_hot_width
