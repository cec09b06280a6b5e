"""Imports the libraries that come with Fedra's extras."""

import importlib
from types import ModuleType


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Imports a module, or says how to install the extra that has it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs {error.name}. Install it with: pip install 'fedra[{extra}]'",
            name=error.name,
        ) from None
