"""The options of a site's policy: what drivers may run at its worker, and what may come out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import attrs
import click

from fedra.cli.parameters import FILE, FRACTION, LIST, POSITIVE, option_group
from fedra.cli.worker.limits import Limits
from fedra.data.site_functions.secure_steps import FEWEST_WORKERS, MOST_WORKERS
from fedra.extras import require_dp_accounting
from fedra.language import storage
from fedra.language.computation import Computation
from fedra.worker.policy import DEFAULT_RELEASE, Policy, PrivacyTerms, Release, Thresholds

_LARGEST_MIN_CELL = 100


@attrs.frozen
class Privacy:
    privacy_unit: Literal["client", "row"] | None
    epsilon: float | None
    delta: float | None
    clip_norm: float | None
    noise_multiplier: float | None

    def terms(self) -> PrivacyTerms | None:
        given = attrs.asdict(self)
        if not any(given.values()):
            return None
        if missing := [name for name, value in given.items() if value is None]:
            present = next(name for name, value in given.items() if value)
            flags = [f"--{name.replace('_', '-')}" for name in (present, *missing)]
            raise click.UsageError(f"{flags[0]} needs {', '.join(flags[1:])} too.")
        require_dp_accounting()
        return PrivacyTerms(unit=given.pop("privacy_unit"), **given)


@attrs.frozen
class Rules:
    release: tuple[str, ...]
    min_rows: int
    filterable: tuple[str, ...] | None
    allow_row_choices: bool
    min_secure_workers: int
    approve: Sequence[Path]
    approval_queue: bool
    allow: Sequence[str]
    min_cell: int | None
    max_parameter_ratio: float | None
    allow_op: Sequence[str]

    @property
    def limit_programs(self) -> bool:
        return bool(self.approve or self.approval_queue or self.allow)

    def policy(self, limits: Limits, privacy: PrivacyTerms | None, general: "Rules") -> Policy:
        """If the `general` rules limit programs, a driver with no way to approval can run none."""
        if privacy and (self.min_rows or self.allow):
            raise click.UsageError(
                f"{'--min-rows' if self.min_rows else '--allow'} cannot go with --epsilon, since "
                "its refusals would tell about the rows with no noise."
            )
        try:
            release = Release.of_labels(self.release)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--release") from None
        is_limited = self.limit_programs or general.limit_programs
        return Policy(
            release=release,
            min_rows=self.min_rows,
            min_secure_workers=self.min_secure_workers,
            approved=frozenset(map(_digest_of_program, self.approve)) if is_limited else None,
            has_queue=self.approval_queue,
            thresholds=self._thresholds(),
            privacy=privacy,
            filterable=None if self.filterable is None else frozenset(self.filterable),
            allows_row_choices=self.allow_row_choices,
            allowed_ops=frozenset(self.allow_op),
            max_nesting=limits.max_nesting,
            max_value_bytes=limits.max_value_size,
        )

    def _thresholds(self) -> Thresholds | None:
        if "stats" not in self.allow:
            return None
        default = Thresholds()
        return Thresholds(
            self.min_cell or default.min_cell,
            self.max_parameter_ratio or default.max_parameter_ratio,
        )


rule_options = option_group(
    "rules",
    Rules,
    click.option(
        "--release",
        type=LIST,
        metavar="KINDS",
        default=",".join(DEFAULT_RELEASE.labels),
        help="What may come out of held data, with commas: any of secure-sums, sums, extremes, "
        "custom and per-client, or all.",
    ),
    click.option(
        "--min-rows",
        type=click.IntRange(0),
        default=0,
        help="The fewest rows that a result may rest on.",
    ),
    click.option(
        "--filterable",
        type=LIST,
        metavar="COLUMNS",
        help="The only columns that drivers may filter rows by, with commas; '' for none.  "
        "[default: any]",
    ),
    click.option(
        "--allow-row-choices",
        is_flag=True,
        help="With --filterable, still let drivers choose rows by position, as take and split do.",
    ),
    click.option(
        "--min-secure-workers",
        type=click.IntRange(FEWEST_WORKERS, MOST_WORKERS),
        default=FEWEST_WORKERS,
        help="The fewest workers, this one included, that a secure sum may rest on.",
    ),
    click.option(
        "--approve",
        type=FILE,
        multiple=True,
        help="Run only the programs saved in these files. Repeatable.",
    ),
    click.option(
        "--approval-queue",
        is_flag=True,
        help="Run only approved programs, and keep others as requests for `fedra approvals`. "
        "Needs --state-dir.",
    ),
    click.option(
        "--allow",
        type=click.Choice(["stats"]),
        multiple=True,
        help="Run only approved programs, and those of fd.stats. Needs --state-dir.",
    ),
    click.option(
        "--min-cell",
        type=click.IntRange(1, _LARGEST_MIN_CELL),
        help="With --allow stats, the fewest rows in a cell, and between two subsets.  "
        f"[default: {Thresholds().min_cell}]",
    ),
    click.option(
        "--max-parameter-ratio",
        type=POSITIVE,
        metavar="RATIO",
        help="With --allow stats, the most parameters that a model may have for each row.  "
        f"[default: {Thresholds().max_parameter_ratio}]",
    ),
    click.option(
        "--allow-op",
        metavar="OP",
        multiple=True,
        help="Allow an op that may reach outside the computation. Repeatable.",
    ),
)

privacy_options = option_group(
    "privacy",
    Privacy,
    click.option(
        "--epsilon",
        type=POSITIVE,
        help="Release only sums with noise, until this much privacy is spent. Needs the next four "
        "options and --state-dir.",
    ),
    click.option(
        "--delta",
        type=FRACTION,
        help="The delta at which epsilon is counted.",
    ),
    click.option(
        "--privacy-unit",
        type=click.Choice(["client", "row"]),
        help="What the noise hides. With row, each row is a client.",
    ),
    click.option(
        "--clip-norm", type=POSITIVE, help="The largest norm that one unit may add to the sums."
    ),
    click.option(
        "--noise-multiplier",
        type=POSITIVE,
        help="The noise's standard deviation, as a multiple of twice the clipping norm.",
    ),
)


def _digest_of_program(path: Path) -> str:
    stored = storage.read(path)
    if not isinstance(stored, Computation):
        raise click.BadParameter(
            f"{path} holds a type or a value, not a computation.", param_hint="--approve"
        )
    return stored.definition.digest
