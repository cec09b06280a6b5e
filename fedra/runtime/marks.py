"""Marks say how a value in a worker derives from held data, and so whether it may leave.

Held rows can go to one place only: into a client stage, as what its clients have. So the marks need
to follow nothing finer than the stage's three results.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from fedra.data.bound import HeldView
from fedra.errors import RefusedError
from fedra.planner.exchanges import Bundle
from fedra.planner.stages import ClientStage
from fedra.runtime.policy import Release, aggregates_of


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


# None marks what the driver knows already, and a tuple marks the elements of a struct.
Mark = Rows | Output | tuple["Mark", ...] | None


def element(mark: Mark, index: int) -> Mark:
    return mark[index] if isinstance(mark, tuple) else mark


def flatten(mark: Mark) -> Iterator[Rows | Output]:
    if isinstance(mark, tuple):
        for inner in mark:
            yield from flatten(inner)
    elif mark is not None:
        yield mark


def is_held(mark: Mark) -> bool:
    return any(part.sources for part in flatten(mark))


def of_stage_result(stage: ClientStage, argument: Mark) -> Mark:
    """The marks of a stage's partial aggregates, kept values and fetched values."""
    first = len(stage.shared)
    if any(is_held(element(argument, index)) for index in range(first)):
        raise misuse()
    sources = _sources(
        stage, [element(argument, first + index) for index in range(len(stage.bundles))]
    )
    kept = Rows(sources, stage.function.digest, stage.index) if sources else None
    return (
        Output(stage, aggregates_of(stage), sources),
        kept,
        Output(stage, Release.PER_CLIENT, sources),
    )


def misuse() -> RefusedError:
    return RefusedError(
        "Held data can go only through the stages of a program, in their order, "
        "and leave as their results."
    )


def _sources(stage: ClientStage, marks: Sequence[Mark]) -> frozenset[Source]:
    if not any(map(is_held, marks)):
        return frozenset()
    # Otherwise a driver could skip the stage that clips, or swap in values from another program.
    if not all(
        _fits(stage, bundle, mark) for bundle, mark in zip(stage.bundles, marks, strict=True)
    ):
        raise misuse()
    return frozenset(source for mark in marks for part in flatten(mark) for source in part.sources)


def _fits(stage: ClientStage, bundle: Bundle, mark: Mark) -> bool:
    if not isinstance(mark, Rows):
        return not is_held(mark)
    return mark.kept_by == bundle.kept_by and mark.digest in (None, stage.function.digest)
