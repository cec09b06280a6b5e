"""Runs a model that a vendor's plugin has compiled, in a child process of the driver.

The child's environment lets it find the vendor's libraries. Even in CPU mode, Intel's plugin asks
an NPU for every buffer that it is not given. So each tensor that it touches is made an input or
output of the model, and gets a buffer borrowed from a plain model, the lender.
"""

import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from flatbuffers import flexbuffers

from fedra.backends.edge.litert.editing import Editor
from fedra.compiler.export.builds import Runner
from fedra.compiler.failures import ToolError
from fedra.formats import litert_models

OP = "DISPATCH_OP"

_PAGE = 4096


def runner(model: bytes, environment: Mapping[str, str]) -> Runner:
    outputs = [port.type for port in litert_models.ports_of(model)[1]]

    def run(arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = [np.zeros(type_.static_shape or (), type_.dtype) for type_ in outputs]
        with tempfile.TemporaryDirectory(prefix="fedra-") as scratch:
            exposed = _with_boundaries_exposed(model)
            Path(scratch, "model.tflite").write_bytes(exposed)
            Path(scratch, "lender.tflite").write_bytes(_lender_for(exposed))
            for name, arrays in (("inputs", arguments), ("outputs", results)):
                np.savez(Path(scratch, name), *arrays)
            script = Path(__file__).with_name("dispatch_child.py")
            done = subprocess.run(
                [sys.executable, "-P", script, scratch],
                env=environment,
                capture_output=True,
                check=False,
            )
            if done.returncode:
                log = (done.stdout + done.stderr).decode(errors="replace")
                raise ToolError("LiteRT could not run the compiled model.", log)
            with np.load(Path(scratch, "outputs.npz")) as stored:
                return list(stored.values())

    return run


def _with_boundaries_exposed(model: bytes) -> bytes:
    """The same model, with the tensors between its partitions as further outputs."""
    editor = Editor(model)
    graph = editor.graph
    offloaded = [op for op in graph.operators if editor.name_of(op) == OP]
    touched = {tensor for op in offloaded for tensor in (*op.inputs, *op.outputs)}
    graph.outputs += sorted(touched - {*graph.inputs, *graph.outputs})
    editor.tree.signatureDefs = None  # With one, LiteRT would take the buffers in its order.
    # The vendor's code lies outside the flatbuffer, and is found by its offset in the file. So the
    # whole old file is appended to the new one, and the offsets are moved to match.
    start = (2 * len(model) // _PAGE + 1) * _PAGE
    for op in (op for each in editor.tree.subgraphs for op in each.operators or ()):
        if editor.name_of(op) == OP:
            options = flexbuffers.Loads(bytes(op.customOptions))
            options["bytecode_offset"] += start
            op.customOptions = np.frombuffer(flexbuffers.Dumps(options), np.uint8)
    for buffer in editor.tree.buffers:
        if buffer.offset > 1:
            buffer.offset += start
    return editor.to_bytes().ljust(start, b"\0") + model


def _lender_for(model: bytes) -> bytes:
    """A model with no ops, whose inputs are like the inputs and then the outputs of another."""
    editor = Editor(model)
    graph, tree = editor.graph, editor.tree
    graph.tensors = [graph.tensors[tensor] for tensor in (*graph.inputs, *graph.outputs)]
    graph.inputs, graph.outputs = list(range(len(graph.tensors))), [0]
    for tensor in graph.tensors:
        tensor.buffer = 0
    graph.operators, tree.subgraphs, tree.buffers = [], [graph], tree.buffers[:1]
    tree.operatorCodes = tree.signatureDefs = tree.metadata = None
    return editor.to_bytes()
