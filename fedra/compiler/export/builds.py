"""The result of compiling for any target, before the driver checks and writes it."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from fedra.backends.offloading import SubgraphReport
from fedra.types import FunctionType

Runner = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


@attrs.frozen
class Build:
    """The bytes of a compiled file, with what is needed to check it.

    Attributes:
        run: A function that runs it on the parameter's tensors, or None if this machine cannot.
        tolerance: How far the target's own arithmetic may move a result, relative to the largest.
        signature: The file's type, if it may differ from the one that it was compiled for.
    """

    content: bytes
    run: Runner | None
    tolerance: float = 1e-3
    subgraphs: tuple[SubgraphReport, ...] = ()
    log: str = ""
    signature: FunctionType | None = None
