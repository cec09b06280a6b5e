"""Imports the libraries that come with Fedra's extras."""

import importlib
import re
import shlex
from types import ModuleType


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Imports a module, or says how to install the extra that has it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs {error.name}. {how_to_install(extra)}", name=error.name
        ) from None


def how_to_install(extra: str) -> str:
    """The command names the extra's own packages, because no index has Fedra."""
    if requirements := _requirements_of(extra):
        return f"Install the extra fedra[{extra}] with: pip install {shlex.join(requirements)}"
    return f"Install the extra fedra[{extra}] from a clone, with: pip install '.[{extra}]'"


def _requirements_of(extra: str) -> list[str]:
    from importlib import metadata

    try:
        declared = [line.partition(";") for line in metadata.requires("fedra") or ()]
    except metadata.PackageNotFoundError:  # It runs from its source, as it does under Bazel.
        return []
    marker = re.compile(rf"""extra == ['"]{re.escape(extra)}['"]""")
    return [requirement.strip() for requirement, _, markers in declared if marker.search(markers)]
