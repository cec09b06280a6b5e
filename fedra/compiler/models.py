"""Turns anything that the compiler accepts as a model into a computation, on the driver."""

import os
from pathlib import Path
from typing import Any

from fedra.errors import FormatError
from fedra.language import storage
from fedra.language.computation import Computation
from fedra.language.models import from_model
from fedra.serialization import container


def to_computation(model: Any) -> Computation:
    """Accepts a computation, a file that `save` wrote, or anything that `from_model` takes."""
    if isinstance(model, Computation):
        return model
    if not (isinstance(model, str | os.PathLike) and _is_stored(Path(model).expanduser())):
        return from_model(model)
    stored = storage.read(model)
    if not isinstance(stored, Computation):
        raise FormatError(f"{model} holds no computation. Pass a saved model or tf_computation.")
    return stored


def _is_stored(path: Path) -> bool:
    if path.suffix == ".fedra":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(container.MAGIC)) == container.MAGIC
