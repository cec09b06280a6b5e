"""Marks say how a value in a worker derives from held data, and so whether it may leave.

Held rows can go to one place only: into a client stage, as what its clients have. So the marks need
to follow nothing finer than the stage's results.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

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


# None marks what the driver knows already, and a tuple marks the elements of a struct.
Mark = Rows | Output | Write | Description | Unmasked | Secrets | tuple["Mark", ...] | None


def element(mark: Mark, index: int) -> Mark:
    return mark[index] if isinstance(mark, tuple) else mark


def flatten(mark: Mark) -> Iterator[Mark]:
    if isinstance(mark, tuple):
        for inner in mark:
            yield from flatten(inner)
    elif mark is not None:
        yield mark


def is_held(mark: Mark) -> bool:
    return any(not isinstance(part, Output) or part.sources for part in flatten(mark))


def of_stage_result(stage: ClientStage, argument: Mark) -> Mark:
    """The marks of a stage's partial aggregates, kept values and each fetch."""
    first = len(stage.shared)
    if any(is_held(element(argument, index)) for index in range(first)):
        raise misuse()
    sources = _sources(
        stage, [element(argument, first + index) for index in range(len(stage.bundles))]
    )
    kept = Rows(sources, stage.function.digest, stage.index) if sources else None
    fetched = [Output(stage, Release.PER_CLIENT, sources)] * len(stage.fetches)
    partial = Output(stage, aggregates_of(stage), sources)
    first_mark = Unmasked(partial) if stage.secure_lanes else partial
    return first_mark, *[kept] * bool(stage.kept.slots), *fetched


def of_secure_step(step: SecureStep, argument: Mark) -> Mark:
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


def require_may_leave(mark: Mark) -> None:
    for part in flatten(mark):
        if isinstance(part, Rows):
            raise misuse()
        if isinstance(part, Unmasked | Secrets):
            raise unmasked()


def of_follower(argument: Mark) -> Rows:
    """Seeds and state are as guarded as the held clients that they are for."""
    if not isinstance(argument, tuple) or not isinstance(cohort := argument[0], Rows):
        raise misuse()
    if cohort.kept_by is not None or is_held(argument[1:]):
        raise misuse()
    return cohort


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


def _sources(stage: ClientStage, marks: Sequence[Mark]) -> frozenset[Source]:
    if not any(map(is_held, marks)):
        return frozenset()
    # Otherwise a driver could skip the stage that clips, or swap in values from another program.
    if not all(
        _fits(stage, bundle, mark) for bundle, mark in zip(stage.bundles, marks, strict=True)
    ):
        raise misuse()
    return frozenset(source for mark in marks if isinstance(mark, Rows) for source in mark.sources)


def _fits(stage: ClientStage, bundle: Bundle, mark: Mark) -> bool:
    if not isinstance(mark, Rows):
        return not is_held(mark)
    return mark.kept_by == bundle.kept_by and mark.digest in (None, stage.function.digest)
