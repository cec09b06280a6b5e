"""Imports optional libraries, and tells the user which of Fedra's extras installs a missing one.

It is used on drivers and workers alike.
"""

import re
import shlex
from types import ModuleType

from fedra.imports import import_module


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Imports a module. If it is missing, the error says that `purpose` needs it, and the fix."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The library is there, and something that it imports is missing.
        raise ModuleNotFoundError(
            f"{purpose} needs {error.name}. {how_to_install(extra)}", name=error.name
        ) from None


def require_dp_accounting() -> ModuleType:
    """Both a driver's accountant and a site's own privacy budget need this library."""
    return require("dp_accounting", extra="privacy", purpose="Differential privacy")


def how_to_install(extra: str) -> str:
    """A sentence with the pip command for an extra.

    The command names the extra's own packages, because Fedra itself is on no package index.
    """
    if requirements := _requirements_of(extra):
        return f"Install the extra fedra[{extra}] with: pip install {shlex.join(requirements)}"
    return f"Install the extra fedra[{extra}] from a clone, with: pip install '.[{extra}]'"


def _requirements_of(extra: str) -> list[str]:
    from importlib import metadata  # It would add about a tenth to the time of `import fedra`.

    try:
        declared = [line.partition(";") for line in metadata.requires("fedra") or ()]
    except metadata.PackageNotFoundError:  # Fedra runs from its source, as under Bazel.
        return []
    marker = re.compile(rf"""extra == ['"]{re.escape(extra)}['"]""")
    return [requirement.strip() for requirement, _, markers in declared if marker.search(markers)]
