"""Says what is done with each weight that a stage trains, for `Runtime.explain` on the driver."""

import math
from typing import Literal, NamedTuple

import attrs

from fedra.planner.lockstep.opened import Opener, UnsuitableError
from fedra.planner.lockstep.planning import plan_lockstep
from fedra.planner.lockstep.plans import Variant, Weight
from fedra.planner.lockstep.schedule import Limits
from fedra.planner.stages import ClientStage
from fedra.types import TensorType

Method = Literal["factors", "lockstep", "one by one"]

TOO_LARGE = "a group's weights would not fit in the cache"
# A limit on batches beyond this is not worth a mention.
_ANY_BATCH = 64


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
        groups = _groups_of(stage, open_leaf, limits)
    except UnsuitableError as error:
        groups = _Groups(why_not=str(error))
    return tuple(WeightExplanation(x.type, *_verdict(x, groups, limits)) for x in weights)


class _Groups(NamedTuple):
    """Which clients go in groups. `proviso` is a clause about anything else that they need."""

    why_not: str | None = None
    most_rows: float = math.inf
    proviso: str = ""


def _groups_of(stage: ClientStage, open_leaf: Opener, limits: Limits) -> _Groups:
    survey = plan_lockstep(stage, open_leaf, Variant(is_for_groups=True))
    if not limits.has_room_for(survey):
        return _Groups(why_not=TOO_LARGE)
    needs = []
    if (batch := limits.largest_batch_for(survey)) < _ANY_BATCH:
        needs.append(f"batches of up to about {math.floor(batch)} rows")
    if steps := limits.least_steps_for(stage):
        needs.append(f"a shard with {steps} steps in all")
    proviso = f"; groups need {' and '.join(needs)}" if needs else ""
    # With more rows than pay for it, a weight is formed, and that may leave no room for a group.
    paying = {at: x.most_rows for at, x in enumerate(survey.weights) if x.why_formed is None}
    for rows in sorted(set(paying.values()) - {math.inf}):
        formed = frozenset(at for at, most in paying.items() if most <= rows)
        if not limits.has_room_for(plan_lockstep(stage, open_leaf, Variant(True, formed))):
            return _Groups(most_rows=rows, proviso=proviso)
    return _Groups(proviso=proviso)


def _verdict(weight: Weight, groups: _Groups, limits: Limits) -> tuple[Method, str]:
    if weight.why_formed and groups.why_not:
        return "one by one", f"{weight.why_formed}, and {groups.why_not}"
    if weight.why_formed:
        return "lockstep", weight.why_formed + groups.proviso
    if limits.factors_alone and weight.pays_alone:
        where = "alone" if groups.why_not else "in groups or alone"
        return "factors", f"for clients {_sizes_for(weight, math.inf)}, {where}"
    if groups.why_not:
        return "one by one", f"{groups.why_not}, and factors of this size pay only in a group"
    sizes = _sizes_for(weight, groups.most_rows)
    return "factors", f"for groups of clients {sizes}{groups.proviso}"


def _sizes_for(weight: Weight, most_rows: float) -> str:
    """The clients for which factors pay, as words that follow "clients"."""
    most_rows = min(most_rows, weight.most_rows)
    if most_rows == math.inf:  # No step adds to its factors.
        return "of any size"
    sizes = f"with up to {math.floor(most_rows):,} rows"
    if weight.lookups is None:
        return sizes
    return f"{sizes}, and rows times batch size up to {math.floor(weight.lookups.most_pairs):,}"
