"""From a trained model to a device: partitioning, federated calibration and compiled files."""

from fedra.compiler.calibration.pipeline import Calibration, calibrate
from fedra.compiler.config import Config
from fedra.compiler.export.artifacts import Artifact, compile
from fedra.compiler.partitions import Partitioning, partition
from fedra.compiler.quantization.schemes import Quantize, Scheme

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
