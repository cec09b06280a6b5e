"""`fedra backends`, which lists this machine's backends and probes which ops they run correctly."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs
import click

from fedra.backends import options, registry
from fedra.backends.compiling import CompilingBackend
from fedra.backends.edge.capabilities import tables
from fedra.backends.edge.capabilities.probing import DEFAULT_DTYPES, DEFAULT_TIMEOUT, Prober
from fedra.backends.edge.capabilities.tables import Table, Verdict
from fedra.backends.protocol import Backend, SpreadingBackend
from fedra.cli import terminal
from fedra.cli.parameters import output_option, seconds_option, split_commas
from fedra.errors import BackendError
from fedra.serialization.writing import write_atomically
from fedra.types.dtypes import NAMES


@click.group("backends", invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    """List the backends, with their devices and options."""
    if context.invoked_subcommand is None:
        rows = map(_summary, map(registry.to_backend, registry.names()))
        terminal.show_table(("backend", "status", "devices", "options"), rows)
        click.echo("\nFor a backend's options and capability table: fedra backends show NAME")


@command.command()
@click.argument("name")
def show(name: str) -> None:
    """Explain the options of the backend NAME, and sum up its capability table."""
    backend = _installed_backend(name)
    rows = []
    for field in options.options_of(type(backend)):
        default, values = options.as_text(field.default) or "none", field.metadata["values"]
        rows.append((field.name, default, values.description, field.metadata["description"]))
    terminal.show_table(("option", "default", "values", "meaning"), rows)
    if isinstance(backend, CompilingBackend):
        table = backend.table()
        click.echo(f"\n{_describe_table(table)}, probed with {_describe_versions(table.versions)}.")
        if dict(table.versions) != backend.versions():
            click.echo(f"This machine has {_describe_versions(backend.versions())}.")


@command.command()
@click.argument("backend")
@output_option("The YAML file to write.")
@click.option(
    "--extend", is_flag=True, help="Keep what the file has, and probe only what it lacks."
)
@click.option(
    "--ops", metavar="NAMES", help="The ops to probe, with commas.  [default: the common ops]"
)
@click.option(
    "--dtypes", metavar="NAMES", default=",".join(DEFAULT_DTYPES), help="The dtypes, with commas."
)
@click.option(
    "--block", metavar="NAMES", default="", help="Ops never to probe or to use, with commas."
)
@seconds_option("--timeout", DEFAULT_TIMEOUT, "The time after which an op counts as crashed.")
def probe(
    backend: str,
    output: Path,
    extend: bool,
    ops: str | None,
    dtypes: str,
    block: str,
    timeout: float,
) -> None:
    """Run ops on BACKEND with each dtype, and write down which give the right results.

    A table that is written again keeps its block list.
    """
    known = [dtype for dtype in NAMES if dtype != "str"]
    if unknown := [dtype for dtype in split_commas(dtypes) if dtype not in known]:
        problem = f"{unknown[0]!r} is not one of {', '.join(known)}."
        raise click.BadParameter(problem, param_hint="--dtypes")
    table = _starting_table(_installed_backend(backend), output, extend)
    table = attrs.evolve(table, blocked=table.blocked.union(split_commas(block)))
    # A new table takes the place of an old one only when it is complete.
    saves_as_it_goes = extend or not output.exists()
    if saves_as_it_goes:
        _save(table, output)
    with contextlib.closing(Prober(backend, timeout)) as prober:
        names = prober.common_ops() if ops is None else split_commas(ops)
        steps = prober.extend(table, names, split_commas(dtypes))
        for op, table in zip(names, steps, strict=True):
            click.echo(f"{op}: {'; '.join(_outcomes(table, op))}")
            if saves_as_it_goes:
                _save(table, output)
    _save(table, output)
    click.echo(f"Wrote {output}: {_describe_table(table)}.")
    if table.unprobed:
        click.echo(f"Not probed: {', '.join(table.unprobed)}")


def _starting_table(backend: Backend, path: Path, extend: bool) -> Table:
    versions = _versions_of(backend)
    if not path.exists():
        return Table(backend.name, versions)
    earlier = tables.read(path, backend.name)
    if extend and dict(earlier.versions) != versions:
        raise click.UsageError(
            f"{path} was probed with {_describe_versions(earlier.versions)}, and this machine has "
            f"{_describe_versions(versions)}. Leave out --extend to probe it all again."
        )
    return earlier if extend else Table(backend.name, versions, blocked=earlier.blocked)


def _save(table: Table, path: Path) -> None:
    write_atomically(path, [tables.dumps(table).encode()])


def _outcomes(table: Table, op: str) -> Iterator[str]:
    if op in table.unprobed:
        yield f"not probed, as {table.unprobed[op]}"
        return
    for verdict in Verdict:
        if found := [c for c, given in table.ops[op].items() if given is verdict]:
            folded = (" x ".join(map(",".join, each.values())) for each in tables.fold(found))
            yield f"{verdict} {' and '.join(folded)}"


def _describe_table(table: Table) -> str:
    verdicts = [verdict for op in table.ops.values() for verdict in op.values()]
    working = verdicts.count(Verdict.WORKS)
    return f"{len(table.ops)} ops, of whose {len(verdicts)} cases {working} work"


def _summary(backend: Backend) -> tuple[str, str, str, str]:
    if isinstance(backend, registry.Missing):
        return backend.name, f"unavailable: {backend.reason}", "", ""
    versions = _versions_of(backend)
    status = f"installed ({_describe_versions(versions)})" if versions else "installed"
    names = (field.name for field in options.options_of(type(backend)))
    return backend.name, status, ", ".join(_devices(backend)), ", ".join(names)


def _versions_of(backend: Backend) -> Mapping[str, str]:
    return backend.versions() if isinstance(backend, CompilingBackend) else {}


def _devices(backend: Backend) -> list[str]:
    if hasattr(backend, "devices_present"):
        return backend.devices_present()
    return list(backend.by_device()) if isinstance(backend, SpreadingBackend) else ["CPU"]


def _installed_backend(spec: str) -> Backend:
    backend = registry.to_backend(spec)
    if isinstance(backend, registry.Missing):
        raise BackendError(f"{backend.name}: {backend.reason}")
    return backend


def _describe_versions(versions: Mapping[str, str]) -> str:
    return ", ".join(map(" ".join, versions.items())) or "unknown versions"
