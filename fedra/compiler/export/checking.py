"""Compares a compiled file's results with its source's on made-up inputs, on the driver."""

from collections.abc import Sequence

import numpy as np

from fedra.backends.agreement import agree
from fedra.backends.compiling import checked, inputs_of
from fedra.compiler.calibration import samples
from fedra.compiler.calibration.histograms import Histogram
from fedra.compiler.export.builds import Runner
from fedra.compiler.failures import ToolError
from fedra.ir.leaf import Leaf
from fedra.types import dtypes

# A tolerance up to this allows only for the order of additions, so integer results must be equal.
_EXACT = 2e-3


def compare(run: Runner, source: Leaf, seen: Sequence[Histogram | None], tolerance: float) -> bool:
    """Raises an error if the results differ. Returns False if the source itself cannot be run.

    `seen` has the histogram of each input that was measured.
    """
    types, is_compared = inputs_of(source), False
    is_open = any(type_.shape and type_.shape[0] is None for type_ in types)
    for rows in (2, 1) if is_open else (2,):
        arguments = samples.made_up(types, seen, rows)
        if (expected := samples.results_of(source, arguments)) is not None:
            _require_close(run, source, arguments, expected, tolerance)
            is_compared = True
    return is_compared


def _require_close(
    run: Runner,
    source: Leaf,
    arguments: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    tolerance: float,
) -> None:
    results = checked(run(arguments), source.type_signature.result.atoms)
    for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        if not _is_close(actual, wanted, tolerance):
            raise ToolError(
                f"For made-up inputs, result {index} differs from the model's by more than "
                f"{tolerance:.1%} of its largest value. If you expect that, pass check=False "
                "or --no-check.",
                f"Inputs:\n{arguments}\nThe model gives:\n{wanted!r}\nThe file gives:\n{actual!r}",
            )


def _is_close(actual: np.ndarray, wanted: np.ndarray, tolerance: float) -> bool:
    if actual.shape != wanted.shape:
        return False
    if dtypes.is_inexact(wanted.dtype):
        is_defined = np.isfinite(wanted)
        if wanted.dtype.itemsize < 4:
            tolerance = max(tolerance, 0.05)
        return agree(actual[is_defined], wanted[is_defined], tolerance)
    return tolerance > _EXACT or agree(actual, wanted, 0)
