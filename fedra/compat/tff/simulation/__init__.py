"""`tff.simulation`: clients' datasets, and a loop that trains on them."""

from fedra.compat import missing_names
from fedra.compat.tff.simulation import datasets
from fedra.compat.tff.simulation.compositions import (
    compose_dataset_computation_with_computation,
    compose_dataset_computation_with_iterative_process,
    compose_dataset_computation_with_learning_process,
)
from fedra.compat.tff.simulation.training_loop import (
    EVALUATION_METRICS_PREFIX,
    EVALUATION_TIME_KEY,
    ROUND_NUMBER_KEY,
    TRAINING_TIME_KEY,
    build_uniform_sampling_fn,
    run_training_process,
)

__all__ = [
    "EVALUATION_METRICS_PREFIX",
    "EVALUATION_TIME_KEY",
    "ROUND_NUMBER_KEY",
    "TRAINING_TIME_KEY",
    "build_uniform_sampling_fn",
    "compose_dataset_computation_with_computation",
    "compose_dataset_computation_with_iterative_process",
    "compose_dataset_computation_with_learning_process",
    "datasets",
    "run_training_process",
]
__getattr__ = missing_names.getattr_for(__name__)
