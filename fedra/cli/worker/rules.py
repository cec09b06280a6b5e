"""The options of a site's policy: what drivers may run at its worker, and what may come out."""

from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import attrs
import click

from fedra.cli.parameters import FILE, option_group, split_commas
from fedra.cli.worker.limits import Limits
from fedra.data.site_functions.secure_steps import FEWEST_WORKERS, MOST_WORKERS
from fedra.language import storage
from fedra.language.computation import Computation
from fedra.worker.policy import DEFAULT_RELEASE, Policy, Release


@attrs.frozen
class Rules:
    release: str
    min_rows: int
    filterable: str | None
    allow_row_choices: bool
    min_secure_workers: int
    approve: Sequence[Path]
    allow_op: Sequence[str]
    audit_log: TextIO | None

    def policy(self, limits: Limits) -> Policy:
        filterable = self.filterable
        return Policy(
            release=Release.of_labels(split_commas(self.release)),
            min_rows=self.min_rows,
            min_secure_workers=self.min_secure_workers,
            approved=frozenset(map(_digest_of_program, self.approve)) or None,
            filterable=None if filterable is None else frozenset(split_commas(filterable)),
            allows_row_choices=self.allow_row_choices,
            allowed_ops=frozenset(self.allow_op),
            max_nesting=limits.max_nesting,
            max_value_bytes=limits.max_value_size,
        )


rule_options = option_group(
    "rules",
    Rules,
    click.option(
        "--release",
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
        "--allow-op",
        metavar="OP",
        multiple=True,
        help="Allow an op that may reach outside the computation. Repeatable.",
    ),
    click.option(
        "--audit-log",
        type=click.File("a", "utf-8", lazy=False),
        help="Append who ran what on which data, as JSON Lines.",
    ),
)


def _digest_of_program(path: Path) -> str:
    stored = storage.read(path)
    if not isinstance(stored, Computation):
        raise click.BadParameter(
            f"{path} holds a type or a value, not a computation.", param_hint="--approve"
        )
    return stored.definition.digest
