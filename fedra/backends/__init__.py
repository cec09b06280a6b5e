"""Backends, which are the engines that run leaves, on a driver and on a worker.

`protocol` says what a backend must offer, and `registry` finds one by name. `numpy`, `tensorflow`,
`torch`, `xla` and `edge` hold Fedra's own. A backend's library is imported when it is first used.
"""

from fedra.backends.edge.armnn import ArmNN
from fedra.backends.edge.executorch import ExecuTorch
from fedra.backends.edge.iree import IREE
from fedra.backends.edge.litert import LiteRT, quantization_of
from fedra.backends.numpy import NumPy
from fedra.backends.protocol import Backend, Cancellation, Executable
from fedra.backends.registry import BackendWarning
from fedra.backends.tensorflow import TensorFlow
from fedra.backends.torch import Torch
from fedra.backends.xla import XLA
from fedra.ir.leaf import Leaf

__all__ = [
    "IREE",
    "XLA",
    "ArmNN",
    "Backend",
    "BackendWarning",
    "Cancellation",
    "ExecuTorch",
    "Executable",
    "Leaf",
    "LiteRT",
    "NumPy",
    "TensorFlow",
    "Torch",
    "quantization_of",
]
