"""The options that say how a worker computes: its backends, threads and store of client state."""

from pathlib import Path
from typing import get_args

import attrs
import click

from fedra.backends import registry
from fedra.cli.parameters import LIST, OUTPUT_FILE, OUTPUT_FOLDER, option_group
from fedra.executors.device.program_memory import ProgramMemory
from fedra.executors.device.tuning import TuningLevel
from fedra.worker.site_device import SiteDevice
from fedra.worker.state_store import StateStore


@attrs.frozen
class Device:
    state_dir: Path | None
    backends: tuple[str, ...] | None
    tuning_file: Path | None
    tuning_level: TuningLevel | None
    threads: int | None

    def executor(self, max_state_size: int, programs: ProgramMemory) -> SiteDevice:
        backends = registry.to_backends(None if self.backends is None else list(self.backends))
        if not registry.available(backends):
            raise click.BadParameter("None of these is available.", param_hint="--backends")
        return SiteDevice(
            backends,
            threads=self.threads,
            states=StateStore(self.state_dir, max_state_size),
            programs=programs,
            tuning_file=self.tuning_file,
            tuning_level=self.tuning_level,
        )


device_options = option_group(
    "device",
    Device,
    click.option(
        "--state-dir",
        type=OUTPUT_FOLDER,
        help="Keep clients' state, approvals and the privacy budget here, across restarts.",
    ),
    click.option(
        "--backends",
        type=LIST,
        metavar="NAMES",
        help="A preference list with commas, as in litert:threads=2,tensorflow. "
        "By default, each leaf runs on the engine that it was made for.",
    ),
    click.option(
        "--tuning-file",
        type=OUTPUT_FILE,
        help="Time each stage on each backend, and keep the winners here.",
    ),
    click.option(
        "--tuning-level",
        type=click.Choice(get_args(TuningLevel)),
        help="How long to time for.  [default: normal]",
    ),
    click.option(
        "--threads",
        type=click.IntRange(1),
        help="How many shards of the clients run at once.  [default: one per core]",
    ),
)
