"""All of a worker's options, from its flags and its configuration file, and the site they make."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import click

from fedra.cli.parameters import Decorator, ReadFlags, read_options, seconds_option
from fedra.cli.worker import config_file
from fedra.cli.worker.config_file import OTHER_DRIVERS, ConfigFile, Section
from fedra.cli.worker.datasets import (
    Catalog,
    DataFiles,
    Dataset,
    Sight,
    data_options,
    sight_options,
)
from fedra.cli.worker.device import Device, device_options
from fedra.cli.worker.endpoint import Endpoint, endpoint_options
from fedra.cli.worker.limits import Limits, limit_options
from fedra.cli.worker.reporting import Reporting, reporting_options
from fedra.cli.worker.rules import Privacy, Rules, privacy_options, rule_options
from fedra.worker.ledger import Ledger
from fedra.worker.policy import Policy
from fedra.worker.site import Rights, Site
from fedra.worker.visit import DEFAULT_PATIENCE


@attrs.frozen
class Groups:
    """The options in their groups."""

    endpoint: Endpoint
    data: DataFiles
    reading: ReadFlags
    sight: Sight
    rules: Rules
    privacy: Privacy
    device: Device
    limits: Limits
    reporting: Reporting
    drain_timeout: float


@click.command()
@endpoint_options
@data_options
@read_options
@sight_options
@rule_options
@privacy_options
@device_options
@limit_options
@reporting_options
@seconds_option(
    "--drain-timeout", DEFAULT_PATIENCE, "How long calls get to finish after SIGTERM or SIGHUP."
)
def _grouping(**groups: Any) -> Groups:
    return Groups(**groups)


def _options_of(*groups: Decorator) -> dict[str, click.Option]:
    def nothing() -> None: ...

    commands = (click.command()(group(nothing)) for group in groups)
    return _by_key([option for command in commands for option in command.params])


def _by_key(options: list[Any]) -> dict[str, click.Option]:
    return {option.opts[0].removeprefix("--"): option for option in options}


OPTIONS = _grouping.params
_GENERAL = {key: option for key, option in _by_key(OPTIONS).items() if key != "data"}
_OF_DRIVER = _options_of(sight_options, rule_options)
_OF_DATASET = {key: _GENERAL[key] for key in ("client-column", "hide")}
_OF_DATASET |= _options_of(read_options)
# These two become part of the policy, so a reload takes them up.
_RELOADED_LIMITS = ("max-nesting", "max-value-size")
_FIXED = [
    *_options_of(endpoint_options, device_options),
    *(key for key in _options_of(limit_options) if key not in _RELOADED_LIMITS),
    *("metrics", "drain-timeout"),
]


@attrs.frozen
class Settings:
    """The options as they are at one moment.

    Attributes:
        values: By the name of each parameter. A flag goes before the file, or adds to its `hide`.
    """

    file: ConfigFile
    values: Mapping[str, Any]

    @classmethod
    def read(
        cls, path: Path | None, defaults: Mapping[str, Any], flags: Mapping[str, Any]
    ) -> "Settings":
        file = ConfigFile()
        if path is not None:
            file = config_file.read(path, _GENERAL, _OF_DATASET, _OF_DRIVER)
        values = {**defaults, **file.general.values, **flags}
        values["hide"] = (*file.general.values.get("hide", ()), *flags.get("hide", ()))
        return cls(file, values)

    def groups(self, own: Section = Section()) -> Groups:  # noqa: B008 - it is frozen
        """The general options, with those of a dataset or of a driver in their place."""
        assert _grouping.callback is not None
        values = {**self.values, **own.values, "types": (*self.values["types"],)}
        values["types"] += own.values.get("types", ())
        with self.file.locating(own):
            return _grouping.callback(**values)

    def needing_restart(self, earlier: "Settings") -> list[str]:
        """The options that have changed, but that a running worker cannot take up."""
        names = {key: str(_GENERAL[key].name) for key in _FIXED}
        return [key for key, name in names.items() if self.values[name] != earlier.values[name]]

    def site(self, worker: str | None, ledger: Ledger | None) -> Site:
        """Checks the rules, and then reads the data."""
        general, drivers = self.groups(), self.file.drivers
        sections: dict[str | None, Section] = {None: Section()}
        sections.update((drivers or {}).items())
        policies = {name: self._policy(own, ledger) for name, own in sections.items()}
        with self.file.locating():
            if set(drivers or ()) - {OTHER_DRIVERS} and not general.endpoint.credentials:
                raise click.UsageError(
                    "Only a certificate proves a name, so rights for --drivers need --credentials."
                )
            has_thresholds = general.rules.min_cell or general.rules.max_parameter_ratio
            if has_thresholds and not any(policy.thresholds for policy in policies.values()):
                raise click.UsageError("--min-cell and --max-parameter-ratio need --allow stats.")
        catalog = self._catalog(worker, ledger)

        def rights(name: str | None) -> Rights:
            own = self.groups(sections[name]).sight
            hide = (*general.sight.hide, *own.hide)
            with self.file.locating(sections[name]):
                return Rights(policies[name], catalog.tables(own.datasets, hide))

        if drivers is None:
            return Site(rights(None))
        by_name = {name: rights(name) for name in drivers}
        others = by_name.pop(OTHER_DRIVERS, None)
        return Site(rights(None), by_name, others)

    def _policy(self, own: Section, ledger: Ledger | None) -> Policy:
        groups = self.groups(own)
        with self.file.locating(own):
            policy = groups.rules.policy(groups.limits, groups.privacy.terms(), self.groups().rules)
            needs = {
                "--approval-queue": policy.has_queue,
                "--allow": policy.thresholds,
                "--epsilon": policy.privacy,
            }
            for flag in (flag for flag, is_given in needs.items() if is_given):
                _required(ledger, flag)
            if not policy.thresholds and {"min_cell", "max_parameter_ratio"} & own.values.keys():
                raise click.UsageError("--min-cell and --max-parameter-ratio need --allow stats.")
        return policy

    def _catalog(self, worker: str | None, ledger: Ledger | None) -> Catalog:
        by_rows, served = self.groups().privacy.privacy_unit == "row", {}
        for dataset, own in self._datasets():
            with self.file.locating(own):
                if dataset.name in served:
                    raise click.UsageError(f"The dataset {dataset.name!r} is given as a flag too.")
                key = None
                if dataset.has_pseudonyms:
                    key = _required(ledger, "--pseudonyms").key_of_pseudonyms()
                served[dataset.name] = dataset.read(worker, key, by_rows)
        return Catalog(served)

    def _datasets(self) -> Iterator[tuple[Dataset, Section]]:
        names = [entry.partition("=")[0] for entry in self.values["files"]] + [*self.file.datasets]
        for own in (Section(), *self.file.datasets.values()):
            groups = self.groups(own)
            with self.file.locating(own):
                datasets = groups.data.datasets(groups.reading, names)
            hide = groups.sight.hide if "hide" in own.values else ()
            yield from ((attrs.evolve(dataset, hide=hide), own) for dataset in datasets)


def _required(ledger: Ledger | None, flag: str) -> Ledger:
    if ledger is None:
        raise click.UsageError(f"{flag} needs --state-dir, to remember things across restarts.")
    with ledger.transaction():  # A ledger that cannot be used should stop the worker now.
        return ledger
