"""Finds the sums that a backend may first try in float32, on a driver or a worker.

Widening each client's model to float64 would cost a third of a small round. So a fused loop sums
each run of clients in float32, and widens only that sum. A sum that comes out infinite or NaN may
be wrong, and the shard is then run again with the plain loop.
"""

from fedra.ir.leaf import Effect
from fedra.planner.accumulators import FLOAT32
from fedra.planner.exchanges import Addend
from fedra.planner.stages import ClientStage
from fedra.planner.steps import holds_few_numbers
from fedra.types import TensorType

# A product with a positive weight below this could underflow in float32.
LEAST_WEIGHT = 2.0**-24


def quick_sums(stage: ClientStage) -> dict[int, Addend]:
    """The lanes of the state that are sums of large float32 tensors, with what is added to each."""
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
