"""Compiles a PyTorch graph to a .pte file whose ops run on XNNPACK, on the driver."""

import collections
import contextlib
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.utils.configs import get_xnnpack_edge_compile_config
from torch.fx.traceback import preserve_node_meta

from fedra.backends.compiling import inputs_of
from fedra.backends.edge.executorch import ExecuTorch
from fedra.backends.offloading import SubgraphReport
from fedra.backends.protocol import Cancellation, summary_of
from fedra.compiler import failures
from fedra.compiler.calibration.pipeline import Calibration
from fedra.compiler.export.builds import Build
from fedra.compiler.failures import OTHER_OPS, ToolError, place_of
from fedra.compiler.torch import exporting, marking, nodes
from fedra.compiler.torch.graph import TorchGraph
from fedra.errors import BackendError, FedraError
from fedra.formats import executorch_programs
from fedra.formats.effects import EXECUTORCH_FORMAT
from fedra.formats.operations import operations_in
from fedra.formats.tensorflow.nodes import Node
from fedra.ir.leaf import Leaf
from fedra.types import FunctionType, TensorType
from fedra.types.relations import map_tensors

_MOST_ROWS = 128


def build(
    calibration: Calibration, leaf: Leaf, backend: ExecuTorch, max_batch_size: int | None
) -> Build:
    """Compiles a calibrated module to a file of the leaf's type."""
    simulation, most_rows = calibration._simulated_graph, int(max_batch_size or _MOST_ROWS)
    assert isinstance(simulation, TorchGraph)
    graph = marking.marked(simulation, calibration._rounding.weights)
    said = io.StringIO()
    with _explaining_failure(graph, said), exporting.quietly(), exporting.with_plain_kernels():
        with preserve_node_meta():
            exported = exporting.export(_Module(graph), inputs_of(leaf), most_rows)
        signature = _signature_of(exported, leaf.type_signature)
        edge = exir.to_edge_transform_and_lower(
            exported,
            # The default one's check of each op fixes the size of the batch, as in a GRU.
            compile_config=get_xnnpack_edge_compile_config(),
            partitioner=[XnnpackPartitioner()],
            constant_methods={executorch_programs.TYPE_METHOD: str(signature)},
        )
        lowered = edge.exported_program().graph_module
        portable = list(_ops_in(lowered, graph))
        report = _report(lowered, portable)
        content = bytes(edge.to_executorch().buffer)
    log = f"{report}\n{said.getvalue()}"
    loaded = attrs.evolve(leaf, format=EXECUTORCH_FORMAT, payload=content)
    _require_capable(loaded, backend, portable, log)
    _require_room(loaded, most_rows, log)
    try:
        backend.load(content, loaded, inputs_of(leaf))
    except BackendError as error:
        raise _failure("ExecuTorch cannot load the file", error, graph) from None

    def run(arguments: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        executable = backend.load(
            content, loaded, tuple(TensorType(x.dtype, x.shape) for x in arguments)
        )
        try:
            return executable(arguments, Cancellation())
        except BackendError as error:
            raise _failure("ExecuTorch cannot run the file", error, graph) from None

    return Build(content, run, subgraphs=(report,), log=log, signature=signature)


class _Module(torch.nn.Module):
    """A graph as a module of flat tensors."""

    def __init__(self, graph: TorchGraph) -> None:
        super().__init__()
        self._graph = graph

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        graph = self._graph
        given = dict(zip(graph.inputs, tensors, strict=True))
        return tuple(nodes.run(graph.nodes, given, graph.outputs))


def _signature_of(exported: Any, declared: FunctionType) -> FunctionType:
    """The declared type, with the sizes of the results that follow from a fixed batch size."""
    results = (step.meta["val"] for step in exported.graph.output_node().args[0])
    result = map_tensors(lambda _: exporting.type_of(next(results)), declared.result)
    return FunctionType(declared.parameter, result)


def _ops_in(lowered: Any, graph: TorchGraph) -> Iterator[tuple[str, Node | None]]:
    """Each op that XNNPACK has not taken, as a .pte file names it, and the node that it is from."""
    for step in lowered.graph.nodes:
        if schema := getattr(step.target, "_schema", None):
            name = step.meta.get("custom", {}).get(nodes.ANNOTATION)
            yield schema.name, graph.nodes.get(name)


def _report(lowered: Any, portable: Sequence[tuple[str, Node | None]]) -> SubgraphReport:
    parts = [part.original_module.graph for part in lowered.children()]
    schemas = (getattr(step.target, "_schema", None) for part in parts for step in part.nodes)
    offloaded = sum(_computes(schema.name) for schema in schemas if schema)
    left = [op for op, _ in portable if _computes(op)]
    reasons = collections.Counter(f"XNNPACK did not take op {op}" for op in left)
    return SubgraphReport("forward", offloaded, offloaded + len(left), len(parts), dict(reasons))


def _computes(op: str) -> bool:
    return not op.startswith(("quantized_decomposed::", "executorch_prim::", "aten::sym_size"))


def _require_capable(
    loaded: Leaf, backend: ExecuTorch, portable: Sequence[tuple[str, Node | None]], log: str
) -> None:
    """Refuses a file that a worker with this capability table would refuse."""
    for operation in operations_in(loaded):
        if reason := backend.table().why_not(operation):
            node = next((node for op, node in portable if op == operation.op and node), None)
            where = f" It comes from {place_of(node)}." if node else ""
            raise ToolError(f"The capability table says that {reason}.{where} {OTHER_OPS}", log)
    if reason := backend.why_not(loaded):
        raise ToolError(f"ExecuTorch could not run the file, since {reason}.", log)


def _require_room(loaded: Leaf, most_rows: int, log: str) -> None:
    """The exporter lowers the bound on a size without a word, if some op needs that."""
    method = executorch_programs.read(loaded.payload)
    for type_, own, shape in zip(
        inputs_of(loaded), method.inputs, method.largest_inputs, strict=True
    ):
        if type_.static_shape is None and own is not None and own.static_shape is not None:
            raise ToolError(
                "ExecuTorch's converter could not keep the size of the batch open. Give an "
                "input_type with a fixed batch size.",
                log,
            )
        if type_.static_shape is None and shape[0] < most_rows:
            raise ToolError(
                f"The file could take only {shape[0]} rows at a time, not {most_rows}. Set "
                "max_batch_size to that, or give an input_type with a fixed batch size.",
                log,
            )


@contextlib.contextmanager
def _explaining_failure(graph: TorchGraph, said: io.StringIO) -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            yield
    except FedraError:
        raise
    except Exception as error:  # ExecuTorch has many exception classes.
        failure = _failure("ExecuTorch's converter failed", error, graph)
        failure.log += said.getvalue()
        raise failure from None


def _failure(what: str, error: Exception, graph: TorchGraph) -> ToolError:
    """An error that names the node whose op ExecuTorch's own error does, if there is one."""
    log = failures.log_of(error)
    by_op: Mapping[str, Node] = {node.op: node for node in reversed(list(graph.nodes.values()))}
    named = re.findall(r"aten(?:::|\.|_)_?(\w+?)(?:_copy|_default|_out)*\b", str(error))
    if node := next(filter(None, map(by_op.get, named)), None):
        return ToolError(f"{what}, at {place_of(node)}. {OTHER_OPS}", log, summary_of(error))
    return ToolError(f"{what}.", log, summary_of(error))
