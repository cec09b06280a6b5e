"""From a trained model to a device: partitioning, federated calibration and compiled files."""

from fedra.compiler.partitions import Partitioning, partition

__all__ = ["Partitioning", "partition"]
