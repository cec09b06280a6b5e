"""The driver's side of differentially private training: it draws cohorts, and counts rounds."""

import contextlib
import json
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from fedra.aggregators import accounting
from fedra.aggregators.accounting import Charge
from fedra.aggregators.protocol import Sampling
from fedra.data import seeds, views
from fedra.data.client_data import ClientData
from fedra.data.site_functions.participation import Participation
from fedra.data.viewable import Viewable
from fedra.errors import DataError, FormatError
from fedra.serialization.writing import write_atomically

_FILE_NAME = "privacy.json"
_FILE_FORMAT = "fedra.privacy/1"


@attrs.frozen
class Account:
    """A run's privacy account: how many rounds it has released at each privacy cost.

    It includes rounds that were lost in a crash, since their results may have been seen.
    """

    charges: Mapping[Charge, int] = attrs.field(factory=dict)

    @classmethod
    def of_rounds(cls, sampling: Sampling, rounds: int) -> "Account":
        """The account for a state without one, such as a checkpoint from Fedra's first release."""
        charge = Charge(sampling.noise_multiplier or 0.0, sampling.rate)
        return cls({charge: rounds} if rounds else {})

    @classmethod
    def of_rows(cls, rows: list[dict[str, Any]]) -> "Account":
        return cls({Charge(*(row[name] for name in Charge._fields)): row["rounds"] for row in rows})

    @property
    def rows(self) -> list[dict[str, Any]]:
        return [{**charge._asdict(), "rounds": count} for charge, count in self.charges.items()]

    @property
    def rounds(self) -> int:
        return sum(self.charges.values())

    def after(self, sampling: Sampling, participation: Participation) -> "Account":
        """The account with one more round."""
        tipping = accounting.tipping_chance(participation, sampling.rate)
        charge = Charge(sampling.noise_multiplier or 0.0, sampling.rate, tipping)
        return Account({**self.charges, charge: self.charges.get(charge, 0) + 1})

    def epsilon(self, sampling: Sampling, rounds_done: int, own: float) -> float:
        """The run's epsilon. The aggregator's `own` epsilon covers only the rounds in its state."""
        if sampling.delta is not None and all(c.noise_multiplier for c in self.charges):
            return max(own, accounting.epsilon_of(self.charges, sampling.delta))
        if self.rounds > rounds_done or any(charge.tipping_chance for charge in self.charges):
            raise ValueError(
                "The aggregator's epsilon would be too low, since rounds were repeated after a "
                "crash, or since sites sit out when few of their clients are drawn. Give its "
                "Sampling a noise_multiplier and a delta, so that Fedra can account for that."
            )
        return own


class CohortSampler:
    """The sampler of a private process's cohorts.

    A round that fails is tried again on the same cohort. Otherwise cohorts that tend to fail would
    be drawn less often than the accountant assumes.

    Attributes:
        key: The secret that determines the next cohort.
    """

    def __init__(self) -> None:
        self.key = seeds.secret_key()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def drawn(self, data: Any, sampling: Sampling, rounds_done: int) -> Iterator[Viewable]:
        """Gives a round's cohort. If the block raises an error, the next call gives it again."""
        _require_whole_population(data, sampling)
        with self._lock:
            key, self.key = self.key, seeds.secret_key()
        try:
            if sampling.rate == 1:
                yield data
            elif sampling.seed is None:
                yield data._chosen(views.PoissonSample(float(sampling.rate), key, is_secret=True))
            else:
                yield data.sample(rate=sampling.rate, seed=(sampling.seed, rounds_done))
        except BaseException:
            self.key = key
            raise


class AccountFile:
    """The file beside the checkpoints that has the run's account and the key of its next cohort.

    It is written after every round, and is not rolled back when a run resumes from an earlier
    checkpoint. It reveals nothing about earlier cohorts.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / _FILE_NAME

    def write(self, account: Account, sampler: CohortSampler) -> None:
        record = {"format": _FILE_FORMAT, "charges": account.rows, "key": f"{sampler.key:x}"}
        if not self._path.exists():
            self._path.touch(0o600)  # A file that is written over keeps its permissions.
        write_atomically(self._path, [json.dumps(record, indent=2).encode()])

    def resume(self, account: Account, sampler: CohortSampler) -> Account:
        """Gives the account with more rounds: the file's, or `account` from a checkpoint.

        Unless the file is behind the checkpoint, this also restores the sampler's key.
        """
        content = self._path.read_bytes() if self._path.exists() else b""
        if not content:
            return account
        try:
            record = json.loads(content)
            if record["format"] != _FILE_FORMAT:
                raise ValueError(f"its format is {record['format']!r:.80}")
            recorded, key = Account.of_rows(record["charges"]), int(record["key"], 16)
        except (ValueError, KeyError, TypeError) as error:
            raise FormatError(
                f"Cannot read {self._path}, which counts the rounds that this private run has "
                "released. Without it epsilon could be too low. Restore the file, or upgrade Fedra "
                "if a newer one wrote it.",
                detail=str(error),
            ) from None
        if recorded.rounds < account.rounds:
            # The file is out of date, so its key may already have been used.
            return account
        sampler.key = key
        return recorded


def _require_whole_population(data: Any, sampling: Sampling) -> None:
    """Refuses data that is not the whole population.

    Only the workers know how many clients held data has, so the executor checks that number.
    """
    if not isinstance(data, Viewable):
        raise DataError("A private round draws its cohort from fd.ClientData or held data.")
    if isinstance(data, ClientData) and len(data) != sampling.population:
        raise DataError(
            f"A private round draws its own cohort from all {sampling.population} clients, "
            f"but got {len(data)}. Pass the data unsampled, or correct population=."
        )
    if not all(isinstance(choice, views.Subset) for choice in data._view.choices):
        raise DataError("A private round draws its own cohort. Pass the data unsampled.")
