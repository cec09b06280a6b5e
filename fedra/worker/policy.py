"""A site's policy, which its worker enforces: which programs may run, and what may leave."""

import enum
from collections.abc import Iterable
from typing import Literal

import attrs

from fedra.data.site_functions.secure_steps import FEWEST_WORKERS
from fedra.data.tables.headings import fold, matching_columns
from fedra.data.views import Preparation, View
from fedra.errors import RefusedError
from fedra.formats.effects import effectful_ops, is_known, name_of_format
from fedra.ir.leaf import Effect, Leaf
from fedra.ir.operators import FLOAT32_SUM
from fedra.ir.program import MAX_NESTING, Function, Program, functions_in
from fedra.planner.stages import ClientStage


class Release(enum.Flag):
    """The kinds of result that can carry something out of a worker."""

    SECURE_SUMS = enum.auto()
    SUMS = enum.auto()
    EXTREMES = enum.auto()
    CUSTOM = enum.auto()
    PER_CLIENT = enum.auto()

    @property
    def labels(self) -> list[str]:
        """The names of these kinds, as `--release` spells them."""
        return [str(kind.name).lower().replace("_", "-") for kind in self]

    @classmethod
    def of_labels(cls, labels: Iterable[str]) -> "Release":
        kinds = {kind.labels[0]: kind for kind in cls} | {"all": ~cls(0)}
        release = cls(0)
        for label in labels:
            if label not in kinds:
                raise ValueError(
                    f"{label!r} is not a kind of result. Use any of {', '.join(kinds)}."
                )
            release |= kinds[label]
        return release


DEFAULT_RELEASE = Release.SUMS | Release.EXTREMES

RELEASE_OF_FOLD = {
    "federated_sum": Release.SUMS,
    FLOAT32_SUM: Release.SUMS,
    "federated_mean": Release.SUMS,
    "federated_secure_sum": Release.SECURE_SUMS,
    "federated_secure_sum_bitwidth": Release.SECURE_SUMS,
    "federated_min": Release.EXTREMES,
    "federated_max": Release.EXTREMES,
    "federated_aggregate": Release.CUSTOM,
}

_DESCRIPTIONS = {
    Release.SECURE_SUMS: "secure sums",
    Release.SUMS: "plain sums and means",
    Release.EXTREMES: "minima and maxima",
    Release.CUSTOM: "the state of a federated_aggregate",
    Release.PER_CLIENT: "per-client values or federated_select keys",
}


def aggregates_of(stage: ClientStage) -> Release:
    """The kinds of result that a stage's aggregations would release."""
    kinds = Release(0)
    for aggregation in stage.folds:
        if aggregation.operator not in RELEASE_OF_FOLD:
            raise RefusedError(
                f"A worker does not run {aggregation.operator}, since the policy's table "
                "RELEASE_OF_FOLD does not say what kind of result that releases."
            )
        kinds |= RELEASE_OF_FOLD[aggregation.operator]
    return kinds


def external_ops(function: Function) -> list[str]:
    """The ops, anywhere in a function, that may reach outside the computation."""
    leaves = (inner for inner in functions_in(function) if isinstance(inner, Leaf))
    found = (
        op
        for leaf in leaves
        for op, effect in effectful_ops(leaf).items()
        if Effect.EXTERNAL in effect
    )
    return sorted(set(found))


def _tested_by(steps: Preparation) -> list[str]:
    """The columns that some filters look at. One on a derived column looks at its inputs."""
    names = [test.column for test in steps.filters]
    for derivation in reversed(steps.derivations):
        # Any name that could find the derived column counts as it, but only its own is excused.
        if any(matching_columns([derivation.name], name) for name in names):
            names = [name for name in names if name != derivation.name] + list(derivation.columns)
    return names


@attrs.frozen
class Thresholds:
    """What a site demands of the statistics that it allows without approval."""

    min_cell: int = 5
    max_parameter_ratio: float = 0.33


@attrs.frozen(kw_only=True)
class PrivacyTerms:
    """The differential privacy that a site demands of all that leaves it.

    Attributes:
        epsilon: The budget of all drivers together, for as long as the ledger is kept.
    """

    unit: Literal["client", "row"]
    epsilon: float
    delta: float
    clip_norm: float
    noise_multiplier: float

    @property
    def deviation(self) -> float:
        """Replacing one unit's data can move a sum from one side of the ball to the other."""
        return 2 * self.clip_norm * self.noise_multiplier


def not_approved(function: Function, policy: "Policy") -> RefusedError:
    statistics = " If it is from fd.stats, use the same version of Fedra as the site."
    return RefusedError(
        f"The program {function.digest[:16]} is not approved here. Save it, and ask the site to "
        f"pass that file to --approve.{statistics if policy.thresholds else ''}"
    )


@attrs.frozen(kw_only=True)
class Policy:
    """A site's rules. A failed check raises a `RefusedError` that says how the site could allow it.

    Attributes:
        approved: The digests of the programs that may always run, or None to allow any.
        has_queue: Whether other programs become requests in the approval queue.
        thresholds: If the programs of `fd.stats` may run too, the limits on them.
        filterable: The only columns that a driver may filter by, or None to allow any.
        allows_row_choices: Whether a driver whose filters are limited may still choose rows by
            their positions.
        allowed_ops: Ops to allow although they may reach outside the computation.
    """

    release: Release = DEFAULT_RELEASE
    min_rows: int = 0
    min_secure_workers: int = FEWEST_WORKERS
    approved: frozenset[str] | None = None
    has_queue: bool = False
    thresholds: Thresholds | None = None
    privacy: PrivacyTerms | None = None
    filterable: frozenset[str] | None = None
    allows_row_choices: bool = False
    allowed_ops: frozenset[str] = frozenset()
    max_nesting: int = MAX_NESTING
    max_value_bytes: int = 2**32

    def check_program(self, function: Function) -> None:
        is_listed = self.approved is None or function.digest in self.approved
        if not (is_listed or self.has_queue or self.thresholds):
            raise not_approved(function, self)
        if isinstance(function, Program) and function.nesting > self.max_nesting:
            raise RefusedError(
                f"The program nests functions {function.nesting} deep, and the limit here is "
                f"{self.max_nesting}. Flatten it, or raise the worker's --max-nesting."
            )
        formats = (inner.format for inner in functions_in(function) if isinstance(inner, Leaf))
        for unknown in (name_of_format(each) for each in formats if not is_known(each)):
            if unknown not in self.allowed_ops:
                raise RefusedError(
                    f"The program uses {unknown:.100}, which this worker cannot check. Upgrade "
                    "Fedra here, or if another package reads it, ask the site to pass --allow-op."
                )
        if refused := [op for op in external_ops(function) if op not in self.allowed_ops]:
            raise RefusedError(
                f"The program uses {', '.join(refused)!s:.400}, which may reach outside the "
                "computation. Do without, or ask the site to pass --allow-op."
            )

    @property
    def needs_secure_sums(self) -> bool:
        return Release.SECURE_SUMS in self.release and Release.SUMS not in self.release

    def check_view(self, view: View) -> None:
        if self.approved is not None and view.arrangement.poisson_seed is not None:
            raise RefusedError(
                "This site has approved DP-SGD with noise of its own, and a driver that gives the "
                "seed could undo that noise. Leave out insecure_seed."
            )
        if self.filterable is None:
            return
        if view.chooses_rows and not self.allows_row_choices:
            raise RefusedError(
                "This site limits how rows are chosen, so it allows no take(), split(), steps or "
                "seeded DP-SGD. Do without, or ask the site to pass --allow-row-choices."
            )
        allowed = set(map(fold, self.filterable))
        tested = (name for steps in view.preparation.with_earlier for name in _tested_by(steps))
        if refused := [name for name in tested if fold(name) not in allowed]:
            raise RefusedError(
                f"This site allows no filter on the column {refused[0]!r:.80}. "
                "Do without, or ask the site to add it to --filterable."
            )

    def check_size(self, size: int) -> None:
        if size > self.max_value_bytes:
            raise RefusedError(
                f"A value of {size:,} bytes is over the limit of {self.max_value_bytes:,}. "
                "Use a smaller one, or raise the worker's --max-value-size."
            )

    def check_release(self, kinds: Release, rows: int | None) -> None:
        """Checks a result's kinds, and the number of rows behind it: None if it has no clients."""
        if Release.SUMS in self.release:
            kinds &= ~Release.SECURE_SUMS  # A secure sum reveals less than a plain one.
        if withheld := kinds & ~self.release:
            what = " or ".join(_DESCRIPTIONS[kind] for kind in withheld)
            raise RefusedError(
                f"This site does not release {what} from its data. "
                f"It would need --release {','.join((self.release | kinds).labels)}."
            )
        if rows is not None and rows < self.min_rows:
            raise RefusedError(
                f"A result would rest on fewer than {self.min_rows} of this site's rows "
                "(--min-rows). Choose more clients or rows."
            )
