"""The ways to rewrite a client stage, and what comes of one, on a driver or a worker."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from fedra.planner.stages import ClientStage
from fedra.planner.steps import Compute, Loop
from fedra.types import TensorType

# Alone, a client gains from factors only if its own copy of a weight would not stay in the cache,
# or if most of that would never be read.
_LEAST_MATRIX_ALONE, _LEAST_TABLE_ALONE = 2**20, 2**17


@attrs.frozen
class Weight:
    """What is done with a tensor that a client trains.

    Attributes:
        most_rows: The most rows that a client can have for factors to pay.
        why_formed: The reason that it is not kept as factors, or None if it is.
        is_table: Whether it is kept as the rows that a client has looked up.
    """

    type: TensorType
    most_rows: float = 0
    why_formed: str | None = None
    is_table: bool = False

    @property
    def entries(self) -> int:
        return math.prod(self.type.static_shape or ())

    @property
    def pays_alone(self) -> bool:
        """Whether factors are quicker even for a client that is in no group."""
        return self.entries >= (_LEAST_TABLE_ALONE if self.is_table else _LEAST_MATRIX_ALONE)

    def with_norm(self) -> "Weight":
        """A norm takes a product of all pairs of rows in double precision, so fewer rows pay."""
        return self if self.is_table else attrs.evolve(self, most_rows=self.most_rows / 10)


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
    """An estimate of the bytes that one client needs."""

    fixed: int
    per_batch_row: float
    per_piled_row: float

    def of(self, batch: int, rows: Any) -> Any:
        return self.fixed + self.per_batch_row * batch + self.per_piled_row * rows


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

    @property
    def ops_in_loops(self) -> int:
        loops = (step for step in self.stage.step.steps if isinstance(step, Loop))
        steps = (step for loop in loops for step in loop.body.steps)
        return sum(len(step.graph.nodes) for step in steps if isinstance(step, Compute))
