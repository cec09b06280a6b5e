"""Works out, at the driver, which of each worker's held clients are in a call's cohort."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from fedra.data import views
from fedra.data.site_functions.dataset_views import Census, HeldView
from fedra.data.site_functions.participation import Participation, Quorum, Turnout
from fedra.errors import DataError, TooFewWorkersError
from fedra.executors.context import current_call
from fedra.executors.federating.worker_proxy import WorkerProxy, on_each, require_revision
from fedra.values.digests import digest_of

_NOBODY = views.Sample(0, 0)
_TOO_FEW_ROWS = "the clients drawn there have fewer rows than its --min-rows"
_TOO_FEW_WORKERS = "the clients drawn are at too few workers for a secure sum"


@attrs.frozen
class Share:
    """One worker's part of a cohort: a view of its own clients, and their number if known."""

    view: HeldView
    count: int | None

    def narrowed(self, choice: views.Choice, count: int | None) -> "Share":
        view = attrs.evolve(self.view.view, choices=(*self.view.view.choices, choice))
        return Share(attrs.evolve(self.view, view=view), count)


async def shares_of(
    held: HeldView, workers: Sequence[WorkerProxy], is_masked: bool
) -> dict[WorkerProxy, Share]:
    """Turns choices among all the workers' clients into choices for each worker among its own."""
    participation = current_call().participation
    everyone = attrs.evolve(held, view=attrs.evolve(held.view, choices=()))
    shares = dict.fromkeys(workers, Share(everyone, None))
    for choice in held.view.choices:
        shares = await _chosen(shares, choice)
    if participation is not None and any(map(_is_by_chance, held.view.choices)):
        shares = await _with_quorum(shares, participation, is_masked)
    elif participation is not None and participation.is_private:
        _require_population(participation, await counts_of(shares))
    if held.view.choices:
        counts = await counts_of(shares)
        shares = {
            worker: Share(shares[worker].view, n) for worker, n in zip(workers, counts, strict=True)
        }
    return shares


async def counts_of(shares: Mapping[WorkerProxy, Share]) -> list[int]:
    """How many clients each worker has in the cohort. It asks only if that is not known."""
    known = [share.count for share in shares.values() if share.count is not None]
    if len(known) == len(shares):
        return known
    return [count for count, _ in await _census(shares, None)]


def _is_by_chance(choice: views.Choice) -> bool:
    return isinstance(choice, views.Sample | views.PoissonSample)


async def _chosen(
    shares: Mapping[WorkerProxy, Share], choice: views.Choice
) -> dict[WorkerProxy, Share]:
    if isinstance(choice, views.PoissonSample):
        return {s: share.narrowed(_kept_apart(choice, s), None) for s, share in shares.items()}
    findings = [found for _, found in await _census(shares, choice)]
    own: Sequence[views.Choice] = [choice] * len(shares)
    if isinstance(choice, views.Sample):
        counts = _split_sample(choice.count, findings)
        own = [views.Sample(count, choice.seed) for count in counts]
    else:
        _require_all_found(choice, findings)
        counts = list(map(len, findings))
    return {
        worker: share.narrowed(made, count)
        for (worker, share), made, count in zip(shares.items(), own, counts, strict=True)
    }


def _kept_apart(sample: views.PoissonSample, worker: WorkerProxy) -> views.PoissonSample:
    """Privacy by sampling needs a worker not to know which of the others' clients are drawn."""
    if not sample.is_secret:
        return sample
    digest = digest_of(str(sample.seed), worker.name)
    # The first release takes a seed of 64 bits.
    return attrs.evolve(sample, seed=int(digest if worker.revision else digest[:16], 16))


def _split_sample(count: int, draws: Sequence[np.ndarray]) -> list[int]:
    owners = np.repeat(np.arange(len(draws)), list(map(len, draws)))
    if len(owners) < count and not current_call().recorder.left_out:
        raise DataError(f"Cannot sample {count} clients from {len(owners)}.")
    lowest = np.argsort(np.concatenate(draws), kind="stable")[:count]
    return list(np.bincount(owners[lowest], minlength=len(draws)).tolist())


def _require_all_found(subset: views.Subset, found: Sequence[np.ndarray]) -> None:
    absent = np.setdiff1d(np.arange(len(subset.ids), dtype=np.uint64), np.concatenate(found))
    if len(absent) and not current_call().recorder.left_out:
        raise DataError(f"No worker has a client with the id {subset.ids[absent[0]]!r}.")


async def _census(
    shares: Mapping[WorkerProxy, Share], pending: views.Sample | views.Subset | None
) -> list[tuple[int, np.ndarray]]:
    async def ask(worker: WorkerProxy) -> tuple[int, np.ndarray]:
        held = shares[worker].view
        census = Census(held.name, held.view.choices, pending)
        count, findings = (await worker.result_of(census)).parts
        return int(count), findings

    return await on_each(list(shares), ask)


async def _with_quorum(
    shares: Mapping[WorkerProxy, Share], participation: Participation, is_masked: bool
) -> dict[WorkerProxy, Share]:
    """Takes out of a round's cohort the clients of each worker that could not release their sum."""
    if participation.is_private:
        require_revision(shares, 1, "To draw the cohort of a private round")

    async def ask(worker: WorkerProxy) -> Turnout:
        question = Quorum(shares[worker].view, participation.is_private)
        return Turnout(*map(int, (await worker.result_of(question)).parts))

    asked = [worker for worker, share in shares.items() if worker.revision and share.count != 0]
    turnouts = dict(zip(asked, await on_each(asked, ask), strict=True))
    drawn = {worker: turnout for worker, turnout in turnouts.items() if turnout.drawn}
    reasons = {worker: _TOO_FEW_ROWS for worker, turnout in drawn.items() if not turnout.is_enough}
    if participation.is_private:
        _note_terms(participation, list(turnouts.values()), is_masked)
        # Drawing again would favour large cohorts, and each client's chance would not be the rate.
        if len(drawn) - len(reasons) < participation.fewest_sites:
            reasons = dict.fromkeys(drawn, _TOO_FEW_WORKERS) | reasons
    participation.sat_out = {worker.name: reason for worker, reason in reasons.items()}
    counted = {
        worker: Share(shares[worker].view, turnout.drawn) for worker, turnout in turnouts.items()
    }
    return {
        **shares,
        **counted,
        **{worker: shares[worker].narrowed(_NOBODY, 0) for worker in reasons},
    }


def _note_terms(participation: Participation, turnouts: list[Turnout], is_masked: bool) -> None:
    """Records what the privacy accountant must know. None of it depends on the draw."""
    call = current_call()
    _require_population(participation, [turnout.eligible for turnout in turnouts])
    participation.turnouts = turnouts
    participation.can_be_late = call.late_after is not None and call.min_workers is not None
    if is_masked:
        participation.fewest_sites = max(turnout.fewest_workers for turnout in turnouts)
        able = sum(turnout.sufficient <= turnout.eligible for turnout in turnouts)
        if able < participation.fewest_sites:
            raise TooFewWorkersError(
                f"A secure sum needs clients at {participation.fewest_sites} or more workers to "
                f"hide each, but only {able} can take part. Use more workers."
            )


def _require_population(participation: Participation, counts: Sequence[int]) -> None:
    found, declared = sum(counts), participation.population or 0
    if found > declared or (found < declared and not current_call().recorder.left_out):
        raise DataError(
            f"A private round draws its cohort from a population of {declared} clients, but the "
            f"workers hold {found}. Correct population=, or connect to the missing workers."
        )
