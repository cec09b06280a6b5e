"""The stages that the planner cuts a program into, as plain data that tests can store.

This is the only place where `tests/release` reaches Fedra's internals. When the planner moves,
change how this module reads a plan, and never what it gives.
"""

from fedra.planner.plans import plan_for
from fedra.planner.stages import ClientStage, ServerStage


def describe_stages(computation):
    """All that a driver and a worker must agree on when each plans a program for itself.

    Values that pass between stages are numbered in the order in which they first appear. So two
    values of one type cannot change places unnoticed.
    """
    plan = plan_for(computation.definition)
    known = {}

    def numbers(slots):
        return " ".join(str(known.setdefault(slot, len(known))) for slot in slots)

    def describe(phase):
        if isinstance(phase, ServerStage):
            takes, gives = numbers(phase.block.parameters), numbers(phase.block.results)
            return {"at": "server", **_identity(phase), "takes": takes, "gives": gives}
        if isinstance(phase, ClientStage):
            return {
                "at": "clients",
                **_identity(phase),
                "shared": numbers(phase.shared),
                "takes": [numbers(bundle.slots) for bundle in phase.bundles],
                "aggregates": [f"{fold.operator}: {numbers(fold.outputs)}" for fold in phase.folds],
                "secure": " ".join(map(str, phase.secure_lanes)),
                "keeps": numbers(phase.kept.slots),
                "returns": [numbers(fetch.outputs) for fetch in phase.fetches],
                "merge": _identity(phase.merge),
            }
        return {
            "at": "selection",
            **_identity(phase.lookup),
            "takes": numbers([phase.keys, *phase.lookup.block.parameters[1:]]),
            "gives": numbers(phase.bundle.slots),
        }

    return {
        "parameters": [numbers(getattr(part, "slots", [part])) for part in plan.parameters],
        "stages": [describe(phase) for phase in plan.phases],
        "results": numbers(plan.results),
    }


def _identity(stage):
    leaves = sorted(f"{leaf.name}:{leaf.digest[:8]}" for leaf in stage.leaves)
    return {"index": stage.index, "type": str(stage.type_signature), "leaves": " ".join(leaves)}
