"""`tff.learning.models`: TFF's two kinds of model, and the ways to make them from Keras."""

from fedra.compat import missing_names
from fedra.compat.tff.learning.models.from_keras import from_keras_model
from fedra.compat.tff.learning.models.functional import (
    FunctionalModel,
    functional_model_from_keras,
    model_from_functional,
)
from fedra.compat.tff.learning.models.variable import (
    BatchOutput,
    ModelWeights,
    VariableModel,
    weights_type_from_model,
)

__all__ = [
    "BatchOutput",
    "FunctionalModel",
    "ModelWeights",
    "VariableModel",
    "from_keras_model",
    "functional_model_from_keras",
    "model_from_functional",
    "weights_type_from_model",
]
__getattr__ = missing_names.getattr_for(__name__)
