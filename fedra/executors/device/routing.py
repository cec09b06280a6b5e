"""Chooses a backend for each leaf of a stage, and a path for the stage. It compiles nothing."""

from collections.abc import Sequence

import attrs

from fedra.attributes import cached_property
from fedra.backends import splitting
from fedra.backends.protocol import Backend, FusingBackend, QuickBackend
from fedra.errors import BackendError
from fedra.ir.leaf import Leaf
from fedra.ir.operators import LARGE_MODEL_BYTES
from fedra.planner.stages import ClientStage, ServerStage, struct_of
from fedra.planner.steps import Loop, holds_few_numbers
from fedra.types.relations import least_bytes

Runnable = ServerStage | ClientStage

_FEW_STEPS = 32


@attrs.frozen
class BackendFailure:
    """A backend is not to be given the leaf, or to fuse the stage, that has a digest.

    Attributes:
        detail: Text that may quote data.
    """

    digest: str
    backend: Backend
    reason: str
    detail: str = attrs.field(default="", eq=False)


@attrs.frozen
class Choice:
    """The first backend that takes a leaf, if any does, and why those before it do not."""

    leaf: Leaf
    backend: Backend | None
    refusals: tuple[str, ...]


@attrs.frozen(slots=False, eq=False)
class Route:
    """How a stage runs: the backend of each of its leaves, and that which fuses it, if any."""

    stage: Runnable
    choices: tuple[Choice, ...]
    fused_by: FusingBackend | None
    why_not_fused: tuple[str, ...] = ()

    @cached_property
    def leaves(self) -> tuple[tuple[Leaf, Backend], ...]:
        return tuple((c.leaf, c.backend) for c in self.choices if c.backend is not None)

    @cached_property
    def backends(self) -> tuple[Backend, ...]:
        engines = [each for _, backend in self.leaves for each in splitting.engines_of(backend)]
        chosen = [self.fused_by] if self.fused_by else engines
        return tuple(dict.fromkeys(chosen))

    @cached_property
    def is_quick(self) -> bool:
        """Whether the stage is a few steps on small tensors, for the server or for each client."""
        blocks = self.stage.blocks
        steps = [step for block in blocks for step in block.steps]
        slots = [slot for step in steps for slot in (*step.inputs, *step.outputs)]
        slots += [slot for block in blocks for slot in block.results]
        return (
            len(steps) <= _FEW_STEPS
            and all(map(holds_few_numbers, slots))
            and all(isinstance(backend, QuickBackend) for backend in self.backends)
            and all(isinstance(b, QuickBackend) and b.is_quick(leaf) for leaf, b in self.leaves)
        )

    def error(self, setbacks: Sequence[BackendFailure] = ()) -> BackendError | None:
        """Says which leaf no backend takes, if there is one."""
        stuck = next((choice for choice in self.choices if choice.backend is None), None)
        if stuck is None:
            return None
        details = [
            f"{setback.backend.name}: {setback.detail}"
            for setback in setbacks
            if setback.detail and setback.digest == stuck.leaf.digest
        ]
        return BackendError(
            "\n  ".join([f"No backend can run {stuck.leaf.name}.", *stuck.refusals]),
            detail="\n  ".join(details),
        )


def route_of(
    stage: Runnable, backends: Sequence[Backend], setbacks: Sequence[BackendFailure]
) -> Route:
    barred = {(setback.digest, setback.backend): setback.reason for setback in setbacks}

    def choose(leaf: Leaf) -> Choice:
        refusals: list[str] = []
        for index, backend in enumerate(backends):
            reason = barred.get((leaf.digest, backend)) or backend.why_not(leaf)
            if reason is None:
                return Choice(leaf, backend, tuple(refusals))
            refusals.append(f"{backend.name}: {reason}")
            if (split := splitting.split_of(leaf, backends[index:])) is not None:
                if (reason := barred.get((leaf.digest, split))) is None:
                    return Choice(leaf, split, tuple(refusals))
                refusals.append(f"{split.name}: {reason}")
        return Choice(leaf, None, tuple(refusals))

    choices = tuple(map(choose, stage.leaves))
    chosen = {choice.backend for choice in choices}
    if None in chosen:
        return Route(stage, choices, None)
    if isinstance(stage, ServerStage) and not _gains_by_fusing(stage):
        # There is nothing to gain, and the leaves may be compiled already.
        return Route(stage, choices, None, ("it has no loop",))
    if any(isinstance(backend, splitting.Split) for backend in chosen):
        return Route(stage, choices, None, ("a leaf is split between backends",))
    if len(chosen) > 1:
        return Route(stage, choices, None, ("its leaves are on different backends",))
    reasons = []
    for backend in (backend for backend in backends if chosen <= {backend}):
        if not isinstance(backend, FusingBackend):
            reasons.append(f"{backend.name}: it runs one leaf at a time")
        elif reason := barred.get((stage.digest, backend)) or backend.why_not_fuse(stage):
            reasons.append(f"{backend.name}: {reason}")
            if not getattr(backend, "fuse", True):
                break
        else:
            return Route(stage, choices, backend)
    return Route(stage, choices, None, tuple(reasons))


def _gains_by_fusing(stage: ServerStage) -> bool:
    """One graph saves a call for each turn of a loop, and can step a large model in place."""
    block = stage.block
    is_large = least_bytes(struct_of(block.results)) >= LARGE_MODEL_BYTES
    has_loop = any(isinstance(step, Loop) for step in block.steps)
    return has_loop or (is_large and len(stage.leaves) > 1)
