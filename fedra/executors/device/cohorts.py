"""Cuts the clients of a stage into waves, and each wave into shards, on a driver or a worker.

Waves run one after another, and the shards of a wave run in parallel.
"""

import itertools
from collections.abc import Sequence

import attrs
import numpy as np

from fedra.data.site_functions.dataset_views import LazyView, ResidentView
from fedra.errors import CohortError
from fedra.executors.device.sharding import shards_that_fit
from fedra.planner.stages import ClientStage
from fedra.planner.steps import types_of
from fedra.types import StructType
from fedra.values import arrays
from fedra.values.clients import Clients
from fedra.values.columns import Records

# Row indices are made for one wave at a time, so their memory does not grow with the cohort.
WAVE_CLIENTS = 2**14


@attrs.frozen
class Cohort:
    """The per-client arguments of a stage, which must all have the same clients.

    Attributes:
        bundles: One for each argument: the clients' values, or a view of held data to read them
            from.
    """

    bundles: Sequence[Clients | ResidentView | LazyView] = attrs.field()

    @bundles.validator
    def _require_same_counts(
        self, _: object, bundles: Sequence[Clients | ResidentView | LazyView]
    ) -> None:
        if len(set(map(len, bundles))) > 1:
            raise different_clients()

    def __len__(self) -> int:
        return len(self.bundles[0])

    @property
    def has_views(self) -> bool:
        return not all(isinstance(bundle, Clients) for bundle in self.bundles)

    def next_wave(
        self, size: int, stage: ClientStage, most: int, memory: int
    ) -> tuple[list[Clients], "Cohort | None"]:
        """The shards of a wave of up to `size` clients, and the clients after those, if any."""
        for bundle in self.bundles:
            if isinstance(bundle, LazyView):
                size = bundle.count_in_wave(size)
        if len(self) <= size:
            return self._shards(stage, most, memory), None
        wave, rest = (
            Cohort([x.take(cut) for x in self.bundles]) for cut in (slice(size), slice(size, None))
        )
        return wave._shards(stage, most, memory), rest

    def _shards(self, stage: ClientStage, most: int, memory: int) -> list[Clients]:
        """Cuts the clients into up to `most` shards that should take about equally long.

        Each shard has the columns of all the bundles.
        """
        clients = self._zipped()
        if most == 1 or len(clients) < 2:
            return [clients]
        count = shards_that_fit(stage, clients.records, most, memory)
        cuts = arrays.balanced_cuts(clients.records.costs(), count)
        return [clients.take(cut) for cut in cuts if cut.start < cut.stop]

    def _zipped(self) -> Clients:
        bundles = [b if isinstance(b, Clients) else b.resolve() for b in self.bundles]
        if len(bundles) == 1:
            return bundles[0]
        ids = next((bundle.ids for bundle in bundles if bundle.has_ids), bundles[0].ids)
        if any(bundle.has_ids and not np.array_equal(bundle.ids, ids) for bundle in bundles):
            raise different_clients()
        return Clients(ids, Records(len(ids), [c for b in bundles for c in b.records.columns]))


def result_bundles(stage: ClientStage, shards: Sequence[Clients]) -> list[Clients]:
    """Joins the shards' outputs, and divides their columns among the stage's per-client results."""
    whole = shards[0]
    if len(shards) > 1:
        whole = Clients.concatenate(shards, StructType(types_of(stage.outputs)))
    ids, columns = whole.ids, iter(whole.records.columns)
    return [
        Clients(ids, Records(len(ids), itertools.islice(columns, len(bundle.slots))))
        for bundle in stage.results
    ]


def different_clients() -> CohortError:
    return CohortError("The arguments have different clients. Choose the same ones from each.")
