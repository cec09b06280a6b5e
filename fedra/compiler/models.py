"""Turns any model that the compiler accepts into a computation or a graph, on the driver."""

import os
import sys
from pathlib import Path
from typing import Any

from fedra import extras
from fedra.compiler.graphs import ModelGraph
from fedra.errors import FormatError, TypeCheckError
from fedra.formats.effects import ATEN_FORMAT
from fedra.language import storage
from fedra.language.computation import Computation
from fedra.language.models import from_model
from fedra.serialization import container


def read(model: Any) -> Any:
    """A PyTorch module or exported program as it is, and any other model as a computation."""
    if isinstance(model, str | os.PathLike) and Path(model).suffix == ".pt2":
        return _exported_program(Path(model).expanduser())
    if torch := sys.modules.get("torch"):
        is_keras = "keras" in sys.modules and isinstance(model, sys.modules["keras"].Model)
        if isinstance(model, torch.nn.Module | torch.export.ExportedProgram) and not is_keras:
            return model
    computation = to_computation(model)
    if getattr(computation.definition, "format", None) == ATEN_FORMAT:
        raise TypeCheckError(
            f"{computation.__name__} is a torch_computation, which has lost its layers. Pass the "
            "module itself, or a .pt2 file that torch.export.save wrote."
        )
    return computation


def graph_of(model: Any, data: Any, input_type: Any) -> ModelGraph:
    """The graph of what `read` gave. A module's type is `input_type`, or else that of the data."""
    if isinstance(model, Computation):
        from fedra.compiler.tensorflow.graph import TensorFlowGraph

        return TensorFlowGraph(model)
    from fedra.compiler.torch import reading

    return reading.graph_of(model, data, input_type)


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


def _exported_program(path: Path) -> Any:
    torch = extras.require("torch", extra="executorch", purpose="A .pt2 file")
    with path.open("rb") as file:
        try:
            return torch.export.load(file)
        except Exception as error:  # PyTorch has many exception classes.
            message = f"{path} is not a program that torch.export.save wrote."
            raise FormatError(message, detail=str(error)) from None


def _is_stored(path: Path) -> bool:
    if path.suffix == ".fedra":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(container.MAGIC)) == container.MAGIC
