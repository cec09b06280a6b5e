"""Federated training and evaluation of PyTorch, JAX and Keras models, and common statistics.

This code runs on the driver. It traces a model and an algorithm into a program, and workers only
ever receive that program.
"""

from fedra.learning import analytics, partitions
from fedra.learning.algorithms import fed_avg, fed_prox, fed_sgd, scaffold
from fedra.learning.asynchronous.buffer import buffered
from fedra.learning.constructors import from_function, from_jax, from_keras, from_torch
from fedra.learning.evaluation import Evaluation, fed_eval
from fedra.learning.example_privacy import dp_sgd
from fedra.learning.fitting import fit
from fedra.learning.history import History
from fedra.learning.mean_metrics import counted
from fedra.learning.model import Weights
from fedra.learning.optimizers import Optimizer, adagrad, adam, adamw, sgd, yogi
from fedra.learning.penalties import proximal
from fedra.learning.process import Process
from fedra.learning.state import State
from fedra.learning.trainer import Trainer, Update
from fedra.learning.transforms import chain, clip_by_norm, clip_by_value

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
    "adamw",
    "analytics",
    "buffered",
    "chain",
    "clip_by_norm",
    "clip_by_value",
    "counted",
    "dp_sgd",
    "fed_avg",
    "fed_eval",
    "fed_prox",
    "fed_sgd",
    "fit",
    "from_function",
    "from_jax",
    "from_keras",
    "from_torch",
    "partitions",
    "proximal",
    "scaffold",
    "sgd",
    "yogi",
]
