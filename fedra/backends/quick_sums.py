"""The sums that a backend may first try in float32, on a driver or a worker.

Widening each client's model to float64 would cost a third of a small round. So a fused loop sums
each run of clients in float32, and widens only that sum. A sum that comes out infinite or NaN may
be wrong, and the shard is then run again with the plain loop.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.ir.leaf import Effect
from fedra.planner.accumulators import FLOAT32, FLOAT64
from fedra.planner.exchanges import Addend
from fedra.planner.stages import ClientStage
from fedra.planner.steps import Block, Compute, Slot, Slots, holds_few_numbers
from fedra.types import TensorType

# A product with a positive weight below this could underflow in float32.
_LEAST_WEIGHT = 2.0**-24


class QuickSums(NamedTuple):
    """The blocks of a loop over runs of clients. Within a run, the state is *narrow*.

    Attributes:
        lanes: The positions in the state of the sums that are float32 while it is narrow.
        begin: Takes the state, and gives the narrow state that a run starts with.
        step: Is like the stage's own step, but takes and gives a narrow state.
        end: Takes the state from before a run and then the narrow one, and gives the next state.
    """

    lanes: Collection[int]
    begin: Block
    step: Block
    end: Block

    def can_be_trusted(self, state: Sequence[Any]) -> bool:
        """Whether the sums in a shard's final state are all finite."""
        return all(np.isfinite(state[lane]).all() for lane in self.lanes)


def quick_sums(stage: ClientStage) -> QuickSums | None:
    """The blocks for a stage, or None if it has no sums of large float32 tensors."""
    if not (addends := _addends(stage)):
        return None
    wide = stage.step.parameters
    narrow = _replaced(wide, {lane: Slot(addend.value.type) for lane, addend in addends.items()})
    return QuickSums(
        tuple(addends),
        Block(wide, [_zeros(narrow[lane]) for lane in addends], narrow),
        _narrow_step(stage.step, addends, narrow),
        _end_of_run(wide, narrow, addends),
    )


def _addends(stage: ClientStage) -> dict[int, Addend]:
    if stage.sums_in_float32:  # Beside the sum of a large model, the others take almost no time.
        return {}
    if Effect.RANDOM in stage.effects:  # A shard may be run again, and must not draw again.
        return {}
    found, first_lane = {}, 0
    for fold in stage.folds:
        for addend in fold.addends:
            type_ = addend.value.type
            is_float32 = isinstance(type_, TensorType) and type_.dtype == FLOAT32
            if is_float32 and not holds_few_numbers(addend.value):
                found[first_lane + addend.lane] = addend
        first_lane += len(fold.outputs)
    return found


def _narrow_step(step: Block, addends: Mapping[int, Addend], narrow: Slots) -> Block:
    # What the step itself adds to the float64 lanes is never read, so the backend prunes it.
    steps = [*(_zeros(step.parameters[lane]) for lane in addends), *step.steps]
    sums = {lane: Slot(narrow[lane].type) for lane in addends}
    for lane, addend in addends.items():
        weight = (addend.weight,) if addend.weight else ()
        steps.append(Compute(_added, (narrow[lane], addend.value, *weight), (sums[lane],)))
    return Block(narrow, steps, _replaced(step.results, sums))


def _end_of_run(wide: Slots, narrow: Slots, lanes: Collection[int]) -> Block:
    before = [Slot(slot.type) for slot in wide]
    sums = {lane: Slot(wide[lane].type) for lane in lanes}
    steps = [Compute(_widened, (before[lane], narrow[lane]), (sums[lane],)) for lane in lanes]
    return Block([*before, *narrow], steps, _replaced(narrow, sums))


def _replaced(slots: Slots, others: Mapping[int, Slot]) -> Slots:
    return tuple(others.get(lane, slot) for lane, slot in enumerate(slots))


def _zeros(slot: Slot) -> Compute:
    type_: Any = slot.type
    return Compute(lambda: [xp.zeros(type_.shape, dtype=type_.dtype)], (), (slot,))


def _added(total: Array, value: Array, weight: Array | None = None) -> list[Array]:
    """A weight so small that products with it could underflow makes the sum NaN."""
    if weight is None:
        return [total + value]
    is_tiny = (weight > 0) & (weight < _LEAST_WEIGHT)
    return [total + value * xp.where(is_tiny, np.float32(np.nan), xp.astype(weight, FLOAT32))]


def _widened(total: Array, of_run: Array) -> list[Array]:
    return [total + xp.astype(of_run, FLOAT64)]
