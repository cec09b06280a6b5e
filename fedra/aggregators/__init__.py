"""Ways to combine the clients' values at the server. One that takes an `inner` one wraps it.

An aggregator's Python code runs only on the driver, while a computation is traced. What it does for
each client becomes part of the program, and runs wherever the clients are. Programs are approved by
their digests, which cover the names of each array computation and its parameters, so renaming one
here makes sites approve their programs again.
"""

from fedra.aggregators.basic import drop_non_finite, mean, sum
from fedra.aggregators.clipping import adaptive_clipping, clipping
from fedra.aggregators.privacy import differentially_private
from fedra.aggregators.protocol import Aggregate, Aggregator, Inputs, Sampling, Wrapper
from fedra.aggregators.quantization import quantized
from fedra.aggregators.robust import krum, median, trimmed_mean
from fedra.aggregators.secure import secure_mean
from fedra.aggregators.sparsification import top_k

__all__ = [
    "Aggregate",
    "Aggregator",
    "Inputs",
    "Sampling",
    "Wrapper",
    "adaptive_clipping",
    "clipping",
    "differentially_private",
    "drop_non_finite",
    "krum",
    "mean",
    "median",
    "quantized",
    "secure_mean",
    "sum",
    "top_k",
    "trimmed_mean",
]
