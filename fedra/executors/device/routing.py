"""Chooses a backend for each leaf of a stage, and the fused or the general path for the stage.

It runs on a driver or a worker, and compiles nothing.
"""

from collections.abc import Sequence

import attrs

from fedra.attributes import cached_property
from fedra.backends import splitting
from fedra.backends.numpy import NumPy
from fedra.backends.protocol import Backend, FusingBackend, QuickBackend, holds_values
from fedra.errors import BackendError
from fedra.formats.effects import ARRAY_FORMAT, ATEN_FORMAT, STABLEHLO_FORMAT
from fedra.ir.leaf import Leaf
from fedra.ir.operators import LARGE_MODEL_BYTES
from fedra.planner.stages import ClientStage, ServerStage, struct_of
from fedra.planner.steps import Loop, holds_few_numbers
from fedra.types.relations import least_bytes

Runnable = ServerStage | ClientStage

_FEW_STEPS = 32
_OWN_BACKENDS = {ATEN_FORMAT: "torch", STABLEHLO_FORMAT: "xla"}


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
        own = _OWN_BACKENDS.get(refused.leaf.format)
        is_listed = own is None or any(line.startswith(f"{own}:") for line in refused.refusals)
        advice = [] if is_listed else [f"Add {own} to the backends."]
        return BackendError(
            "\n  ".join([f"No backend can run {refused.leaf.name}.", *refused.refusals, *advice]),
            detail="\n  ".join(details),
        )


def route_of(
    stage: Runnable, backends: Sequence[Backend], failures: Sequence[BackendFailure]
) -> Route:
    """The route that uses the earliest backends in the list, apart from those that have failed.

    Array leaves have no say in it. They go with the other leaves if the stage is fused. If it is
    not, they go to the first backend that takes them, or else to NumPy.
    """
    excluded = {(failure.digest, failure.backend): failure.reason for failure in failures}

    def choose(leaf: Leaf, backends: Sequence[Backend]) -> Choice:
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

    def why_not_fuse(backend: Backend) -> str | None:
        if not isinstance(backend, FusingBackend):
            return "it runs one leaf at a time"
        reasons = (backend.why_not(leaf) for leaf in stage.leaves if _is_neutral(leaf))
        reason = excluded.get((stage.digest, backend)) or next(filter(None, reasons), None)
        return reason or backend.why_not_fuse(stage)

    def unfused(*reasons: str) -> Route:
        choices = [own.get(leaf) or choose(leaf, [*backends, NumPy()]) for leaf in stage.leaves]
        return Route(stage, tuple(choices), None, reasons)

    # Listing NumPy's refusal of every framework's leaf would tell the user nothing.
    engines = [backend for backend in backends if not isinstance(backend, NumPy)] or backends
    own = {leaf: choose(leaf, engines) for leaf in stage.leaves if not _is_neutral(leaf)}
    chosen = {choice.backend for choice in own.values()}
    if None in chosen:
        return unfused()
    # Any backend may fuse a stage that has no leaf of a framework.
    candidates = [backend for backend in backends if backend in chosen or not chosen]
    stays_on_device = any(map(holds_values, candidates[:1]))
    if isinstance(stage, ServerStage) and not (stays_on_device or _gains_by_fusing(stage)):
        # There is nothing to gain, and the leaves may be compiled already.
        return unfused("it has no loop")
    if any(isinstance(backend, splitting.Split) for backend in chosen):
        return unfused("a leaf is split between backends")
    if len(chosen) > 1:
        return unfused("its leaves are on different backends")
    reasons = []
    for backend in candidates:
        if (reason := why_not_fuse(backend)) is None:
            assert isinstance(backend, FusingBackend)
            choices = [own.get(leaf) or Choice(leaf, backend, ()) for leaf in stage.leaves]
            return Route(stage, tuple(choices), backend)
        reasons.append(f"{backend.name}: {reason}")
        # No later backend should fuse in the place of one that the user told not to. After NumPy,
        # one would have to import a framework that the program does not use.
        if not getattr(backend, "fuse", True) or isinstance(backend, NumPy):
            break
    return unfused(*reasons)


def _is_neutral(leaf: Leaf) -> bool:
    return leaf.format == ARRAY_FORMAT


def _gains_by_fusing(stage: ServerStage) -> bool:
    """Whether one graph would save a call for each iteration, or update a large model in place."""
    block = stage.block
    is_large = least_bytes(struct_of(block.results)) >= LARGE_MODEL_BYTES
    has_loop = any(isinstance(step, Loop) for step in block.steps)
    return has_loop or (is_large and len(stage.leaves) > 1)
