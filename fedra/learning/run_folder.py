"""The `checkpoint_dir` of `fit`, on the driver: how a run resumes from it and is saved to it."""

import warnings
from pathlib import Path

import attrs

from fedra.errors import DataError
from fedra.learning.checkpoints import Checkpoint, Checkpoints
from fedra.learning.experiment import Experiment, LearningRates
from fedra.learning.history import History
from fedra.learning.privacy import AccountFile
from fedra.learning.process import Process
from fedra.learning.state import State
from fedra.paths import FilePath


class RunFolder:
    """A folder with one experiment's checkpoints and, if it is private, its privacy account."""

    def __init__(
        self, folder: FilePath, keep: int, process: Process, experiment: Experiment
    ) -> None:
        self._folder = Path(folder).expanduser()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._process, self._experiment = process, experiment
        self._checkpoints = Checkpoints(self._folder, keep)
        is_private = process.aggregator.sampling is not None
        self._account_file = AccountFile(self._folder) if is_private else None
        self._rates = LearningRates()

    def resume(self, first: State, start: State, rounds: int) -> History:
        """The history in the newest checkpoint, or an empty one at `start` if there is none.

        `first` is the initial state of the process, and `rounds` is the number to train until.
        """
        history = History(start)
        if checkpoint := self._checkpoints.restore(first):
            self._check_experiment(checkpoint, rounds)
            history, self._rates = checkpoint.history, checkpoint.rates
        self._rates.calls.append({})
        if self._account_file is None:
            return history
        return self._charge_lost_rounds(history, self._account_file)

    def note_round(self, state: State) -> None:
        """Records the round that gave `state`. Call it before anyone can see that state."""
        if self._account_file is not None:
            self._account_file.write(self._process._account_of(state), self._process._sampler)
        self._rates.calls[-1][state.round - 1] = self._process._rates_at(state.round - 1)

    def save(self, history: History) -> None:
        self._checkpoints.save(Checkpoint(history, self._experiment, self._rates))

    def _check_experiment(self, checkpoint: Checkpoint, rounds: int) -> None:
        """Warns or raises an error if the checkpoint is from a different experiment."""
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
        elif done > rounds:
            for difference in checkpoint.rates.differences(self._process, done):
                _warn(f"{self._folder} has gone on to round {done}, but {difference}.")

    def _charge_lost_rounds(self, history: History, account_file: AccountFile) -> History:
        """Charges the run for rounds that were released after its checkpoint, and then lost."""
        process, rows = self._process, history.rows
        saved = process._account_of(history.state)
        account = account_file.resume(saved, process._sampler)
        account_file.write(account, process._sampler)
        state = attrs.evolve(history.state, account=account)
        if rows and account != saved:
            rows = (*rows[:-1], {**rows[-1], "epsilon": process._epsilon(state)})
        return History(state, rows)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)  # At the user's call of fit().
