"""From a trained model to a device: partitioning, federated calibration and compiled files."""

from fedra.compiler.artifacts import Artifact, compile
from fedra.compiler.calibration import Calibration, calibrate
from fedra.compiler.config import Config
from fedra.compiler.partitions import Partitioning, partition
from fedra.compiler.schemes import Quantize, Scheme

__all__ = [
    "Artifact",
    "Calibration",
    "Config",
    "Partitioning",
    "Quantize",
    "Scheme",
    "calibrate",
    "compile",
    "partition",
]
