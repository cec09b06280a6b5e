"""What `fit` does with its `checkpoint_dir`: it resumes the right run, and records each round."""

import warnings
from pathlib import Path

import attrs

from fedra.errors import DataError
from fedra.learning.checkpoints import Checkpoint, Checkpoints
from fedra.learning.experiment import Experiment, Rates
from fedra.learning.history import History
from fedra.learning.privacy import Ledger
from fedra.learning.process import Process
from fedra.learning.state import State
from fedra.paths import FilePath


class RunFolder:
    """The checkpoints of one experiment and, if it is private, the ledger of what it has spent."""

    def __init__(
        self, folder: FilePath, keep: int, process: Process, experiment: Experiment
    ) -> None:
        self._folder = Path(folder).expanduser()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._process, self._experiment = process, experiment
        self._checkpoints = Checkpoints(self._folder, keep)
        self._ledger = None if process.aggregator.sampling is None else Ledger(self._folder)
        self._rates = Rates()

    def resume(self, first: State, start: State, rounds: int) -> History:
        """The run so far, or a run at `start` if there is none. `first` is the process's own."""
        history = History(start)
        if checkpoint := self._checkpoints.restore(first):
            self._check_experiment(checkpoint, rounds)
            history, self._rates = checkpoint.history, checkpoint.rates
        self._rates.stretches.append({})
        return history if self._ledger is None else self._with_all_spent(history, self._ledger)

    def note_round(self, state: State) -> None:
        """Call it as soon as a round has given `state`, before anyone has seen that."""
        if self._ledger is not None:
            self._ledger.write(self._process._account_of(state), self._process._cohorts)
        self._rates.stretches[-1][state.round - 1] = self._process._rates_at(state.round - 1)

    def save(self, history: History) -> None:
        self._checkpoints.save(Checkpoint(history, self._experiment, self._rates))

    def _check_experiment(self, checkpoint: Checkpoint, rounds: int) -> None:
        if (earlier := checkpoint.experiment) is None:
            return
        done = checkpoint.history.state.round
        differences = list(self._experiment.differences(earlier))
        if done >= rounds:
            differences += checkpoint.rates.differences(self._process, rounds)
        finding = f"{self._folder} is from another experiment: {'; '.join(differences)}."
        if differences and done >= rounds:
            raise DataError(
                f"{finding} Its {done} rounds are not this experiment's results. Choose another "
                "checkpoint_dir, or raise rounds to train on from there."
            )
        if differences:
            _warn(f"{finding} Training goes on from its round {done}.")
        elif not self._experiment.can_compare_programs(earlier):
            _warn(
                f"{self._folder} was written with another version of Fedra, TensorFlow or Keras, "
                "so Fedra cannot check that its model and algorithm are the same as these."
            )
        elif done > rounds and (later := list(checkpoint.rates.differences(self._process, done))):
            _warn(f"{self._folder} has gone on to round {done}, but {later[0]}.")

    def _with_all_spent(self, history: History, ledger: Ledger) -> History:
        """Charges a run for the rounds that were seen after its checkpoint, and then lost."""
        process, rows = self._process, history.rows
        saved = process._account_of(history.state)
        account = ledger.resume(saved, process._cohorts)
        ledger.write(account, process._cohorts)
        state = attrs.evolve(history.state, account=account)
        if rows and account != saved:
            rows = (*rows[:-1], {**rows[-1], "epsilon": process._epsilon(state)})
        return History(state, rows)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)  # At the user's call of fit().
