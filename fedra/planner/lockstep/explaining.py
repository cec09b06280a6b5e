"""Says what is done with each weight that a stage trains, for `Runtime.explain` on the driver."""

import math
from typing import Literal

import attrs

from fedra.planner.lockstep.opened import Opener, UnsuitableError
from fedra.planner.lockstep.planning import plan_lockstep
from fedra.planner.lockstep.plans import Variant, Weight
from fedra.planner.lockstep.schedule import Limits
from fedra.planner.stages import ClientStage
from fedra.types import TensorType

Method = Literal["factors", "lockstep", "one by one"]

TOO_LARGE = "a group's weights would not fit in the cache"


@attrs.frozen
class WeightExplanation:
    """The quickest way that is open to one weight. Clients whose shapes do not suit go one by one.

    Attributes:
        method: "factors" if no client's copy of the weight is formed. Otherwise "lockstep" if a
            group's copies are updated together, or else "one by one".
        why: Which clients get factors, or why none do.
    """

    type: TensorType
    method: Method
    why: str


def all_alike(stage: ClientStage, method: Method, why: str) -> tuple[WeightExplanation, ...]:
    return tuple(WeightExplanation(type_, method, why) for type_ in stage.trained)


def explained(
    stage: ClientStage, open_leaf: Opener, limits: Limits
) -> tuple[WeightExplanation, ...]:
    if not stage.trained:
        return ()
    try:
        weights = plan_lockstep(stage, open_leaf, Variant(is_for_groups=False)).weights
    except UnsuitableError as error:
        return all_alike(stage, "one by one", str(error))
    try:
        plan = plan_lockstep(stage, open_leaf, Variant(is_for_groups=True))
        why_alone = None if limits.has_room_for(plan) else TOO_LARGE
    except UnsuitableError as error:
        why_alone = str(error)
    return tuple(WeightExplanation(x.type, *_verdict(x, why_alone, limits)) for x in weights)


def _verdict(weight: Weight, why_alone: str | None, limits: Limits) -> tuple[Method, str]:
    if weight.why_formed and why_alone:
        return "one by one", f"{weight.why_formed}, and {why_alone}"
    if weight.why_formed:
        return "lockstep", weight.why_formed
    rows = f"with up to {math.floor(weight.most_rows):,} rows"
    if limits.factors_alone and weight.pays_alone:
        return "factors", f"for clients {rows}, {'alone' if why_alone else 'in groups or alone'}"
    if why_alone:
        return "one by one", f"{why_alone}, and factors of this size pay only in a group"
    return "factors", f"for groups of clients {rows}"
