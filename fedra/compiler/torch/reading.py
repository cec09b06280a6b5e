"""Works out the type of a PyTorch module's input, and makes its graph, on the driver."""

from typing import Any

import torch
from torch.export import ExportedProgram

from fedra.compiler.calibration.feeding import require_data
from fedra.compiler.failures import ToolError
from fedra.compiler.torch import exporting
from fedra.compiler.torch.graph import TorchGraph
from fedra.data.arrangement import rows_in
from fedra.errors import TypeCheckError
from fedra.types import StructType, TensorType, Type, dtypes, to_type
from fedra.types.relations import map_tensors


def graph_of(model: Any, data: Any, input_type: Any) -> TorchGraph:
    """The graph for any number of rows, or if that fails, for the number that `input_type` has."""
    declared = _parameter_of(model, data, input_type)
    for tensor in declared.atoms:
        is_numeric = isinstance(tensor, TensorType) and tensor.dtype != dtypes.STRING
        shape = getattr(tensor, "shape", None)
        if not is_numeric or shape is None or None in shape[1:]:
            raise TypeCheckError(
                f"A PyTorch module is compiled for tensors of numbers in which only the first size "
                f"may be unknown, unlike {tensor}. Give an input_type such as float32[?,1,28,28], "
                "and pad the data to a fixed length."
            )
    if data is not None and (general := map_tensors(_with_any_rows, declared)) != declared:
        try:
            return _exported(model, general)
        except (ToolError, TypeCheckError, RuntimeError, AssertionError):
            pass  # The module may work for only the declared size. If not, it fails again below.
    return _exported(model, declared)


def _exported(model: Any, parameter: Type) -> TorchGraph:
    nodes, result = exporting.nodes_of(model, parameter)
    return TorchGraph(type(model).__name__, parameter, result, nodes)


def _parameter_of(model: Any, data: Any, input_type: Any) -> Type:
    if input_type is not None:
        return to_type(input_type)
    if isinstance(model, ExportedProgram):
        return _declared_by(model)
    if data is None:
        raise TypeCheckError(
            f"{type(model).__name__} does not say what it takes. Pass data, or an input_type such "
            "as float32[?,1,28,28]."
        )
    member = require_data(data).type_signature.member
    return map_tensors(_as_in_training, rows_in(member, data._view.arrangement))


def _declared_by(program: ExportedProgram) -> Type:
    names = set(program.graph_signature.user_inputs)
    values = [step.meta["val"] for step in program.graph.nodes if step.name in names]
    args, kwargs = program.call_spec.in_spec.unflatten(values)
    fields = [*((None, x) for x in args), *kwargs.items()]
    if (args and kwargs) or not all(torch.is_tensor(x) for _, x in fields):
        raise TypeCheckError(
            "An exported program must take tensors, all by position or all by name. Export it so."
        )
    types = [(name, exporting.type_of(x)) for name, x in fields]
    return types[0][1] if len(args) == 1 else StructType(types)


def _as_in_training(tensor: TensorType) -> TensorType:
    """A module gets floats as float32, and integers as int64, except for uint8."""
    if tensor.dtype.kind in "iu" and tensor.dtype != "uint8":
        return TensorType("int64", tensor.shape)
    return TensorType("float32", tensor.shape) if dtypes.is_inexact(tensor.dtype) else tensor


def _with_any_rows(tensor: TensorType) -> TensorType:
    return TensorType(tensor.dtype, (None, *tensor.shape[1:])) if tensor.shape else tensor
