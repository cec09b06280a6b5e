"""TensorFlow Federated 0.87's core, learning and simulation, under its names, on the driver.

Write `from fedra.compat import tff` in place of `import tensorflow_federated as tff`. It makes
Fedra's own types and computations, so the two sets of names can be mixed. Importing it adds TFF's
methods to Fedra's types.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fedra import CLIENTS, SERVER, Computation
from fedra.compat import missing_names, specs, type_methods
from fedra.compat.saved.intrinsics import federated_secure_select
from fedra.compat.tff import backends, framework, jax, structure, templates, tensorflow, types
from fedra.compat.tff.tensorflow import computation as tf_computation
from fedra.compat.tff.types import (
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    StructWithPythonType,
    TensorType,
    Type,
    to_type,
)
from fedra.compat.tff.types import at_clients as type_at_clients
from fedra.compat.tff.types import at_server as type_at_server
from fedra.language import decorators, operands, operators
from fedra.language.operators import *  # noqa: F403 - it lists them
from fedra.language.tracing import Traced as Value
from fedra.language.tracing import require_trace

if TYPE_CHECKING:
    from fedra.compat.tff import aggregators, learning, simulation

__all__ = [
    "CLIENTS",
    "SERVER",
    "Computation",
    "FederatedType",
    "FunctionType",
    "SequenceType",
    "StructType",
    "StructWithPythonType",
    "TensorType",
    "Type",
    "Value",
    "aggregators",
    "backends",
    "federated_computation",
    "federated_secure_select",
    "framework",
    "jax",
    "learning",
    "simulation",
    "structure",
    "templates",
    "tensorflow",
    "tf_computation",
    "to_type",
    "to_value",
    "type_at_clients",
    "type_at_server",
    "types",
]
__all__ += operators.__all__

federated_computation = specs.tff_style_decorator(decorators.federated_computation)


def __getattr__(name: str) -> Any:
    if name in __all__:  # The remaining modules import TensorFlow, which takes seconds.
        return importlib.import_module(f"{__name__}.{name}")
    return missing_names.getattr_for(__name__)(name)


def to_value(arg: Any, type_spec: Any = None) -> Value:
    """A constant, a computation or a container of traced values, as one traced value."""
    trace = require_trace("to_value")
    if type_spec is None:
        return operands.to_traced(trace, arg)
    return operands.conform(trace, arg, to_type(type_spec), "The value")


type_methods.install()
