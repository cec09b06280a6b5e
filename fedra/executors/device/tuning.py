"""Chooses how to run a stage by measuring, on a driver or a worker.

It times each route, and remembers the fastest one whose results agree with the usual route's.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import attrs
import numpy as np

from fedra.backends import registry
from fedra.backends.agreement import agree
from fedra.backends.disk_cache import processor
from fedra.backends.protocol import Backend, FusingBackend, label_of
from fedra.errors import ExecutionError
from fedra.executors.device.compilation import BackendFailedError, Compiler
from fedra.executors.device.outcomes import Outcome
from fedra.executors.device.routing import BackendFailure, Route, Runnable
from fedra.executors.device.tuning_files import TuningFile
from fedra.ir.leaf import Effect
from fedra.paths import FilePath
from fedra.planner.stages import ClientStage
from fedra.planner.steps import types_of
from fedra.values import packing
from fedra.values.digests import digest_of

# Runs the stage by a route, on at most the given number of clients, or on all of them for None.
Trial = Callable[[Route, int | None], Outcome]

TuningLevel = Literal["none", "rapid", "normal", "exhaustive"]


@attrs.frozen
class _Effort:
    clients: int | None
    repeats: int
    tries_both_paths: bool


_EFFORTS = {
    "none": None,
    "rapid": _Effort(clients=8, repeats=1, tries_both_paths=False),
    "normal": _Effort(clients=64, repeats=3, tries_both_paths=False),
    "exhaustive": _Effort(clients=None, repeats=7, tries_both_paths=True),
}
# To take the place of the usual route, another must be faster by more than noise.
_WORTH_SWITCHING = 0.95
# A route that is this many times as slow as the best so far is not timed again.
_HOPELESS = 3.0
_TOLERANCE = 1e-3


@attrs.frozen
class Candidate:
    """The inputs of routing that lead to one route.

    Attributes:
        backends: A preference list.
        avoided: What to route around, as if it had failed. This is how the general path is forced.
    """

    backends: tuple[Backend, ...]
    avoided: tuple[BackendFailure, ...] = ()


class Tuner:
    """A chooser of the fastest route for each stage, which records its choices in a file.

    Several threads may use it. While one of them measures, the others wait to run their stages.
    """

    def __init__(self, path: FilePath, level: TuningLevel = "normal") -> None:
        if level not in _EFFORTS:
            raise ValueError(f"tuning_level must be one of {', '.join(_EFFORTS)}, not {level!r}.")
        self._effort = _EFFORTS[level]
        self._file = TuningFile(path, is_writable=self._effort is not None)
        self._settled: dict[tuple[str, tuple[Backend, ...]], Candidate] = {}
        self._lock = threading.Lock()

    @classmethod
    def of_options(cls, path: FilePath | None, level: TuningLevel | None) -> Tuner | None:
        if path is None and level is not None:
            raise ValueError("tuning_level needs a tuning_file to record the winners in.")
        return None if path is None else cls(path, "normal" if level is None else level)

    def best(
        self,
        stage: Runnable,
        backends: tuple[Backend, ...],
        compiler: Compiler,
        trial: Trial | None,
    ) -> Candidate:
        """The recorded winner for a stage. If there is none, `trial` is used to measure one now."""
        if settled := self._settled.get((stage.digest, backends)):
            return settled
        with self._lock:
            key = digest_of(stage.digest, processor(), *map(label_of, backends))[:32]
            candidates = _candidates(stage, backends, compiler)
            winner = self._file.winner(key)
            if winner not in candidates and len(candidates) > 1 and self._effort is not None:
                if trial is None:
                    return Candidate(backends)
                routes = {label: route for label, (_, route) in candidates.items()}
                if not self._effort.tries_both_paths:
                    routes = {k: r for k, r in routes.items() if not candidates[k][0].avoided}
                winner, findings = _measure(stage, routes, trial, self._effort)
                name = f"stage {stage.index} of {stage.function.name}"
                self._file.record(key, {"stage": name, "winner": winner, **findings})
            best = candidates[winner][0] if winner in candidates else Candidate(backends)
            return self._settled.setdefault((stage.digest, backends), best)


def _candidates(
    stage: Runnable, backends: tuple[Backend, ...], compiler: Compiler
) -> dict[str, tuple[Candidate, Route]]:
    """The distinct routes with each backend put first, by label. The usual route comes first."""
    found: dict[str, tuple[Candidate, Route]] = {}
    if stage.effects & (Effect.RANDOM | Effect.EXTERNAL):
        return found  # Two runs would not agree, or each would have its side effects.
    for candidate in _orders(stage, backends):
        route = compiler.route(stage, candidate.backends, candidate.avoided)
        if route.error() is None:
            path = "fused" if route.fused_by else "general"
            label = f"{' + '.join(map(label_of, route.backends)) or 'numpy'}, {path}"
            found.setdefault(label, (candidate, route))
    return found


def _orders(stage: Runnable, backends: tuple[Backend, ...]) -> Iterator[Candidate]:
    orders = [tuple(dict.fromkeys([first, *backends])) for first in registry.available(backends)]
    yield from map(Candidate, orders)
    fusing = (backend for backend in backends if isinstance(backend, FusingBackend))
    unfused = tuple(BackendFailure(stage.digest, b, "the general path was faster") for b in fusing)
    yield from (Candidate(order, unfused) for order in orders)


def _measure(
    stage: Runnable, routes: dict[str, Route], trial: Trial, effort: _Effort
) -> tuple[str, dict[str, Any]]:
    """Times the routes. Returns the winner's label, and the findings for the tuning file."""
    seconds: dict[str, float] = {}
    rejected: dict[str, str] = {}
    reference: list[np.ndarray] | None = None
    for label, route in routes.items():
        try:
            results = _packed(stage, trial(route, effort.clients))  # It compiles, so is not timed.
            reference = results if reference is None else reference
            if not all(agree(*pair, _TOLERANCE) for pair in zip(results, reference, strict=True)):
                rejected[label] = "its results differ"
                continue
            times = []
            for _ in range(effort.repeats):
                started = time.perf_counter()
                trial(route, effort.clients)
                times.append(time.perf_counter() - started)
                if min(times) > _HOPELESS * min(seconds.values(), default=math.inf):
                    break
            seconds[label] = min(times)
        except BackendFailedError as failed:
            rejected[label] = failed.failure.reason
        except ExecutionError:
            if reference is None:
                raise
            rejected[label] = "it failed"
    usual = next(iter(seconds or routes))
    fastest = min(seconds, key=seconds.__getitem__, default=usual)
    is_better = bool(seconds) and seconds[fastest] < _WORTH_SWITCHING * seconds[usual]
    rounded = {label: float(f"{value:.3g}") for label, value in seconds.items()}
    return fastest if is_better else usual, {"seconds": rounded, "rejected": rejected}


def _packed(stage: Runnable, outcome: Outcome) -> list[np.ndarray]:
    types = types_of(stage.state if isinstance(stage, ClientStage) else stage.block.results)
    pairs = zip(outcome.atoms, types, strict=True)
    packed = [array for atom, type_ in pairs for array in packing.pack_atom(atom, type_)]
    if isinstance(stage, ClientStage):
        packed += packing.pack(outcome.records, types_of(stage.outputs))
    return packed
