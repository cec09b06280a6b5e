"""The `fedra` command. Each subcommand is the `command` in the module of its name.

A site's operator runs `worker`, `data`, `inspect` and `state` on the worker's machine. The other
commands are mostly run beside the driver.
"""

import importlib
import os
from typing import Any

import click

from fedra.backends.tensorflow.importing import keep_tensorflow_alone
from fedra.errors import FedraError
from fedra.version import __version__

__all__ = ["main"]

_COMMANDS = (
    "approvals",
    "audit",
    "backends",
    "certs",
    "compile",
    "data",
    "demo",
    "inspect",
    "ledger",
    "state",
    "status",
    "worker",
)

# gRPC reads this when it is imported. Fedra reports the same failures, more clearly.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")


class _Commands(click.Group):
    """The group of subcommands. It imports each on demand, and shows errors without tracebacks."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        keep_tensorflow_alone()
        return importlib.import_module(f"{__name__}.{cmd_name}").command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (FedraError, ValueError, OSError, ModuleNotFoundError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "show_default": True,
        "max_content_width": 100,
    },
)
@click.version_option(__version__, prog_name="fedra")
def main() -> None:
    """A typed runtime for federated computation."""
