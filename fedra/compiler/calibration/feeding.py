"""Arranges the clients' rows in the batches that a model takes. It runs on the driver."""

from typing import Any

from fedra.data.viewable import Viewable
from fedra.errors import TypeCheckError
from fedra.language.computation import Computation
from fedra.types import CLIENTS, FederatedType, SequenceType, TensorType, Type

_BATCH_SIZE = 64


def at_clients(model: Computation) -> Type:
    """The type of data that holds, at each client, a sequence of batches for the model."""
    parameter = model.type_signature.parameter
    if parameter is None or parameter.contains(SequenceType):
        raise TypeCheckError(
            f"To be calibrated, {model.__name__} must take a batch of rows, "
            f"but it takes {parameter or 'nothing'}."
        )
    return FederatedType(SequenceType(parameter), CLIENTS)


def in_batches(data: Any, model: Computation) -> Viewable:
    """The data in batches that suit the model, or unchanged if it is batched already."""
    if not isinstance(data, Viewable):
        raise TypeCheckError(
            f"The data is a {type(data).__name__}. Pass fd.held(name).select(...), or "
            "fd.ClientData([...]) with the model's inputs for each client."
        )
    if data._view.arrangement.batch_size is not None:
        return data
    parameter = model.type_signature.parameter
    atoms = parameter.atoms if parameter else ()
    fixed = next((a.shape[0] for a in atoms if isinstance(a, TensorType) and a.shape), None)
    return data.batch(fixed or _BATCH_SIZE, drop_remainder=fixed is not None)
