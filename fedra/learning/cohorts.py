"""Decides, on the driver, which clients train in each round of `fit`, and on what batches."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs
from attrs.validators import optional

from fedra import ranges
from fedra.data.viewable import Viewable
from fedra.errors import DataError, TypeCheckError
from fedra.learning.history import History

Choose = Callable[[int, History], Iterable[Any]]


@attrs.frozen(kw_only=True)
class Cohorts:
    """The arguments of `fit` that say what a round trains on."""

    batch_size: int
    clients_per_round: int | None = attrs.field(validator=optional(ranges.COUNT))
    local_epochs: int
    shuffle: bool = attrs.field(converter=bool)
    drop_remainder: bool = attrs.field(converter=bool)
    seed: int
    local_steps: int | tuple[int, int] | None
    drop_rate: float = attrs.field(validator=ranges.FRACTION)
    cohort: Choose | None = attrs.field()

    @cohort.validator
    def _require_function(self, _: object, cohort: Any) -> None:
        if not (cohort is None or callable(cohort)):
            raise TypeCheckError(
                f"cohort= takes a function of the round and the history, not {cohort!r:.80}. For "
                "the same clients in every round, pass data.subset(ids)."
            )

    @property
    def settings(self) -> dict[str, Any]:
        """Its values as a checkpoint records them."""
        name = getattr(self.cohort, "__qualname__", type(self.cohort).__name__)
        return attrs.asdict(self, recurse=False) | {"cohort": name if self.cohort else None}

    @property
    def is_by_chance(self) -> bool:
        return self.clients_per_round is not None or self.drop_rate > 0

    def require_whole_population(self) -> None:
        given = {"clients_per_round": self.clients_per_round, "cohort": self.cohort}
        if names := [name for name, x in (given | {"drop_rate": self.drop_rate}).items() if x]:
            raise ValueError(
                "A private aggregator draws its own cohorts, at its sampling_rate. "
                f"Leave out {names[0]}."
            )

    def eligible(self, data: Viewable, history: History) -> Viewable:
        """The clients that the user's function names for the next round."""
        if self.cohort is None:
            return data
        ids = self.cohort(history.state.round + 1, history)
        try:
            return data.subset(ids)
        except DataError as error:
            problem = TypeCheckError(f"cohort= must return some clients' ids. {error.message}")
            raise problem._at_function(self.cohort) from None

    def drawn(self, eligible: Viewable, done: int, draw: int) -> Viewable:
        """Those who are drawn after `done` rounds and do not vanish. Each `draw` gives others."""
        if self.clients_per_round is not None:
            eligible = eligible.sample(self.clients_per_round, seed=(self.seed, done, 2 * draw))
        if self.drop_rate:
            return eligible.sample(rate=1 - self.drop_rate, seed=(self.seed, done, 2 * draw, 1))
        return eligible

    def batched(self, clients: Viewable, done: int) -> Viewable:
        view = clients.repeat(self.local_epochs)
        view = view.shuffle((self.seed, done, 1)) if self.shuffle else view
        return view.batch(
            self.batch_size, drop_remainder=self.drop_remainder, steps=self.local_steps
        )
