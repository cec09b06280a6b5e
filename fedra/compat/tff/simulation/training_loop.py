"""TFF's loop over rounds, and its way to draw each round's clients. Both run on the driver."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fedra import ranges
from fedra.types import containers

ROUND_NUMBER_KEY = "round_number"
TRAINING_TIME_KEY = "training_time_in_seconds"
EVALUATION_METRICS_PREFIX = "evaluation/"
EVALUATION_TIME_KEY = "evaluation_time_in_seconds"

# TFF takes each round's seed from the generator of Park and Miller.
_MULTIPLIER, _MODULUS = 16807, 2**31 - 1


def run_training_process(
    training_process: Any,
    training_selection_fn: Callable[[int], Any],
    total_rounds: int,
    evaluation_fn: Callable[[Any, Any], Mapping[str, Any]] | None = None,
    evaluation_selection_fn: Callable[[int], Any] | None = None,
    rounds_per_evaluation: int = 1,
    program_state_manager: Any = None,
    rounds_per_saving_program_state: int = 1,
    metrics_managers: Iterable[Any] | None = None,
) -> Any:
    """Runs the rounds from 1 to `total_rounds`, and gives the last state.

    Args:
        training_selection_fn: Gives a round's data from its number.
        evaluation_fn: Gives metrics from a state and data. It also runs before the first round.
        program_state_manager: Saves states with `await save(state, round)`. The loop resumes from
            the state and the round of `await load_latest(first_state)`, unless that state is None.
        metrics_managers: Each gets a round's metrics, with `await release(metrics, key=round)`.
    """
    ranges.COUNT.check("rounds_per_evaluation", rounds_per_evaluation)
    ranges.COUNT.check("rounds_per_saving_program_state", rounds_per_saving_program_state)
    managers = list(metrics_managers or ())

    def evaluate(state: Any, round_: int) -> dict[str, Any]:
        if not (evaluation_fn and evaluation_selection_fn) or round_ % rounds_per_evaluation:
            return {}
        start = time.perf_counter()
        metrics = dict(evaluation_fn(state, evaluation_selection_fn(round_)))
        metrics[EVALUATION_TIME_KEY] = time.perf_counter() - start
        return {EVALUATION_METRICS_PREFIX + name: value for name, value in metrics.items()}

    # The managers' coroutines get a loop on another thread, since a notebook's has one running.
    with ThreadPoolExecutor(1) as thread:
        runner = asyncio.Runner()

        def wait_for(coroutine: Coroutine[Any, Any, Any]) -> Any:
            return thread.submit(runner.run, coroutine).result()

        def finish_round(state: Any, round_: int, of_training: Mapping[str, Any]) -> None:
            metrics = OrderedDict(**of_training, **evaluate(state, round_))
            for manager in managers if metrics else ():
                wait_for(manager.release(metrics, key=round_))
            if program_state_manager is not None and not round_ % rounds_per_saving_program_state:
                wait_for(program_state_manager.save(state, round_))

        try:
            first, state, done = training_process.initialize(), None, 0
            if program_state_manager is not None:
                state, done = wait_for(program_state_manager.load_latest(first))
            if state is None:
                state, done = first, 0
                finish_round(state, 0, {})
            for round_ in range(done + 1, total_rounds + 1):
                start = time.perf_counter()
                output = training_process.next(state, training_selection_fn(round_))
                state, metrics = containers.elements_of(output)
                timing = {TRAINING_TIME_KEY: time.perf_counter() - start, ROUND_NUMBER_KEY: round_}
                finish_round(state, round_, {**metrics, **timing})
            return state
        finally:
            thread.submit(runner.close)


def build_uniform_sampling_fn(
    sample_range: Sequence[Any] | int, replace: bool = False, random_seed: int | None = None
) -> Callable[[int, int], list[Any]]:
    """A function from a round's number and a size to a sample. A seed gives TFF's own samples."""
    first = None
    if random_seed is not None:
        first = int(np.random.RandomState(random_seed).randint(1, _MODULUS - 1))

    def sample(round_num: int, size: int) -> list[Any]:
        seed = None if first is None else first * pow(_MULTIPLIER, round_num, _MODULUS) % _MODULUS
        return np.random.RandomState(seed).choice(sample_range, size, replace).tolist()

    return sample
