"""What a view needs in order to derive a column: to trace a function, and to run its leaf.

This package is below `language` and cannot import it, so that makes itself known here.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from fedra.data.views import Derivation


class Leaves(Protocol):
    def derivation_of(
        self, name: str, function: Any, columns: Sequence[str], declared: Mapping[str, np.dtype]
    ) -> Derivation:
        """Traces a function, on the driver. `declared` has dtypes by folded column name."""

    def input_dtypes(self, derivation: Derivation) -> list[np.dtype]: ...

    def computed(self, derivation: Derivation, columns: Sequence[np.ndarray]) -> np.ndarray:
        """Runs the leaf, on the machine that has the table."""


leaves: Callable[[], Leaves]


def install_leaves(provider: Callable[[], Any]) -> None:
    global leaves  # noqa: PLW0603 - there is one for the whole process
    leaves = provider
