"""Client values that follow from the ids in a call's cohort, whichever clients those are."""

from __future__ import annotations

import abc

import attrs
import numpy as np

from fedra.data import seeds
from fedra.data.site_functions.base import Reach, Reveals, SiteFunction
from fedra.errors import DataError, TypeCheckError
from fedra.types import CLIENTS, FederatedType, FunctionType, StructType, TensorType, Type
from fedra.values.client_sources import ClientSource
from fedra.values.clients import Clients
from fedra.values.columns import Records, Stacked
from fedra.values.value import Value

_SEED = TensorType("int64", [2])
_SEEDS = FederatedType(_SEED, CLIENTS)
# The seeds of this many ids take about a fifth of a millisecond. A name must be hashed first.
_FEW_NUMBERS, _FEW_NAMES = 4096, 64


class KeyedByClient(abc.ABC):
    """It stands in for `Clients` in an argument."""

    @abc.abstractmethod
    def for_ids(self, ids: np.ndarray) -> Clients:
        """Its values for clients that the driver supplies."""

    def is_quick_for(self, ids: np.ndarray) -> bool:
        """Whether `for_ids` takes less time than handing it to another thread would."""
        return False

    @abc.abstractmethod
    def at_worker(self, worker: str, cohort: Type) -> tuple[SiteFunction, list[Value]]:
        """How a worker gets its values: a function, and the arguments that follow the cohort."""

    def pack(self, member: Type) -> list[np.ndarray]:
        raise DataError("Seeds and client state have no values of their own outside a call.")


@attrs.frozen
class ClientSeeds(ClientSource, KeyedByClient):
    seed: int

    @property
    def type_signature(self) -> FederatedType:
        return _SEEDS

    def for_ids(self, ids: np.ndarray) -> Clients:
        # Keys other than those of a shuffle or a sample with the same seed.
        own = seeds.mix(seeds.keys_of(ids), seeds.to_seed((self.seed, 1)))
        pairs = seeds.mix(np.arange(2, dtype=np.uint64), own[:, None]).view(np.int64)
        return Clients(ids, Records(len(ids), [Stacked(pairs, np.arange(len(ids)))]))

    def is_quick_for(self, ids: np.ndarray) -> bool:
        return len(ids) <= (_FEW_NAMES if ids.dtype.hasobject else _FEW_NUMBERS)

    def at_worker(self, worker: str, cohort: Type) -> tuple[SiteFunction, list[Value]]:
        return DrawSeeds(cohort, self.seed), []

    def _bind(self, member: Type, where: str) -> ClientSeeds:
        if member != _SEED:
            raise TypeCheckError(
                f"{where} should be {member} at each client, but a seed is {_SEED}."
            )
        return self


def client_seeds(seed: seeds.Seed = None) -> ClientSeeds:
    """An argument for a `{int64[2]}@CLIENTS` parameter: a seed for each client's stateless draws.

    Each depends only on `seed` and the client's id. For fresh ones each round, pass
    `(seed, round)`. None draws a seed from the operating system.
    """
    return ClientSeeds(seeds.to_seed(seed))


@attrs.frozen(slots=False)
class DrawSeeds(SiteFunction):
    reach = Reach.NOTHING
    reveals = Reveals.VALUES_OF_COHORT

    cohort: Type
    seed: int

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(StructType([self.cohort]), _SEEDS)

    def apply(self, argument: Value) -> Value:
        return Value(_SEEDS, [ClientSeeds(self.seed).for_ids(argument.parts[0].ids)])
