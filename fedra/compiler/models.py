"""What the compiler takes as a model, and how it traces the code that it adds to one."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from fedra.aggregators import tensors
from fedra.errors import FormatError
from fedra.graph.view import tensorflow_leaf
from fedra.ir.leaf import Leaf
from fedra.language import storage
from fedra.language.computation import Computation
from fedra.language.models import from_model
from fedra.serialization import container
from fedra.types import Type


def to_computation(model: Any) -> Computation:
    """From a computation, a file that `save` wrote, or anything that `from_model` takes."""
    if isinstance(model, Computation):
        return model
    if not (isinstance(model, str | os.PathLike) and _is_stored(Path(model))):
        return from_model(model)
    stored = storage.read(model)
    if not isinstance(stored, Computation):
        raise FormatError(f"{model} holds no computation. Pass a saved model or tf_computation.")
    return stored


def traced(function: Callable[..., tf.Tensor], types: Sequence[Type]) -> Leaf:
    """A leaf of code on tensors."""
    return tensorflow_leaf(tensors.leaf(function).specialize(*types))


def _is_stored(path: Path) -> bool:
    if path.suffix == ".fedra" or not path.is_file():
        return path.suffix == ".fedra"
    with path.open("rb") as file:
        return container.has_magic(file.read(container.HEADER_SIZE))
