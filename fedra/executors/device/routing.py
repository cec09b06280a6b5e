"""Chooses a backend for each leaf of a stage, and the fused or the general path for the stage.

It runs on a driver or a worker, and compiles nothing.
"""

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
    """A record that a backend must not be given one leaf, or must not fuse one stage.

    Attributes:
        digest: The digest of that leaf or stage.
        detail: More about the reason. It may quote data.
    """

    digest: str
    backend: Backend
    reason: str
    detail: str = attrs.field(default="", eq=False)


@attrs.frozen
class Choice:
    """The choice for one leaf: the first backend that takes it, and why earlier ones do not."""

    leaf: Leaf
    backend: Backend | None
    refusals: tuple[str, ...]


@attrs.frozen(slots=False, eq=False)
class Route:
    """A way to run a stage: a backend for each leaf, and the backend that fuses it, if any."""

    stage: Runnable
    choices: tuple[Choice, ...]
    fused_by: FusingBackend | None
    why_not_fused: tuple[str, ...] = ()

    @cached_property
    def leaves(self) -> tuple[tuple[Leaf, Backend], ...]:
        return tuple((c.leaf, c.backend) for c in self.choices if c.backend is not None)

    @cached_property
    def backends(self) -> tuple[Backend, ...]:
        if self.fused_by:
            return (self.fused_by,)
        engines = [each for _, backend in self.leaves for each in splitting.engines_of(backend)]
        return tuple(dict.fromkeys(engines))

    @cached_property
    def backend_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(backend.name for backend in self.backends))

    @cached_property
    def refused(self) -> Choice | None:
        """The choice for the first leaf that no backend takes, if there is such a leaf."""
        return next((choice for choice in self.choices if choice.backend is None), None)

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

    def error(self, failures: Sequence[BackendFailure] = ()) -> BackendError | None:
        """An error that names a leaf which no backend takes, or None if there is no such leaf."""
        if (refused := self.refused) is None:
            return None
        details = [
            f"{failure.backend.name}: {failure.detail}"
            for failure in failures
            if failure.detail and failure.digest == refused.leaf.digest
        ]
        return BackendError(
            "\n  ".join([f"No backend can run {refused.leaf.name}.", *refused.refusals]),
            detail="\n  ".join(details),
        )


def route_of(
    stage: Runnable, backends: Sequence[Backend], failures: Sequence[BackendFailure]
) -> Route:
    """The route that uses the earliest backends in the list, apart from those that have failed."""
    excluded = {(failure.digest, failure.backend): failure.reason for failure in failures}

    def choose(leaf: Leaf) -> Choice:
        refusals: list[str] = []
        for index, backend in enumerate(backends):
            reason = excluded.get((leaf.digest, backend)) or backend.why_not(leaf)
            if reason is None:
                return Choice(leaf, backend, tuple(refusals))
            refusals.append(f"{backend.name}: {reason}")
            if (split := splitting.split_of(leaf, backends[index:])) is not None:
                if (reason := excluded.get((leaf.digest, split))) is None:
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
    for backend in backends:
        if chosen and backend not in chosen:  # Any backend may fuse a stage that has no leaves.
            continue
        if not isinstance(backend, FusingBackend):
            reasons.append(f"{backend.name}: it runs one leaf at a time")
        elif reason := excluded.get((stage.digest, backend)) or backend.why_not_fuse(stage):
            reasons.append(f"{backend.name}: {reason}")
            if not getattr(backend, "fuse", True):
                break  # The user turned fusing off, so no later backend should fuse in its place.
        else:
            return Route(stage, choices, backend)
    return Route(stage, choices, None, tuple(reasons))


def _gains_by_fusing(stage: ServerStage) -> bool:
    """Whether one graph would save a call for each iteration, or update a large model in place."""
    block = stage.block
    is_large = least_bytes(struct_of(block.results)) >= LARGE_MODEL_BYTES
    has_loop = any(isinstance(step, Loop) for step in block.steps)
    return has_loop or (is_large and len(stage.leaves) > 1)
