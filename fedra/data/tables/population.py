"""The ids of a dataset's clients, and the ways to choose among them, wherever the dataset is."""

import itertools

import numpy as np

from fedra.attributes import cached_property
from fedra.data import seeds, views
from fedra.data.views import Choice
from fedra.values.clients import readable_id


class Population:
    """The base class of tables. A client's position is that of its id in `ids`."""

    ids: np.ndarray

    def choose(self, positions: np.ndarray, choice: Choice) -> np.ndarray:
        """The clients among `positions` that a choice keeps. They may be fewer than it asks."""
        match choice:
            case views.Sample():
                if choice.count >= len(positions):
                    return positions
                lowest = np.argpartition(self.draws(positions, choice.seed), choice.count)
                return positions[np.sort(lowest[: choice.count])]
            case views.PoissonSample():
                if choice.is_secret:
                    draws = seeds.secret_draws(len(self.ids), choice.seed)[positions]
                else:
                    draws = self.draws(positions, choice.seed)
                uniform = (draws >> np.uint64(11)) * 2.0**-53  # A float64 holds 53 bits exactly.
                return positions[uniform < choice.rate]
        found = self.locate(positions, choice)
        return found[found >= 0]

    def draws(self, positions: np.ndarray, seed: int) -> np.ndarray:
        """A random number for each client at `positions`, made from its id and the seed."""
        return seeds.mix(self._keys[positions], seed)

    def locate(self, positions: np.ndarray, subset: views.Subset) -> np.ndarray:
        """The position of each id of a subset, or -1 if it is not among `positions`."""
        found = np.fromiter(map(self._positions.get, subset.ids, itertools.repeat(-1)), np.int64)
        if len(positions) == len(self.ids):
            return found
        return np.where(np.isin(found, positions), found, -1)

    @cached_property
    def _keys(self) -> np.ndarray:
        return seeds.keys_of(self.ids)

    @cached_property
    def _positions(self) -> dict[int | str, int]:
        return {readable_id(id_): position for position, id_ in enumerate(self.ids)}
