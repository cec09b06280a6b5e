"""Makes the plan for a variant of a client stage, on a driver or a worker."""

from fedra.errors import TypeCheckError
from fedra.ir.leaf import Effect
from fedra.planner.lockstep.looping import LoopingMachine
from fedra.planner.lockstep.opened import Opener, UnsuitableError
from fedra.planner.lockstep.plans import LockstepPlan, Variant
from fedra.planner.lockstep.unrolling import UnrollingMachine
from fedra.planner.stages import ClientStage


def why_not_rewrite(stage: ClientStage) -> str | None:
    """What keeps a stage's clients in their order and one at a time, whatever its leaves hold."""
    if not all(fold.combiner for fold in stage.folds):
        return "an aggregation may depend on the order of the clients"
    return "a leaf draws random numbers without a seed" if Effect.RANDOM in stage.effects else None


def plan_lockstep(stage: ClientStage, open_leaf: Opener, variant: Variant) -> LockstepPlan:
    """The plan for a variant of a stage. It raises `UnsuitableError` if there can be none."""
    if reason := why_not_rewrite(stage):
        raise UnsuitableError(reason)
    machine = LoopingMachine if variant.unrolled is None else UnrollingMachine
    try:
        return machine(stage, open_leaf, variant).plan()
    except TypeCheckError:
        raise UnsuitableError("the shapes inside a leaf are not known well enough") from None
