"""Which leaves may be split between backends, and the report on a split, on a driver or a worker.

An op is *offloaded* if the preferred backend, which is the first of the list, runs it.
"""

from collections.abc import Mapping

import attrs

from fedra.backends import semantics
from fedra.backends.compiling import CompilingBackend
from fedra.backends.protocol import Backend
from fedra.formats.effects import TENSORFLOW_FORMAT, effects_of
from fedra.ir.leaf import Effect, Leaf


@attrs.frozen
class SubgraphReport:
    """A count of the offloaded ops in a model's main graph, or in the body of a loop or branch.

    Attributes:
        offloaded: How many of the `total` ops the preferred backend runs.
        partitions: In how many pieces it runs them.
        reasons: Each reason that an op was not offloaded, with the number of ops it applies to.
    """

    name: str
    offloaded: int
    total: int
    partitions: int
    reasons: Mapping[str, int] = attrs.field(factory=dict, hash=False)

    def __str__(self) -> str:
        pieces = "1 partition" if self.partitions == 1 else f"{self.partitions} partitions"
        lines = [f"{self.name}: {self.offloaded} of {self.total} ops offloaded, in {pieces}"]
        return "\n".join(lines + [f"  {n} stayed: {why}" for why, n in self.reasons.items()])


def why_not_split(leaf: Leaf, backend: Backend) -> str | None:
    """The reason that a backend cannot be given only some of a leaf's ops, or None if it can."""
    if not (isinstance(backend, CompilingBackend) and backend.partition):
        return "it takes only whole leaves"
    if leaf.format != TENSORFLOW_FORMAT or leaf.format not in backend.formats:
        return "only a TensorFlow graph that it can read can be split"
    if Effect.EXTERNAL in effects_of(leaf):
        # That includes TensorFlow 1's variables and control flow, which no cut may cross.
        return "a leaf that may reach outside the computation stays whole"
    if semantics.draws_numbers(leaf):
        # Another engine may round differently in the arithmetic that is applied to a draw.
        return "a leaf that draws random numbers stays whole"
    return None
