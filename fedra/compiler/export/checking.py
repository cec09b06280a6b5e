"""Compares a compiled file's results with its source's on made-up inputs, on the driver."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedra.backends import registry
from fedra.backends.agreement import agree
from fedra.backends.compiling import checked, inputs_of
from fedra.backends.protocol import Cancellation
from fedra.compiler.calibration.histograms import Histogram
from fedra.compiler.export.builds import Runner
from fedra.compiler.export.logs import ToolError
from fedra.errors import ExecutionError
from fedra.formats.tensorflow.graph_defs import INPUT
from fedra.ir.leaf import Leaf
from fedra.types import dtypes

# A tolerance up to this allows only for the order of additions, so integer results must be equal.
_EXACT = 2e-3


def compare(run: Runner, source: Leaf, seen: Mapping[str, Histogram], tolerance: float) -> bool:
    """Raises an error if the results differ. Returns False if the source itself cannot be run."""
    arguments = _samples(source, seen)
    engine = next((b for b in registry.to_backends(None) if not b.why_not(source)), None)
    if engine is None:
        return False
    try:
        expected = engine.compile(source)(arguments, Cancellation())
    except ExecutionError:
        return False
    results = checked(run(arguments), source.type_signature.result.atoms)
    for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        if not _is_close(actual, wanted, tolerance):
            raise ToolError(
                f"For made-up inputs, result {index} differs from the model's by more than "
                f"{tolerance:.1%} of its largest value. If you expect that, pass check=False "
                "or --no-check.",
                f"Inputs:\n{arguments}\nThe model gives:\n{wanted!r}\nThe file gives:\n{actual!r}",
            )
    return True


def _is_close(actual: np.ndarray, wanted: np.ndarray, tolerance: float) -> bool:
    if actual.shape != wanted.shape:
        return False
    if dtypes.is_inexact(wanted.dtype):
        is_defined = np.isfinite(wanted)
        if wanted.dtype.itemsize < 4:
            tolerance = max(tolerance, 0.05)
        return agree(actual[is_defined], wanted[is_defined], tolerance)
    return tolerance > _EXACT or agree(actual, wanted, 0)


def _samples(source: Leaf, seen: Mapping[str, Histogram]) -> Sequence[np.ndarray]:
    """Made-up inputs. Floats come from their histogram, or else from 0 to 1. Integers are 0."""
    random, samples = np.random.default_rng(0), []
    for index, type_ in enumerate(inputs_of(source)):
        shape = [2 if size is None else size for size in type_.shape or ()]
        values, histogram = random.random(shape), seen.get(f"{INPUT.format(index)}:0")
        if histogram is not None and histogram.counts.any():
            shares = np.append(0, histogram.counts.cumsum()) / histogram.counts.sum()
            values = np.interp(values, shares, histogram.edges)
        if not dtypes.is_inexact(type_.dtype):
            values = np.zeros(shape)
        samples.append(np.asarray(values).astype(type_.dtype))
    return samples
