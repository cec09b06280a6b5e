"""Differential privacy that a worker enforces by itself, whatever the driver's program does.

The worker runs a stage for one client at a time, clips all that the client adds to the stage's sums
as one vector, and adds Gaussian noise to the total. `docs/privacy.md` says why that is enough.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fedra.data import seeds
from fedra.data.views import View
from fedra.errors import BackendError, FedraError, RefusedError
from fedra.executors.context import Recorder, call_context
from fedra.executors.device.cohorts import different_clients
from fedra.extras import require_dp_accounting
from fedra.planner.stages import ClientStage
from fedra.types import TensorType
from fedra.values.device_arrays import on_host
from fedra.values.value import Value
from fedra.worker.ledger import Ledger
from fedra.worker.policy import PrivacyTerms, Release, aggregates_of

_log = logging.getLogger("fedra.worker")


def check_view(view: View, terms: PrivacyTerms) -> None:
    if not view.accepts_noise:
        raise RefusedError(
            f"This site releases only sums with noise. It clips what each {terms.unit} adds to a "
            f"norm of {terms.clip_norm:g}, and adds noise with a standard deviation of "
            f"{terms.deviation:g}. To accept that, use held(name, noisy=True)."
        )
    steps = view.preparation
    if steps.all_filters or steps.derivations or steps.row_choices:
        # Whether preparing the chosen rows fails would tell about them, with no noise.
        raise RefusedError(
            "This site adds noise, and so allows no filter(), derive(), take() or split(). "
            "Choose the rows in the program instead."
        )


def check_stage(stage: ClientStage) -> None:
    are_floats = all(
        isinstance(slot.type, TensorType) and slot.type.dtype.kind == "f" for slot in stage.state
    )
    uses_kept = any(bundle.kept_by is not None for bundle in stage.bundles)
    if stage.results or uses_kept or aggregates_of(stage) & ~Release.SUMS or not are_floats:
        raise unsuited()


def unsuited() -> RefusedError:
    return RefusedError(
        "This site adds noise, which it can do only for plain sums and means of floats. Cast "
        "integers to floats, and do without secure sums, fd.stats, client state and values that "
        "stay at the clients between two sums."
    )


def _require_same_clients(bundles: Sequence[Any]) -> None:
    """It is checked at once, since a failure at each client would leave nothing but noise."""
    ids = [each.ids for each in bundles if getattr(each, "has_ids", True)]
    if len(set(map(len, bundles))) > 1 or not all(np.array_equal(x, ids[0]) for x in ids):
        raise different_clients()


def releases_in(ledger: Ledger) -> dict[float, int]:
    """How many sums have left with each noise multiplier."""
    with ledger.transaction() as db:
        return dict(db.execute("SELECT noise_multiplier, count FROM noisy_releases").fetchall())


def epsilon_of(releases: dict[float, int], delta: float) -> float:
    """Gaussian releases add up to exactly one whose precision is the sum of theirs."""
    precision = sum(count / multiplier**2 for multiplier, count in releases.items())
    if not precision:
        return 0.0
    return float(require_dp_accounting().get_epsilon_gaussian(precision**-0.5, delta))


@attrs.frozen
class NoisyRun:
    """Runs stages on held data under a site's terms."""

    terms: PrivacyTerms
    ledger: Ledger
    call: Callable[[ClientStage, Value], Awaitable[Value]]

    async def result_of(self, stage: ClientStage, argument: Value) -> Value:
        check_stage(stage)
        first = len(stage.shared)
        shared, bundles = argument.parts[:first], argument.parts[first:]
        _require_same_clients(bundles)
        await asyncio.to_thread(self._charge)
        types: list[Any] = [slot.type for slot in stage.state]
        totals = [np.zeros(type_.shape) for type_ in types]
        for at in range(len(bundles[0])):
            own = [*shared, *(bundle.take(slice(at, at + 1)) for bundle in bundles)]
            if parts := await self._sums_of(stage, Value(argument.type_signature, own)):
                await asyncio.to_thread(self._add_clipped, totals, parts)
        noisy = await asyncio.to_thread(self._with_noise, totals, types)
        return Value(stage.type_signature.result, [np.array(len(bundles[0]), np.int64), *noisy])

    def _charge(self) -> None:
        """The charge is on the disk before any row is read, so a crash cannot undo it."""
        terms = self.terms
        with self.ledger.transaction() as db:
            if db.execute("SELECT 1 FROM noisy_releases WHERE unit != ?", [terms.unit]).fetchone():
                raise RefusedError(
                    "This site's budget has been counted for another --privacy-unit, and says "
                    "nothing about this one. The site must go back to that unit."
                )
            db.execute(
                "INSERT INTO noisy_releases VALUES (?, 1, ?) "
                "ON CONFLICT (noise_multiplier) DO UPDATE SET count = count + 1",
                [terms.noise_multiplier, terms.unit],
            )
            releases = dict(
                db.execute("SELECT noise_multiplier, count FROM noisy_releases").fetchall()
            )
            if epsilon_of(releases, terms.delta) > terms.epsilon:
                raise RefusedError(
                    f"This site's privacy budget is spent: one more result would take epsilon over "
                    f"{terms.epsilon:g} (--epsilon). Only the site can raise that."
                )

    async def _sums_of(self, stage: ClientStage, argument: Value) -> Sequence[np.ndarray] | None:
        """One client's part. If it fails, it adds nothing, since an error would give it away."""
        try:
            with call_context(recorder=Recorder()):  # How long each client takes stays here.
                _, *parts = on_host((await self.call(stage, argument)).parts)
        except BackendError:
            raise
        except (FedraError, MemoryError) as error:
            _log.warning("A client adds nothing to a noisy sum. %s", error)
            return None
        return parts

    @np.errstate(all="ignore")
    def _add_clipped(self, totals: list[np.ndarray], parts: Sequence[np.ndarray]) -> None:
        wide = [np.asarray(part, np.float64) for part in parts]
        norm = math.sqrt(sum(np.vdot(part, part) for part in wide))
        fits = all(part.shape == total.shape for part, total in zip(wide, totals, strict=True))
        if fits and math.isfinite(norm):
            factor = self.terms.clip_norm / max(norm, self.terms.clip_norm)
            for total, part in zip(totals, wide, strict=True):
                np.add(total, factor * part, out=total)

    def _with_noise(self, totals: list[np.ndarray], types: Sequence[Any]) -> list[np.ndarray]:
        from scipy.special import ndtri

        def noise_like(total: np.ndarray) -> np.ndarray:
            bits = seeds.secret_draws(total.size, seeds.secret_key()) >> np.uint64(12)
            return self.terms.deviation * ndtri((bits + 0.5) * 2.0**-52).reshape(total.shape)

        pairs = zip(totals, types, strict=True)
        return [np.asarray(total + noise_like(total), type_.dtype) for total, type_ in pairs]
