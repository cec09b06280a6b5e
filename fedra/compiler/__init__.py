"""Takes a trained model to a device: partitioning, federated calibration and compiled files.

The compiler runs on the driver. Only the computations that measure a model's tensors on the
clients' data are sent to workers.
"""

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
