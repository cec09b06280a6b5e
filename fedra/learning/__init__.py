"""Federated training and evaluation of Keras models and plain functions, and common statistics.

This code runs on the driver. It traces a model and an algorithm into a program, and workers only
ever receive that program.
"""

from fedra.learning import analytics, partitions
from fedra.learning.algorithms import fed_avg, fed_prox, fed_sgd, scaffold
from fedra.learning.evaluation import Evaluation, fed_eval
from fedra.learning.fitting import fit
from fedra.learning.function_model import from_function
from fedra.learning.history import History
from fedra.learning.keras_model import from_keras
from fedra.learning.model import Weights
from fedra.learning.optimizers import Optimizer, adagrad, adam, sgd, yogi
from fedra.learning.process import Process
from fedra.learning.state import State
from fedra.learning.trainer import Trainer, Update, proximal

__all__ = [
    "Evaluation",
    "History",
    "Optimizer",
    "Process",
    "State",
    "Trainer",
    "Update",
    "Weights",
    "adagrad",
    "adam",
    "analytics",
    "fed_avg",
    "fed_eval",
    "fed_prox",
    "fed_sgd",
    "fit",
    "from_function",
    "from_keras",
    "partitions",
    "proximal",
    "scaffold",
    "sgd",
    "yogi",
]
