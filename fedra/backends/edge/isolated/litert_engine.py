"""Runs .tflite models with LiteRT, in a child process that shares its parent's modules."""

from typing import Any

from fedra.backends.edge.litert.interpreter import Interpreter


def load(model: bytes, debug: bool, **settings: Any) -> Interpreter:
    return Interpreter(model, show=print if debug else None, **settings)
