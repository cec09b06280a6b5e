"""Gives a .tflite model a signature, which names its inputs and outputs. It runs on the driver."""

from collections.abc import Iterator, Sequence

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from fedra.backends.edge.litert.editing import Editor
from fedra.formats import litert_models
from fedra.formats.tensorflow.nodes import unused_name
from fedra.types import FunctionType, StructType, Type


def signed(model: bytes, signature: FunctionType, argument: str | None) -> bytes:
    """The model with a signature, and with its type as metadata, which keeps the order.

    Args:
        argument: The name of the parameter, which counts if that is a single tensor.
    """
    editor, entry, metadata = Editor(model), schema.SignatureDefT(), schema.MetadataT()
    tree, graph = editor.tree, editor.graph
    entry.signatureKey, entry.subgraphIndex = litert_models.DEFAULT_SIGNATURE.encode(), 0
    entry.inputs = _entries(_names(signature.parameter, "input", argument), graph.inputs)
    entry.outputs = _entries(_names(signature.result, "output", None), graph.outputs)
    metadata.name, metadata.buffer = litert_models.TYPE_METADATA, len(tree.buffers)
    tree.buffers.append(schema.BufferT())
    tree.buffers[-1].data = np.frombuffer(str(signature).encode(), np.uint8)
    tree.signatureDefs, tree.metadata = [entry], [*(tree.metadata or ()), metadata]
    return editor.to_bytes()


def _entries(names: Sequence[str], tensors: Sequence[int]) -> list[object]:
    entries = []
    for name, tensor in zip(names, tensors, strict=True):
        entry = schema.TensorMapT()
        entry.name, entry.tensorIndex = name.encode(), tensor
        entries.append(entry)
    return entries


def _names(type_: Type | None, side: str, own: str | None) -> list[str]:
    """A name for each tensor: its path of fields, or as in `output_0` if it has no name."""
    if type_ is None:
        return []
    if not isinstance(type_, StructType):
        return [own or f"{side}_0"]
    names: list[str] = []
    for path in _paths(type_):
        wanted = "_".join(map(str, path if isinstance(path[0], str) else (side, *path)))
        names.append(unused_name(wanted, names))
    return names


def _paths(type_: Type) -> Iterator[tuple[str | int, ...]]:
    if not isinstance(type_, StructType):
        yield ()
        return
    for position, (name, child) in enumerate(zip(type_.names, type_.children, strict=True)):
        for path in _paths(child):
            yield (name or position, *path)
