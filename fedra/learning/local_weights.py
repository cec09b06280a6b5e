"""The weights of a model that stay at each client. The driver traces the code that places them."""

from typing import Any, NamedTuple

from fedra.learning import weight_names
from fedra.learning.model import Weights, replaced


class LocalWeights(NamedTuple):
    """The positions of the local weights, among the trainable and the non-trainable ones."""

    trainable: tuple[int, ...] = ()
    non_trainable: tuple[int, ...] = ()

    @classmethod
    def named(cls, wanted: weight_names.Names, names: Weights) -> "LocalWeights":
        first = len(names.trainable)
        found = weight_names.matching(wanted, [*names.trainable, *names.non_trainable], "local=")
        return cls(
            tuple(x for x in found if x < first), tuple(x - first for x in found if x >= first)
        )

    def taken_from(self, weights: Any) -> Weights:
        groups = zip((weights.trainable, weights.non_trainable), self, strict=True)
        return Weights(*(tuple(group[at] for at in positions) for group, positions in groups))

    def put_into(self, weights: Any, local: Any) -> Weights:
        """The weights, with a client's own in their places."""
        groups = (weights.trainable, weights.non_trainable)
        return Weights(*map(replaced, groups, self, local))

    def shared_among(self, trainable: Any) -> Any:
        """Of something for each trainable weight, what belongs to those that are not local."""
        if not self.trainable:
            return trainable
        return tuple(x for at, x in enumerate(trainable) if at not in self.trainable)
