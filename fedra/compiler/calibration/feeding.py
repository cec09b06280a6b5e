"""Arranges the clients' rows in the batches that a model takes. It runs on the driver."""

from typing import Any

from fedra.compiler.graphs import ModelGraph
from fedra.data.viewable import Viewable
from fedra.errors import TypeCheckError
from fedra.types import CLIENTS, FederatedType, SequenceType, TensorType, Type


def at_clients(model: ModelGraph) -> Type:
    """The type of data that holds, at each client, a sequence of batches for the model."""
    parameter = model.parameter
    if parameter is None or parameter.contains(SequenceType):
        raise TypeCheckError(
            f"To be calibrated, {model.name} must take a batch of rows, "
            f"but it takes {parameter or 'nothing'}."
        )
    return FederatedType(SequenceType(parameter), CLIENTS)


def require_data(data: Any) -> Viewable:
    if not isinstance(data, Viewable):
        raise TypeCheckError(
            f"The data is a {type(data).__name__}. Pass fd.held(name).select(...), or "
            "fd.ClientData([...]) with the model's inputs for each client."
        )
    return data


def in_batches(data: Any, model: ModelGraph) -> Viewable:
    """The data in batches that suit the model, or unchanged if it is batched already."""
    if require_data(data)._view.arrangement.batch_size is not None:
        return data
    parameter = model.parameter
    atoms = parameter.atoms if parameter else ()
    fixed = next((a.shape[0] for a in atoms if isinstance(a, TensorType) and a.shape), None)
    return data.batch(fixed or model.batch_size, drop_remainder=fixed is not None)
