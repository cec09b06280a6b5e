"""What compiling for any target gives, before it is checked and written."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from fedra.backends.splitting import SubgraphReport

Runner = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


@attrs.frozen
class Build:
    """The bytes of a file.

    Attributes:
        run: Runs it on the parameter's tensors, if this machine can.
        tolerance: How far the target's own arithmetic may move a result, relative to the largest.
    """

    content: bytes
    run: Runner | None
    tolerance: float = 1e-3
    subgraphs: tuple[SubgraphReport, ...] = ()
    log: str = ""
