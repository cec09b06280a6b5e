"""The clients of a stage as a device takes them: in waves, and each wave in shards."""

import itertools
from collections.abc import Sequence

import attrs
import numpy as np

from fedra.data.site_functions.dataset_views import ResidentView
from fedra.errors import CohortError
from fedra.executors.device.sharding import shards_that_fit
from fedra.planner.stages import ClientStage
from fedra.planner.steps import types_of
from fedra.types import StructType
from fedra.values import arrays
from fedra.values.clients import Clients
from fedra.values.columns import Records

# Indices into the rows are made for this many clients at a time, so memory does not grow with them.
WAVE_CLIENTS = 2**14


@attrs.frozen
class Cohort:
    """The values of a stage's bundles, which must all be of the same clients."""

    bundles: Sequence[Clients | ResidentView] = attrs.field()

    @bundles.validator
    def _require_same_counts(self, _: object, bundles: Sequence[Clients | ResidentView]) -> None:
        if len(set(map(len, bundles))) > 1:
            raise different_clients()

    def __len__(self) -> int:
        return len(self.bundles[0])

    @property
    def has_views(self) -> bool:
        return any(isinstance(bundle, ResidentView) for bundle in self.bundles)

    def waves(self, size: int) -> list["Cohort"]:
        if len(self) <= size:
            return [self]
        cuts = (slice(at, at + size) for at in range(0, len(self), size))
        return [Cohort([bundle.take(cut) for bundle in self.bundles]) for cut in cuts]

    def shards(self, stage: ClientStage, most: int, memory: int) -> list[Clients]:
        """Runs of clients that take about equally long, with the columns of all the bundles."""
        clients = self._zipped()
        if most == 1 or len(clients) < 2:
            return [clients]
        count = shards_that_fit(stage, clients.records, most, memory)
        cuts = arrays.balanced_cuts(clients.records.costs(), count)
        return [clients.take(cut) for cut in cuts if cut.start < cut.stop]

    def _zipped(self) -> Clients:
        bundles = [b.resolve() if isinstance(b, ResidentView) else b for b in self.bundles]
        if len(bundles) == 1:
            return bundles[0]
        ids = max(bundles, key=lambda bundle: bundle.has_ids).ids
        if any(bundle.has_ids and not np.array_equal(bundle.ids, ids) for bundle in bundles):
            raise different_clients()
        return Clients(ids, Records(len(ids), [c for b in bundles for c in b.records.columns]))


def result_bundles(stage: ClientStage, shards: Sequence[Clients]) -> list[Clients]:
    """Joins the shards' outputs, and parts them again into the bundles that the stage gives."""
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
