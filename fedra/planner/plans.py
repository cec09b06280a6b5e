"""Schedules a lowered program into stages, in the same way on the driver and on each worker.

A round here is one exchange with the clients, and one call may take several. Each is a server
stage, any selections, and a client stage. Server steps and exchanges go in the earliest round that
they can, for the fewest rounds. Client steps go in the latest, so that as few per-client values as
possible wait between rounds.
"""

import collections
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import attrs
import cachetools

from fedra.attributes import cached_property
from fedra.formats.effects import effects_of
from fedra.ir.leaf import Effect
from fedra.ir.operators import KEY
from fedra.ir.program import Function
from fedra.planner.exchanges import AtClients, Bundle, Fetch, Fold, Node, Scatter
from fedra.planner.lowering import Lowered, lower
from fedra.planner.stages import ClientStage, SelectStage, ServerStage, Stage, bundle_of
from fedra.planner.steps import Block, Constant, Loop, Slot, Slots, Step, leaves_in
from fedra.types import SequenceType
from fedra.values.columns import Atom

Phase = ServerStage | SelectStage | ClientStage
StageT = TypeVar("StageT", bound=Stage)

# The input of a client stage in a program that has no per-client parameter.
COHORT = bundle_of(())


@attrs.frozen(eq=False, slots=False)
class Plan:
    """The stages of a function, with the order in which to run them.

    Attributes:
        parameters: Where each part of the argument goes.
        constants: The slots whose values are known before anything runs.
        phases: The stages that the driver starts, in order.
        results: Where each part of the result is found.
        stages: Every stage by index, with those that merge states or look up keys.
    """

    parameters: tuple[Slot | Bundle, ...]
    constants: Mapping[Slot, Atom]
    phases: tuple[Phase, ...]
    results: Slots
    stages: tuple[Stage, ...]

    @cached_property
    def client_stages(self) -> list[ClientStage]:
        return [phase for phase in self.phases if isinstance(phase, ClientStage)]


_plans: cachetools.LRUCache[str, Plan] = cachetools.LRUCache(128)
_lock = threading.Lock()


def known_plan(function: Function) -> Plan | None:
    """The plan for a function if it is cached, and otherwise None."""
    with _lock:
        return _plans.get(function.digest)


def plan_for(function: Function) -> Plan:
    """Plans a function once. A driver and a worker always arrive at the same stages."""
    plan = known_plan(function) or _Scheduler(function, lower(function)).plan()
    with _lock:
        return _plans.setdefault(function.digest, plan)


def forget_plan(digest: str) -> None:
    """Frees the plan of the function with a digest. It is made again if it is needed."""
    with _lock:
        _plans.pop(digest, None)


def _schedule(lowered: Lowered) -> dict[Node, int]:
    """The round of each node that is needed, in program order."""
    # A forward pass finds the earliest round in which each node has its inputs.
    ready: dict[Slot, int] = collections.defaultdict(int)
    earliest = {}
    for node in lowered.nodes:
        earliest[node] = max((ready[slot] for slot in node.inputs), default=0)
        delay = 1 if isinstance(node, Fold | Fetch) else 0  # The server gets these a round later.
        ready.update(dict.fromkeys(node.outputs, earliest[node] + delay))
    # A backward pass drops what is not needed, and puts off each client step until its first use.
    first_use = dict.fromkeys(lowered.results, 0)
    rounds = {}
    for node in reversed(lowered.nodes):
        uses = [first_use[slot] for slot in node.outputs if slot in first_use]
        if uses or _must_run(node):
            rounds[node] = min(uses) if uses and isinstance(node, AtClients) else earliest[node]
            for slot in node.inputs:
                first_use[slot] = min(rounds[node], first_use.get(slot, rounds[node]))
    return dict(reversed(rounds.items()))


def _must_run(node: Node) -> bool:
    """Whether a node matters even if nothing uses its results."""
    step = node.step if isinstance(node, AtClients) else node
    leaves = leaves_in(Block((), [step], ())) if isinstance(step, Step) else ()
    return bool(effects_of(*leaves) & (Effect.ASSERTION | Effect.EXTERNAL))


def _concatenated(blocks: Sequence[Block]) -> Block:
    return Block(
        [slot for block in blocks for slot in block.parameters],
        [step for block in blocks for step in block.steps],
        [slot for block in blocks for slot in block.results],
    )


class _Scheduler:
    """The builder of one plan. It groups the nodes of each round into stages."""

    def __init__(self, function: Function, lowered: Lowered) -> None:
        self._function = function
        self._lowered = lowered
        self._rounds = _schedule(lowered)
        self._stages: list[Stage] = []
        self._bundles = [part for part in lowered.parameters if isinstance(part, Bundle)]
        self._bundle_of_slot = {slot: bundle for bundle in self._bundles for slot in bundle.slots}
        self._readers: dict[Slot, list[Node]] = collections.defaultdict(list)
        for node in self._rounds:
            for slot in node.inputs:
                self._readers[slot].append(node)

    def plan(self) -> Plan:
        constants: dict[Slot, Atom] = {}
        rounds: dict[int, list[Node]] = collections.defaultdict(list)
        for node, round_ in self._rounds.items():
            if isinstance(node, Constant):
                constants.update(zip(node.outputs, node.atoms, strict=True))
            else:
                rounds[round_].append(node)
        phases: list[Phase] = []
        for _, nodes in sorted(rounds.items()):
            if steps := [node for node in nodes if isinstance(node, Step)]:
                phases.append(self._server_stage((), steps, self._needed_outside(steps, steps)))
            phases += [self._select_stage(node) for node in nodes if isinstance(node, Scatter)]
            if work := [node for node in nodes if isinstance(node, AtClients | Fold | Fetch)]:
                phases.append(self._client_stage(work))
        lowered = self._lowered
        return Plan(
            lowered.parameters, constants, tuple(phases), lowered.results, tuple(self._stages)
        )

    def _needed_outside(self, writers: Iterable[Node], inside: Iterable[Node]) -> Slots:
        """The outputs of `writers` that something other than the nodes `inside` needs."""
        nodes, results = set(inside), set(self._lowered.results)
        return tuple(
            slot
            for writer in writers
            for slot in writer.outputs
            if slot in results or not nodes.issuperset(self._readers[slot])
        )

    def _server_stage(
        self, parameters: Slots, steps: Sequence[Step], results: Slots
    ) -> ServerStage:
        """Adds a stage, whose further parameters are the slots that it reads from outside."""
        free = Block(parameters, steps, results).free
        closed = Block(parameters + free, steps, results)
        return self._added(ServerStage(self._function, len(self._stages), closed))

    def _select_stage(self, scatter: Scatter) -> SelectStage:
        keys, table = Slot(SequenceType(KEY)), Slot(scatter.bundle.type.member)
        lookup = self._server_stage((keys,), [Loop(scatter.lookup, keys, None, (table,))], (table,))
        self._bundle_of_slot.update(dict.fromkeys(scatter.outputs, scatter.bundle))
        return SelectStage(scatter.keys, lookup, scatter.bundle)

    def _client_stage(self, nodes: Sequence[AtClients | Fold | Fetch]) -> ClientStage:
        work = [node for node in nodes if isinstance(node, AtClients)]
        folds = tuple(node for node in nodes if isinstance(node, Fold))
        fetches = tuple(node for node in nodes if isinstance(node, Fetch))
        kept = bundle_of(self._needed_outside(work, nodes))
        start = _concatenated([fold.start for fold in folds])
        accumulate = _concatenated([fold.accumulate for fold in folds])
        step = Block(
            accumulate.parameters,
            [*(node.step for node in work), *accumulate.steps],
            [*accumulate.results, *kept.slots, *(slot for f in fetches for slot in f.inputs)],
        )

        # One stage merges for all the folds. It takes all their left states, then the right ones.
        lefts = tuple(slot for f in folds for slot in f.merge.parameters[: len(f.outputs)])
        rights = tuple(slot for f in folds for slot in f.merge.parameters[len(f.outputs) :])
        merges = _concatenated([fold.merge for fold in folds])
        merge = self._server_stage(lefts + rights, merges.steps, merges.results)

        # Each slot that is read either differs between clients, and is in a bundle, or is shared.
        read = dict.fromkeys(start.free + step.free + merges.free)
        shared = tuple(slot for slot in read if slot not in self._bundle_of_slot)
        per_client = [slot for slot in read if slot in self._bundle_of_slot]
        bundles = list(dict.fromkeys(self._bundle_of_slot[slot] for slot in per_client))
        if not bundles:  # Even if it reads nothing of theirs, a stage must know the clients.
            bundles = [self._bundles[0] if self._bundles else COHORT]
        kept = attrs.evolve(kept, kept_by=len(self._stages))
        self._bundle_of_slot.update(dict.fromkeys(kept.slots, kept))
        stage = ClientStage(
            self._function,
            len(self._stages),
            shared=shared,
            bundles=tuple(bundles),
            start=start,
            step=step,
            merge=merge,
            merge_shared=merge.block.parameters[len(lefts + rights) :],
            folds=folds,
            fetches=fetches,
            kept=kept,
        )
        return self._added(stage)

    def _added(self, stage: StageT) -> StageT:
        self._stages.append(stage)
        return stage
