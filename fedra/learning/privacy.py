"""The driver's side of a private run: it draws the cohorts, and counts every round that is seen."""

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

_LEDGER_NAME = "privacy.json"
_LEDGER_FORMAT = "fedra.privacy/1"


@attrs.frozen
class Account:
    """How many rounds of each kind a run has released, including any that a crash has undone."""

    charges: Mapping[Charge, int] = attrs.field(factory=dict)

    @classmethod
    def of_rounds(cls, sampling: Sampling, rounds: int) -> "Account":
        """The account of a state that has none, as a checkpoint of the first release does."""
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
        tipping = accounting.tipping_chance(participation, sampling.rate)
        charge = Charge(sampling.noise_multiplier or 0.0, sampling.rate, tipping)
        return Account({**self.charges, charge: self.charges.get(charge, 0) + 1})

    def epsilon(self, sampling: Sampling, rounds_done: int, own: float) -> float:
        """The run's epsilon. The aggregator's `own` covers only the rounds in its state."""
        if sampling.delta is not None and all(c.noise_multiplier for c in self.charges):
            return max(own, accounting.epsilon_of(self.charges, sampling.delta))
        if self.rounds > rounds_done or any(charge.tipping_chance for charge in self.charges):
            raise ValueError(
                "The aggregator's epsilon would be too low, since rounds were repeated after a "
                "crash, or since sites sit out when few of their clients are drawn. Give its "
                "Sampling a noise_multiplier and a delta, so that Fedra can account for that."
            )
        return own


class Cohorts:
    """Draws a process's private cohorts. A round that fails is tried again on the same cohort.

    Otherwise cohorts that tend to fail would be drawn less often than the accountant assumes.

    Attributes:
        key: The secret that settles the next cohort.
    """

    def __init__(self) -> None:
        self.key = seeds.secret_key()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def drawn(self, data: Any, sampling: Sampling, rounds_done: int) -> Iterator[Viewable]:
        """Gives the cohort of a round, which is used up if the block succeeds."""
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


class Ledger:
    """A file beside the checkpoints, which is written after every round and never goes back.

    It has the run's account, and the key of the next cohort. It tells nothing of earlier cohorts.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / _LEDGER_NAME

    def write(self, account: Account, cohorts: Cohorts) -> None:
        record = {"format": _LEDGER_FORMAT, "charges": account.rows, "key": f"{cohorts.key:x}"}
        if not self._path.exists():
            self._path.touch(0o600)  # A file that is written over keeps its permissions.
        write_atomically(self._path, [json.dumps(record, indent=2).encode()])

    def resume(self, account: Account, cohorts: Cohorts) -> Account:
        """Takes up the cohort that was due, and gives the longer of its account and this one."""
        content = self._path.read_bytes() if self._path.exists() else b""
        if not content:
            return account
        try:
            record = json.loads(content)
            if record["format"] != _LEDGER_FORMAT:
                raise ValueError(f"its format is {record['format']!r:.80}")
            recorded, key = Account.of_rows(record["charges"]), int(record["key"], 16)
        except (ValueError, KeyError, TypeError) as error:
            raise FormatError(
                f"Cannot read {self._path}, which counts the rounds that this private run has "
                "released. Without it epsilon could be too low. Restore the file, or upgrade Fedra "
                "if a newer one wrote it.",
                detail=str(error),
            ) from None
        if recorded.rounds < account.rounds:  # Its key may have been used since.
            return account
        cohorts.key = key
        return recorded


def _require_whole_population(data: Any, sampling: Sampling) -> None:
    """The executor checks the number of held clients, since only the workers know it."""
    if not isinstance(data, Viewable):
        raise DataError("A private round draws its cohort from fd.ClientData or held data.")
    if isinstance(data, ClientData) and len(data) != sampling.population:
        raise DataError(
            f"A private round draws its own cohort from all {sampling.population} clients, "
            f"but got {len(data)}. Pass the data unsampled, or correct population=."
        )
    if not all(isinstance(choice, views.Subset) for choice in data._view.choices):
        raise DataError("A private round draws its own cohort. Pass the data unsampled.")
