"""Implements `Runtime.explain`: the driver works out where and how each stage would run."""

import asyncio
from collections.abc import Iterator, Mapping
from typing import Literal

import attrs

from fedra.backends import registry
from fedra.backends.offloading import SubgraphReport
from fedra.backends.protocol import Backend, LockstepBackend, OptionalBackend, label_of
from fedra.backends.splitting import Split
from fedra.executors.context import SERVER_NAME, CallContext, call_context
from fedra.executors.device.compilation import Compiler
from fedra.executors.device.executor import DeviceExecutor
from fedra.executors.device.routing import Choice, Route, Runnable
from fedra.executors.device.tuning import Candidate, Tuner
from fedra.executors.federating.fleet import Fleet
from fedra.executors.tasks import planned
from fedra.ir.program import Function
from fedra.planner.lockstep.explaining import WeightExplanation, all_alike
from fedra.planner.plans import Plan
from fedra.planner.stages import ClientStage, SelectStage


@attrs.frozen
class LeafExplanation:
    """The choice of a backend for one leaf, if any takes it, and why earlier ones refused it.

    Attributes:
        subgraphs: If the leaf is split between backends, how much the first of them takes.
    """

    name: str
    backend: str | None
    refusals: tuple[str, ...]
    subgraphs: tuple[SubgraphReport, ...] = ()


@attrs.frozen
class StageExplanation:
    """A description of how one executor will run a stage. `why` is the reason for its path."""

    stage: int
    worker: str
    path: Literal["fused", "general"]
    backends: tuple[str, ...]
    why: str
    leaves: tuple[LeafExplanation, ...]
    weights: tuple[WeightExplanation, ...] = ()


@attrs.frozen(repr=False)
class Explanation:
    """The result of `Runtime.explain`. Printed, it has a line for each stage, leaf and weight."""

    stages: tuple[StageExplanation, ...]

    @property
    def can_run(self) -> bool:
        """Whether some backend takes each leaf. It may still fail to compile it."""
        return all(leaf.backend for stage in self.stages for leaf in stage.leaves)

    def __repr__(self) -> str:
        return "\n".join(line for stage in self.stages for line in _lines(stage))


@attrs.frozen
class Topology:
    """The places where a runtime runs stages: its own device, and its fleet of workers, if any."""

    device: DeviceExecutor
    fleet: Fleet | None = None

    async def explain(self, function: Function, context: CallContext) -> Explanation:
        plan = await planned(function)
        own = context.backends or self.device.backends
        workers, older = {"local": own}, set()
        if self.fleet is not None and plan.client_stages:
            with call_context(context):
                members = await self.fleet.wait_for_members(needs_all=False, excluded={})
                workers = {
                    member.connection.name: tuple(
                        map(registry.as_announced, member.connection.backends)
                    )
                    for member in members
                }
                older = {x.connection.name for x in members if not x.connection.revision}
        explanation = await asyncio.to_thread(self._explanation, plan, own, workers)
        # A worker of the first release knows nothing of lockstep.
        stages = (
            attrs.evolve(x, weights=()) if x.worker in older else x for x in explanation.stages
        )
        return Explanation(tuple(stages))

    def _explanation(
        self, plan: Plan, own: tuple[Backend, ...], workers: Mapping[str, tuple[Backend, ...]]
    ) -> Explanation:
        tuner = self.device._tuner
        # The driver's tuner does not apply to stages that run at workers.
        client_tuner = None if self.fleet else tuner
        stages = []
        for phase in plan.phases:
            if isinstance(phase, ClientStage):
                for name, backends in workers.items():
                    stages.append(_explained(phase, name, backends, client_tuner))
            else:
                stage = phase.lookup if isinstance(phase, SelectStage) else phase
                stages.append(_explained(stage, SERVER_NAME, own, tuner))
        return Explanation(tuple(stages))


def _explained(
    stage: Runnable, worker: str, backends: tuple[Backend, ...], tuner: Tuner | None
) -> StageExplanation:
    compiler = Compiler()
    start = Candidate(backends) if tuner is None else tuner.best(stage, backends, compiler, None)
    route = compiler.route(stage, start.backends, start.avoided)
    if route.error():
        why = "it cannot run"
    elif start != Candidate(backends):
        why = "the tuning file says so"
    elif route.why_not_fused:
        why = "; ".join(route.why_not_fused)
    else:
        why = "one backend takes all of it"
    return StageExplanation(
        stage=stage.index,
        worker=worker,
        path="fused" if route.fused_by else "general",
        backends=tuple(dict.fromkeys(backend.name for backend in route.backends)),
        why=why,
        leaves=tuple(map(_explained_leaf, route.choices)),
        weights=_weights(stage, route) if isinstance(stage, ClientStage) else (),
    )


def _weights(stage: ClientStage, route: Route) -> tuple[WeightExplanation, ...]:
    backend = route.fused_by
    if not isinstance(backend, LockstepBackend):
        return all_alike(stage, "one by one", "no backend that has lockstep fuses the stage")
    if not backend.lockstep:
        return all_alike(stage, "one by one", "the backend's option lockstep is false")
    is_missing = isinstance(backend, OptionalBackend) and backend.why_unavailable()
    return () if is_missing else backend.explain_lockstep(stage)


def _explained_leaf(choice: Choice) -> LeafExplanation:
    backend = choice.backend
    subgraphs = backend.subgraphs if isinstance(backend, Split) else ()
    label = label_of(backend) if backend else None
    return LeafExplanation(choice.leaf.name, label, choice.refusals, subgraphs)


def _lines(stage: StageExplanation) -> Iterator[str]:
    path = f"fused by {stage.backends[0]}" if stage.path == "fused" else "general path"
    yield f"stage {stage.stage} at {stage.worker}: {path} ({stage.why})"
    for leaf in stage.leaves:
        yield f"  {leaf.name} on {leaf.backend or 'no backend'}"
        yield from (f"    not {refusal}" for refusal in leaf.refusals)
        yield from (f"    {line}" for each in leaf.subgraphs for line in str(each).splitlines())
    for number, weight in enumerate(stage.weights):
        yield f"  weight {number}, {weight.type}: {weight.method} ({weight.why})"
