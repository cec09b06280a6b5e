"""The driver's side of one secure sum."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from Cryptodome.Protocol.SecretSharing import Shamir

from fedra.data.site_functions import secure_steps as steps
from fedra.errors import CohortError, FormatError, TooFewWorkersError, WorkerError
from fedra.executors.federating.worker_proxy import (
    WorkerProxy,
    WorkersLostError,
    at_sites,
    on_each,
    require_revision,
)
from fedra.executors.request import Key, Request, Selection
from fedra.executors.secure import masks
from fedra.values.value import Value

T = TypeVar("T")


class Coordinator:
    """The driver's part in one secure sum: it relays the workers' keys, and removes their masks.

    The order is `agree`, `collect` with an exchange that uses `mask`, `require_hidden`, `unmask`.
    Until `unmask`, the sum can be abandoned, and nothing has been revealed.

    Attributes:
        lost: The workers that dropped out after the keys were agreed.
    """

    def __init__(self, workers: Sequence[WorkerProxy], lanes: tuple[int, ...]) -> None:
        self.lost: dict[WorkerProxy, WorkerError] = {}
        self._workers = list(workers)
        self._lanes = lanes
        self._secrets: dict[WorkerProxy, Key] = {}
        self._fewest = steps.FEWEST_WORKERS
        self._is_signed = any(worker.needs_signed_peers for worker in workers)

    async def agree(self) -> None:
        """Two exchanges, in which the workers publish keys, and share their secrets."""
        count = len(self._workers)
        if count > steps.MOST_WORKERS:
            raise CohortError(
                f"A secure sum can have up to {steps.MOST_WORKERS} workers, but has {count}. "
                "Use them in groups."
            )
        if self._is_signed:
            require_revision(self._workers, 2, "To sign its keys for a site that requires that")
        keys, wishes = zip(*await on_each(self._workers, self._advertise), strict=True)
        self._fewest = max(self._fewest, *map(int, wishes))
        self._require_cover(count)
        self._threshold = max(self._fewest, count // 2 + 1)
        self._roster = masks.Roster(np.stack(keys))
        terms = (
            Value(steps.ROSTER, [self._roster.keys]),
            Value(steps.COUNT, [np.array(self._threshold, np.int32)]),
        )
        share = steps.Share(self._is_signed)
        answers = await on_each(self._workers, lambda worker: self._ask(worker, share, *terms))
        sent, *signatures = zip(*answers, strict=True)
        self._envelopes = dict(zip(self._workers, np.stack(sent, axis=1), strict=True))
        self._signatures = [np.stack(each) for each in signatures]

    def mask(self, worker: WorkerProxy, partial: Request) -> Request:
        """The request for a worker's partial aggregates with its masks added."""
        step = steps.Mask(partial.type_signature, self._lanes, self._is_signed)
        from_peers = Value(step.from_peers, [self._envelopes[worker], *self._signatures])
        return worker.call(step, [self._secrets[worker], from_peers, partial])

    async def collect(self, work: Callable[[WorkerProxy], Awaitable[T]]) -> dict[WorkerProxy, T]:
        """One exchange with the workers that are left, which goes on if some of them drop out."""
        answers: dict[WorkerProxy, T] = {}

        async def at(worker: WorkerProxy) -> None:
            try:
                (answers[worker],) = await on_each([worker], work)
            except WorkersLostError as loss:
                self.lost |= loss.problems
                if len(self._workers) - len(self.lost) < self._threshold:
                    raise self._below_threshold() from None

        await at_sites(at(worker) for worker in self._workers if worker not in self.lost)
        return {worker: answers[worker] for worker in self._workers if worker in answers}

    def require_hidden(self, partials: Mapping[WorkerProxy, Sequence[Any]]) -> None:
        """Refuses a total that too few workers have clients in, since it would show their parts."""
        if contributors := sum(bool(client_count) for client_count, *_ in partials.values()):
            self._require_cover(contributors)

    async def unmask(self, partials: Mapping[WorkerProxy, Sequence[Any]]) -> list[list[Any]]:
        """The workers' partials, with the total in the first one's lanes and zeros elsewhere."""
        survivors = np.array([worker in partials for worker in self._workers])
        question = Value(steps.SURVIVORS, [survivors])
        answers = await self.collect(lambda worker: self._ask(worker, steps.Unmask(), question))
        shares = {worker: rows for worker, (rows,) in answers.items()}
        vectors = [[partial[lane] for lane in self._lanes] for partial in partials.values()]
        total = await asyncio.to_thread(self._total, vectors, survivors, shares)
        first = dict(zip(self._lanes, masks.as_lanes(total, vectors[0]), strict=True))
        rest = {lane: np.zeros_like(tensor) for lane, tensor in first.items()}
        return [
            [(rest if index else first).get(lane, part) for lane, part in enumerate(partial)]
            for index, partial in enumerate(partials.values())
        ]

    async def _advertise(self, worker: WorkerProxy) -> Sequence[np.ndarray]:
        opened = worker.keep(worker.call(steps.Advertise()))
        self._secrets[worker] = worker.keep(Selection(opened, 0))
        return (await worker.executor.answer(Selection(opened, 1))).parts

    async def _ask(
        self, worker: WorkerProxy, step: steps.SecureStep, *arguments: Value
    ) -> Sequence[np.ndarray]:
        """The parts of a step's result, the first of which has a row for each worker."""
        parts = (await worker.result_of(step, [self._secrets[worker], *arguments])).parts
        if len(parts[0]) != len(self._workers):
            raise FormatError("It does not follow the protocol of secure sums.")
        return parts

    def _total(
        self,
        vectors: Sequence[Sequence[np.ndarray]],
        survivors: np.ndarray,
        shares: Mapping[WorkerProxy, np.ndarray],
    ) -> np.ndarray:
        total = masks.as_residues(vectors[0])
        for vector in vectors[1:]:
            total += masks.as_residues(vector)
        holders = [(self._workers.index(worker) + 1, rows) for worker, rows in shares.items()]
        for index, has_survived in enumerate(survivors):
            secret = Shamir.combine(
                [(number, rows[index].tobytes()) for number, rows in holders[: self._threshold]],
                ssss=False,
            )
            if has_survived:
                self._roster.add_own_mask(total, secret, subtract=True)
            else:  # Adds the masks that it would have, to cancel those that the others added.
                key = masks.private_key(secret)
                for peer in np.flatnonzero(survivors):
                    self._roster.add_pair_mask(total, key, index, int(peer))
        return total

    def _require_cover(self, count: int) -> None:
        if count < self._fewest:
            why = " (--min-secure-workers)" if self._fewest > steps.FEWEST_WORKERS else ""
            raise TooFewWorkersError(
                f"A secure sum needs clients at {self._fewest} or more workers{why} to hide each, "
                f"but has them at {count}. Use more workers or clients, or a local runtime."
            )

    def _below_threshold(self) -> WorkerError:
        return WorkerError(
            f"A secure sum needs {self._threshold} of its {len(self._workers)} workers to stay. "
            "It was given up, and revealed nothing. Call again."
            f"{WorkersLostError(self.lost).listing}"
        )
