"""The ways to rewrite a client stage, and what comes of one, on a driver or a worker."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedra.planner.stages import ClientStage
from fedra.planner.steps import Compute, Loop
from fedra.types import TensorType

# Alone, a client gains from factors only if its own copy of a weight would not stay in the cache,
# or if most of that would never be read.
_LEAST_MATRIX_ALONE, _LEAST_TABLE_ALONE = 2**20, 2**17
# Comparing two ids takes as long as multiplying this many entries of a row does, and a step on a
# formed table as long for each entry as multiplying that many.
_COMPARING, _STEPPING = 100, 40
# A norm takes a product of all pairs of rows in double precision, so this many times fewer pay.
_NORM_COST = 10
_BYTES_FOR_A_PAIR = 16


class Lookups(NamedTuple):
    """How a table is read. With factors, each id is compared with all of a client's earlier ones.

    Attributes:
        ids_per_row: How many ids there are in a row of a batch, such as its number of tokens.
        has_norm: Whether the norm of the change is taken, which compares all the ids at once.
    """

    table_rows: int
    width: int
    ids_per_row: float
    has_norm: bool = False

    @property
    def most_pairs(self) -> float:
        """The greatest product of a client's rows and its batch size for which factors pay."""
        pairs = 2 * _STEPPING * self.table_rows * self.width / (_COMPARING + self.width)
        return pairs / self.ids_per_row**2 / (_NORM_COST if self.has_norm else 1)

    def bytes_for(self, batch: int, rows: Any) -> Any:
        """The memory for the comparisons that a client makes at once."""
        return _BYTES_FOR_A_PAIR * self.ids_per_row**2 * rows * (rows if self.has_norm else batch)


@attrs.frozen
class Weight:
    """What is done with a tensor that a client trains.

    Attributes:
        most_rows: The most rows that a client can have for factors to pay, whatever its batches.
        why_formed: The reason that it is not kept as factors, or None if it is.
        lookups: If it is kept as the rows that a client has looked up, what those cost.
    """

    type: TensorType
    most_rows: float = 0
    why_formed: str | None = None
    lookups: Lookups | None = None

    @property
    def entries(self) -> int:
        return math.prod(self.type.static_shape or ())

    @property
    def pays_alone(self) -> bool:
        """Whether factors are quicker even for a client that is in no group."""
        return self.entries >= (_LEAST_TABLE_ALONE if self.lookups else _LEAST_MATRIX_ALONE)

    def pays_for(self, batch: int, rows: Any) -> Any:
        """Whether factors pay for clients with some numbers of rows, in batches of some size."""
        most_pairs = self.lookups.most_pairs if self.lookups else math.inf
        return (rows <= self.most_rows) & (np.minimum(batch, rows) * rows <= most_pairs)

    def with_norm(self) -> "Weight":
        """The same weight in a stage that takes the norm of its change, as clipping does."""
        if self.lookups is None:
            return attrs.evolve(self, most_rows=self.most_rows / _NORM_COST)
        # The pairs of ids must not outnumber the entries of the table.
        most_rows = min(self.most_rows, math.sqrt(self.entries) / self.lookups.ids_per_row)
        return attrs.evolve(self, most_rows=most_rows, lookups=self.lookups._replace(has_norm=True))


def may_pay_alone(type_: TensorType) -> bool:
    """Whether a matrix is large enough for factors without a group, at least if it is a table."""
    return Weight(type_).entries >= _LEAST_TABLE_ALONE


class Variant(NamedTuple):
    """One way to rewrite a stage.

    Attributes:
        is_for_groups: Whether the new stage takes groups of clients, or one client at a time.
        formed: The numbers of the weights for which factors are not to be tried.
        masks: Whether a client that is left out may have factors that are not finite. If not, such
            a client makes the stage fail.
        unrolled: For a stage without loops, the number of elements in each of a client's sequences.
    """

    is_for_groups: bool
    formed: frozenset[int] = frozenset()
    masks: bool = False
    unrolled: int | None = None


class Memory(NamedTuple):
    """An estimate of the bytes that one client needs.

    Attributes:
        per_batch_row: What each row of a batch adds to the client's largest tensor.
        per_row_and_op: What it adds to the result of an op in a loop, on average.
        shared: The largest tensor that such an op reads, among those that all clients share.
    """

    fixed: int
    per_batch_row: float
    per_piled_row: float
    per_row_and_op: float
    shared: int


@attrs.frozen(eq=False)
class LockstepPlan:
    """A rewritten stage, with what is needed to choose its clients.

    Attributes:
        has_doubts: Whether it adds some values up in less precision than the original does.
    """

    variant: Variant
    stage: ClientStage
    weights: Sequence[Weight]
    memory: Memory
    has_doubts: bool
    takes_one_row: bool

    def bytes_for(self, batch: int, rows: Any) -> Any:
        """About how much memory clients with some numbers of rows each need."""
        fixed, per_batch_row, per_piled_row, *_ = self.memory
        lookups = sum(x.lookups.bytes_for(batch, rows) for x in self.weights if x.lookups)
        return fixed + per_batch_row * batch + per_piled_row * rows + lookups

    @property
    def ops_in_loops(self) -> int:
        loops = (step for step in self.stage.step.steps if isinstance(step, Loop))
        steps = (step for loop in loops for step in loop.body.steps)
        return sum(len(step.graph.nodes) for step in steps if isinstance(step, Compute))
