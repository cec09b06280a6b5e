"""`tff.learning`: TFF's models, optimizers and algorithms, over Fedra's training steps."""

from fedra.compat import missing_names
from fedra.compat.tff.learning import algorithms, metrics, models, optimizers, templates
from fedra.compat.tff.learning.clients.work import ClientWeighting, LoopImplementation
from fedra.compat.tff.learning.default_aggregators import dp_aggregator, robust_aggregator

__all__ = [
    "ClientWeighting",
    "LoopImplementation",
    "algorithms",
    "dp_aggregator",
    "metrics",
    "models",
    "optimizers",
    "robust_aggregator",
    "templates",
]
__getattr__ = missing_names.getattr_for(__name__)
