"""`fedra compile`, which compiles a model for a device, acting as a driver if it calibrates."""

import contextlib
from pathlib import Path
from typing import Any

import attrs
import click

from fedra.cli import terminal
from fedra.cli.parameters import (
    FILE,
    OUTPUT_FOLDER,
    ReadFlags,
    driver_credentials_option,
    output_option,
    read_options,
)
from fedra.data.client_data import ClientData
from fedra.data.tables.sources import read_table
from fedra.data.viewable import Viewable
from fedra.language.held import held


@click.command("compile")
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@output_option("The file to write.")
@click.option(
    "--backend",
    metavar="NAME",
    default="litert",
    help="litert, iree or executorch, with any options, as in litert:precision=float16.",
)
@click.option("--config", type=FILE, help="A YAML file of stages and transforms.")
@click.option("--debug-dir", type=OUTPUT_FOLDER, help="A folder for the HTML report and logs.")
@click.option("--input-type", metavar="TYPE", help="A narrower parameter, such as float32[8,784].")
@click.option(
    "--max-batch-size",
    type=int,
    metavar="ROWS",
    help="For executorch: the most rows that a batch may have.  [default: 128]",
)
@click.option("--data", type=FILE, help="Calibrate on the rows of this file, to give int8.")
@click.option("--held", "dataset", metavar="NAME", help="Or on this dataset, which workers hold.")
@click.option(
    "--worker",
    "workers",
    metavar="HOST:PORT",
    multiple=True,
    help="A worker that holds it. Repeatable.",
)
@driver_credentials_option
@click.option(
    "--select",
    metavar="COLUMNS",
    multiple=True,
    help="The column of an input, or with commas those of a matrix. Repeat it for each input.",
)
@read_options
@click.option("--integer-ports", is_flag=True, help="Have an int8 model take and give int8.")
@click.option(
    "--architecture",
    metavar="NAME",
    help="For iree: host, x86_64, aarch64, riscv64, vmvx, cuda or vulkan.  [default: host]",
)
@click.option(
    "--chip-maker",
    metavar="NAME",
    help="Compile for a chip of google, intel, mediatek or qualcomm.",
)
@click.option("--chip-model", metavar="NAME", help="The maker's name for the chip, such as LNL.")
@click.option("--sdk", type=click.Path(path_type=Path), help="The vendor's folder of libraries.")
@click.option(
    "--subgraph",
    "subgraphs",
    type=click.IntRange(0),
    metavar="NUMBER",
    multiple=True,
    help="A subgraph that the chip may take. Repeatable.  [default: all]",
)
@click.option(
    "--flag",
    "flags",
    metavar="--NAME=VALUE",
    multiple=True,
    help="For IREE, or the chip's compiler. Repeatable.",
)
@click.option("--check/--no-check", default=True, help="Compare it with the model, if it can run.")
def command(
    file: Path,
    output: Path,
    config: Path | None,
    debug_dir: Path | None,
    data: Path | None,
    dataset: str | None,
    workers: tuple[str, ...],
    credentials: Path | None,
    select: tuple[str, ...],
    reading: ReadFlags,
    **options: Any,
) -> None:
    """Compile FILE to a .tflite file, a .pte file or an IREE module.

    FILE is a .keras file, a SavedModel, a .tflite file, or a leaf that fedra.save wrote. For
    executorch, it is a .pt2 file of torch.export.save. Reading that can run code, so use
    only a file that you trust.
    """
    if data is not None and dataset is not None:
        raise click.UsageError("Give either --data or --held.")
    if dataset is not None and not workers:
        raise click.UsageError("--held needs at least one --worker.")
    if dataset is None and (workers or credentials):
        raise click.UsageError(f"{'--worker' if workers else '--credentials'} needs --held.")
    if select and data is None and dataset is None:
        raise click.UsageError("--select needs --data or --held.")
    if output.resolve() in [path.resolve() for path in (data, config) if path]:
        raise click.UsageError(f"{output} is one of the inputs. Name another file to write.")
    rows: Viewable | None = None if dataset is None else held(dataset)
    if data is not None:
        rows = ClientData._of(read_table(data, None, reading.options_for()))
    if rows is not None and select:
        rows = rows.select(*map(_columns, select))
    from fedra import compiler
    from fedra.runtime.stacks import connect

    settings = compiler.Config() if config is None else compiler.Config.load(config)
    settings = attrs.evolve(settings, debug_dir=debug_dir or settings.debug_dir)
    with connect(workers, credentials=credentials) if workers else contextlib.nullcontext():
        artifact = compiler.compile(file, output, data=rows, config=settings, **options)
    for line in f"Wrote {artifact}".splitlines():
        click.echo(terminal.plain(line))
    if settings.debug_dir is not None and artifact.calibration is not None:
        click.echo(terminal.plain(f"The report is {settings.debug_dir / 'report.html'}"))


def _columns(text: str) -> str | list[str]:
    """One column, or with commas a matrix. A comma at the end makes a matrix of one column."""
    return [name for name in text.split(",") if name.strip()] if "," in text else text
