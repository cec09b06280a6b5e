"""The provenance of a value at a worker: how it derives from the held data.

Held rows can go to one place only: into a client stage, as what its clients have. So provenance
needs to follow nothing finer than the stage's results.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fedra.data.site_functions.dataset_views import HeldView
from fedra.data.site_functions.secure_steps import Advertise, Mask, SecureStep
from fedra.errors import RefusedError
from fedra.planner.exchanges import Bundle
from fedra.planner.stages import ClientStage
from fedra.worker.policy import Release, aggregates_of


@attrs.frozen
class Source:
    """A view of a dataset, and how much is in it."""

    view: HeldView
    clients: int
    rows: int
    fewest_rows: int


@attrs.frozen
class Rows:
    """Held data at clients: as it was read, or as a stage of the program `digest` kept it."""

    sources: frozenset[Source]
    digest: str | None = None
    kept_by: int | None = None


@attrs.frozen
class Output:
    """What a stage made for the driver. It has no sources if the driver supplied the clients."""

    stage: ClientStage
    kinds: Release
    sources: frozenset[Source]

    @property
    def rows(self) -> int | None:
        """The least data behind any one number in it."""
        per_client = Release.PER_CLIENT in self.kinds
        return min(
            (s.fewest_rows if per_client else s.rows for s in self.sources if s.clients),
            default=None,
        )


@attrs.frozen
class Write:
    """The receipt for an output that was kept as client state."""

    output: Output


@attrs.frozen
class Description:
    """Counts or types of held data. They may leave, though the text of their errors may not."""


@attrs.frozen
class Unmasked:
    """Partial aggregates with secure sums in them. They can go only into `Mask`."""

    output: Output


@attrs.frozen
class Secrets:
    """A worker's secrets for a secure sum. They can go only into its steps."""


# It is None for what the driver knows already, and a tuple for the elements of a struct.
Provenance = (
    Rows | Output | Write | Description | Unmasked | Secrets | tuple["Provenance", ...] | None
)


def element(origin: Provenance, index: int) -> Provenance:
    return origin[index] if isinstance(origin, tuple) else origin


def flatten(origin: Provenance) -> list[Provenance]:
    """The provenance of each part of a value, except those that the driver knows already."""
    parts: list[Provenance] = []
    pending = [origin]
    while pending:
        part = pending.pop()
        if isinstance(part, tuple):
            pending += reversed(part)
        elif part is not None:
            parts.append(part)
    return parts


def sources_in(origin: Provenance) -> frozenset[Source]:
    """The views that the held rows in a value come from."""
    parts = (part for part in flatten(origin) if isinstance(part, Rows))
    return frozenset(source for part in parts for source in part.sources)


def is_held(origin: Provenance) -> bool:
    """Whether any part of a value comes from the site's own data."""
    if isinstance(origin, tuple):
        return any(map(is_held, origin))
    return bool(origin.sources) if isinstance(origin, Output) else origin is not None


def of_selection(source: Provenance, index: int) -> Provenance:
    """The provenance of an element, which must not hide that its struct is made from held data.

    Otherwise a stage could run unnoticed beside it, and quote rows in an error.
    """
    chosen = element(source, index)
    if _reads_site(source) and not _reads_site(chosen):
        raise misuse()
    return chosen


def of_stage_result(stage: ClientStage, argument: Provenance) -> Provenance:
    """The provenance of a stage's partial aggregates, kept values and each fetch."""
    first = len(stage.shared)
    if any(is_held(element(argument, index)) for index in range(first)):
        raise misuse()
    sources = _sources(
        stage, [element(argument, first + index) for index in range(len(stage.bundles))]
    )
    kept = Rows(sources, stage.function.digest, stage.index) if sources else None
    fetched = [Output(stage, Release.PER_CLIENT, sources)] * len(stage.fetches)
    partial = Output(stage, aggregates_of(stage), sources)
    first_origin = Unmasked(partial) if stage.secure_lanes else partial
    return first_origin, *[kept] * bool(stage.kept.slots), *fetched


def of_secure_step(step: SecureStep, argument: Provenance) -> Provenance:
    if isinstance(step, Advertise):
        return Secrets(), None
    if not isinstance(argument, tuple) or argument[0] != Secrets():
        raise unmasked()
    if not isinstance(step, Mask):
        if is_held(argument[1:]):
            raise misuse()
        return None
    _, envelopes, partial = argument
    if not isinstance(partial, Unmasked) or is_held(envelopes):
        raise unmasked()
    stage = partial.output.stage
    if (step.partial, step.lanes) != (stage.type_signature.result.children[0], stage.secure_lanes):
        raise unmasked()
    return partial.output


def require_may_leave(parts: Sequence[Provenance]) -> None:
    for part in parts:
        if isinstance(part, Rows):
            raise misuse()
        if isinstance(part, Unmasked | Secrets):
            raise unmasked()


def of_values_for_cohort(argument: Provenance) -> Rows:
    """Seeds and state are as guarded as the held clients that they are for."""
    if not isinstance(argument, tuple) or not isinstance(cohort := argument[0], Rows):
        raise misuse()
    if cohort.kept_by is not None or is_held(argument[1:]):
        raise misuse()
    return cohort


def of_receipt(argument: Provenance) -> Write:
    """Only a stage's result for each held client can be stored as client state.

    Under ids of its own choice, a driver could plant marks that show whom a pseudonym stands for.
    """
    is_per_client = isinstance(argument, Output) and Release.PER_CLIENT in argument.kinds
    if not (isinstance(argument, Output) and is_per_client and argument.sources):
        raise misuse()
    return Write(argument)


def require_not_held(argument: Provenance) -> None:
    if is_held(argument):
        raise misuse()


def misuse() -> RefusedError:
    return RefusedError(
        "Held data can go only through the stages of a program, in their order, "
        "and leave as their results."
    )


def unmasked() -> RefusedError:
    return RefusedError(
        "A secure sum leaves a worker only under masks, by the steps of its protocol. "
        "Use connect() or listen(), or FederatingExecutor(..., masked=True)."
    )


def _reads_site(origin: Provenance) -> bool:
    """Whether making a value reads the site's data. Making a secure sum's secrets does not."""
    parts = [part.output if isinstance(part, Unmasked) else part for part in flatten(origin)]
    return any(is_held(part) and not isinstance(part, Secrets) for part in parts)


def _sources(stage: ClientStage, origins: Sequence[Provenance]) -> frozenset[Source]:
    if not any(map(is_held, origins)):
        return frozenset()
    # Otherwise a driver could skip the stage that clips, or swap in values from another program.
    if not all(
        _fits(stage, bundle, origin) for bundle, origin in zip(stage.bundles, origins, strict=True)
    ):
        raise misuse()
    return sources_in(tuple(origins))


def _fits(stage: ClientStage, bundle: Bundle, origin: Provenance) -> bool:
    if not isinstance(origin, Rows):
        return not is_held(origin)
    return origin.kept_by == bundle.kept_by and origin.digest in (None, stage.function.digest)
