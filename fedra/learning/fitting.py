"""The training loop, `fit`, which runs on the driver."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fedra import ranges
from fedra.data.viewable import Viewable
from fedra.errors import TooFewWorkersError, TypeCheckError
from fedra.learning.asynchronous.buffer import BufferedRun, Buffering
from fedra.learning.asynchronous.simulation import SimulatedRun
from fedra.learning.asynchronous.workers import RunOnWorkers
from fedra.learning.cohorts import Choose, Cohorts
from fedra.learning.csv_log import CsvLog, require_distinct
from fedra.learning.experiment import Experiment
from fedra.learning.history import VALIDATION, History, validation_names
from fedra.learning.process import Process
from fedra.learning.progress import progress_display
from fedra.learning.run_folder import RunFolder
from fedra.learning.state import State, require_state
from fedra.paths import FilePath

Callback = Callable[[State, Mapping[str, Any]], Mapping[str, Any] | None]
# Runs the round that follows a history.
Train = Callable[[History], tuple[State, Mapping[str, Any]]]

_VALIDATION_BATCH_SIZE = 256
_REDRAWS = 20


def fit(
    process: Process,
    data: Viewable,
    *,
    rounds: int,
    batch_size: int,
    clients_per_round: int | None = None,
    cohort: Choose | None = None,
    drop_rate: float = 0.0,
    asynchronous: Buffering | None = None,
    local_epochs: int = 1,
    local_steps: int | tuple[int, int] | None = None,
    shuffle: bool = True,
    drop_remainder: bool = False,
    seed: int = 0,
    state: State | None = None,
    validation_data: Viewable | None = None,
    validate_every: int = 1,
    validation_batch_size: int | None = None,
    callbacks: Callback | Iterable[Callback] = (),
    csv: FilePath | None = None,
    checkpoint_dir: FilePath | None = None,
    checkpoint_every: int = 1,
    keep_checkpoints: int = 3,
    progress: bool = True,
) -> History:
    """Trains until `rounds` rounds are done, counting those of `state` or of a checkpoint.

    Args:
        process: The algorithm.
        data: `ClientData` or held data, not batched.
        clients_per_round: How many clients to draw for each round. By default, all take part.
        cohort: `(round, history) -> ids` names the clients of each round, counted from 1. With
            `clients_per_round`, that many of those are drawn.
        drop_rate: Each client's chance of vanishing from a round that it is in.
        asynchronous: What `buffered` gives, to have the server step without waiting for all.
        local_epochs: How many times a client goes over its rows in a round.
        local_steps: In place of that, how many batches it gets. With a pair, each client gets a
            random number from the first to the second in each round.
        shuffle: Whether the rows come in a new order each time.
        drop_remainder: Whether training leaves out each batch that is short of `batch_size`. A tiny
            batch upsets batch normalization, and XLA compiles the model for each size of batch.
        seed: With the round and the clients' ids, it determines cohorts, shuffles and dropout.
        state: Where to start, if there is no checkpoint. By default, `process.initialize()`.
        validation_data: Data to evaluate on, every `validate_every` rounds and after the last.
        validation_batch_size: By default, 256 or `batch_size` if that is more. Make it smaller if
            each row takes much memory, as in a language model.
        callbacks: Each is called as `callback(state, metrics)` after each round. It may return
            more metrics to record, or raise `StopIteration` to make this round the last.
        csv: A file that gets a row of metrics after each round.
        checkpoint_dir: A folder to resume from, and to save to: every `checkpoint_every` rounds,
            and when the loop ends for any reason, including Ctrl-C. If it is from another
            experiment, training on from it warns, and having no rounds left to train is an error.
        keep_checkpoints: How many of the newest to keep.
        progress: Whether to show progress on standard error.
    """
    if not isinstance(process, Process):
        raise TypeCheckError(
            f"fit() takes a process, not a {type(process).__name__}. "
            "Make one with fd.learning.fed_avg(model, ...)."
        )
    if state is not None:
        require_state(state)
    ranges.INDEX.check("rounds", rounds)
    ranges.COUNT.check("validate_every", validate_every)
    ranges.COUNT.check("checkpoint_every", checkpoint_every)
    ranges.COUNT.check("keep_checkpoints", keep_checkpoints)
    if validation_batch_size is not None:
        ranges.COUNT.check("validation_batch_size", validation_batch_size)
    cohorts = Cohorts(
        batch_size=batch_size,
        clients_per_round=clients_per_round,
        local_epochs=local_epochs,
        shuffle=shuffle,
        drop_remainder=drop_remainder,
        seed=seed,
        local_steps=local_steps,
        drop_rate=drop_rate,
        cohort=cohort,
    )
    if process.aggregator.sampling is not None:
        cohorts.require_whole_population()
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    if wrong := [callback for callback in callbacks if not callable(callback)]:
        raise TypeError(
            "A callback is a function of the state and the metrics, "
            f"not a {type(wrong[0]).__name__}. To stop early, have it raise StopIteration."
        )
    batched = _unbatched(data, "data").batch(batch_size, drop_remainder=drop_remainder)
    if validation_data is not None:
        size = validation_batch_size or max(batch_size, _VALIDATION_BATCH_SIZE)
        validation_data = _unbatched(validation_data, "validation_data").batch(size)

    def advance(history: History, train: Train) -> tuple[History, bool]:
        """Runs and records one round. Also says whether it was the last."""
        state, metrics = train(history)
        if folder:
            folder.note_round(state)
        row = {"round": state.round, **_plain(metrics)}
        is_last = state.round == rounds
        reserved = []
        if validation_data is not None:
            if is_last or state.round % validate_every == 0:
                scores = process.evaluate(state, validation_data)
                _add_to(row, {VALIDATION + name: value for name, value in scores.items()})
            else:
                # A callback must not use the names that later rounds need for validation.
                reserved = validation_names(row)
        should_stop = _run_callbacks(callbacks, state, row)
        require_distinct([*row, *reserved])
        return History(state, (*history.rows, row)), is_last or should_stop

    first = process.initialize(batched)
    history = History(first if state is None else state)
    folder = None
    if checkpoint_dir is not None:
        settings = cohorts.settings | {"asynchronous": asynchronous}
        functions = {name: getattr(asynchronous, name, None) for name in ("delay", "discount")}
        described = batched, validation_data, settings, functions | {"cohort": cohort}
        experiment = Experiment.of(process, history.state, *described)
        folder = RunFolder(checkpoint_dir, keep_checkpoints, process, experiment)
        history = folder.resume(first, history.state, rounds)
    del first, state  # Each is as large as the model.
    log = None if csv is None else CsvLog(csv, history.rows, history.state.round)
    is_over = history.state.round >= rounds
    display = (
        progress_display(history.state.round, rounds) if progress else contextlib.nullcontext()
    )
    with display as show, _training(process, data, cohorts, asynchronous, history) as train:
        try:
            while not is_over:
                history, is_over = advance(history, train)
                if folder and history.state.round % checkpoint_every == 0:
                    folder.save(history)
                if log:
                    log.add_last_row(history.rows)
                if show:
                    show(history.rows[-1])
        except BaseException as error:
            if folder and history.rows:
                error.add_note(_save_interrupted(folder, history))
            raise
    if folder and history.rows:
        folder.save(history)
    return history


@contextlib.contextmanager
def _training(
    process: Process, data: Viewable, cohorts: Cohorts, options: Buffering | None, start: History
) -> Iterator[Train]:
    done, seconds = start.state.round, start.rows[-1].get("seconds", 0.0) if start.rows else 0.0
    del start  # Its state is as large as the model.
    if options is None:
        yield functools.partial(_train_in_step, process, data, cohorts)
        return
    if not isinstance(options, Buffering):
        raise TypeCheckError(f"asynchronous takes fd.learning.buffered(...), not {options!r:.80}.")
    if options.delay is None:
        run: BufferedRun = RunOnWorkers(process, data, cohorts, options, seconds)
    else:
        run = SimulatedRun(process, data, cohorts, options, (done, seconds))
    with run:
        yield lambda history: run.next(history.state)


def _train_in_step(
    process: Process, data: Viewable, cohorts: Cohorts, history: History
) -> tuple[State, Mapping[str, Any]]:
    state, eligible = history.state, cohorts.eligible(data, history)

    def train(draw: int) -> tuple[State, Mapping[str, Any]]:
        clients = cohorts.drawn(eligible, state.round, draw)
        return process.next(state, cohorts.batched(clients, state.round), seed=cohorts.seed)

    # By chance, a cohort may be at too few workers for a secure sum. Such a round reveals nothing,
    # so it is safe to draw another cohort.
    for draw in range(_REDRAWS if cohorts.is_by_chance else 0):
        with contextlib.suppress(TooFewWorkersError):
            return train(draw)
    return train(_REDRAWS)


def _unbatched(data: Any, name: str) -> Viewable:
    if not isinstance(data, Viewable):
        raise TypeCheckError(
            f"The {name} is a {type(data).__name__}. Pass fd.ClientData(clients) or fd.held(name)."
        )
    if data._view.arrangement.batch_size is not None:
        raise TypeCheckError(f"fit() batches the {name} itself. Leave out .batch().")
    return data


def _run_callbacks(callbacks: Iterable[Callback], state: State, row: dict[str, Any]) -> bool:
    """Runs the callbacks, adds their metrics to the row, and says whether one asked to stop."""
    stops = False
    for callback in callbacks:
        try:
            extra = callback(state, dict(row))
        except StopIteration:
            stops = True
            continue
        if isinstance(extra, Mapping):
            _add_to(row, extra)
    return stops


def _add_to(row: dict[str, Any], metrics: Mapping[str, Any]) -> None:
    require_distinct([*row, *metrics])
    row |= _plain(metrics)


def _plain(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Converts metrics to numbers, text and lists, which a checkpoint stores without change."""
    arrays = {str(name): np.asarray(value) for name, value in metrics.items()}
    if wrong := [name for name, array in arrays.items() if array.dtype.kind not in "biufU"]:
        raise TypeError(f"The metric {wrong[0]!r} must be a number, text or an array.")
    return {name: array.tolist() for name, array in arrays.items()}


def _save_interrupted(folder: RunFolder, history: History) -> str:
    """Saves an interrupted run, and gives a note for the error that interrupted it.

    A failure to save goes into the note, so that it does not hide that error.
    """
    try:
        folder.save(history)
    except Exception as error:
        return f"Round {history.state.round} could not be saved: {error}"
    return f"Round {history.state.round} is saved. Call fit() again to resume."
