"""Replays stretches of a tape without Python's global lock, on a driver or a worker.

Each call to PyTorch lets go of the lock and takes it again. With small tensors, two shards then
spend longer on handing it over than on their work. So once a stretch has been played a few times on
tensors of the same layout, the kernels that it calls are recorded, and PyTorch's own interpreter
calls them from then on. They are the same kernels in the same order, so no result changes.

The guards looked at the shapes during the recording. Their checks of values are part of it.
"""

import collections
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from fedra.backends.eager.engine import Run
from fedra.backends.eager.tape import Play
from fedra.backends.protocol import Cancellation
from fedra.backends.torch.recorder import Recorder
from fedra.errors import ExecutionError

# A recording takes about as long as this many plays save.
_PLAYS_BEFORE_RECORDING = 8
# A tape that has earned one recording is in steady use, so its other layouts will come again too.
_PLAYS_BEFORE_ANOTHER = 2
_MOST_LAYOUTS = 256
_NO_CONDITIONS = torch.empty(0, dtype=torch.bool, device="cpu")


class Replayer:
    """Plays a tape, or its recording for the layout of the arguments. Threads may share it."""

    def __init__(self, play: Play, piles: Collection[int] = ()) -> None:
        self._play, self._piles = play, piles
        self._plays: collections.Counter[Any] = collections.Counter()
        self._settled: dict[Any, Play] = {}

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if (layout := self._layout_of(arguments)) is None:
            return self._play(arguments)
        if settled := self._settled.get(layout):
            return settled(arguments)
        if layout in self._plays or len(self._plays) < _MOST_LAYOUTS:
            self._plays[layout] += 1
            due = _PLAYS_BEFORE_ANOTHER if self._settled else _PLAYS_BEFORE_RECORDING
            if self._plays[layout] >= due:
                self._settled[layout] = self._play  # No other thread is to record it meanwhile.
                results, self._settled[layout] = _record(self._play, arguments)
                return results
        return self._play(arguments)

    def _layout_of(self, arguments: Sequence[Any]) -> tuple[Any, ...] | None:
        """The shapes and the strides, or None unless each argument is a tensor or the run."""
        layout: list[Any] = []
        for at, x in enumerate(arguments):
            if type(x) is torch.Tensor:
                # The kernels that a pile goes to take any number of rows.
                layout += x.shape[1:] if at in self._piles else x.shape, x.stride()
            elif not isinstance(x, Run):
                return None
        return tuple(layout)


class _Check(NamedTuple):
    message: str
    error: type[ExecutionError]


@attrs.define(eq=False)
class _RecordedRun(Run):
    """A run that keeps its checks apart, so that each can fail with its own message."""

    conditions: list[torch.Tensor] = attrs.Factory(list)
    checks: list[_Check] = attrs.Factory(list)

    def put_off(self, passed: Any, message: str, error: type[ExecutionError]) -> None:
        self.conditions.append(passed)
        self.checks.append(_Check(message, error))


def _record(play: Play, arguments: Sequence[Any]) -> tuple[Sequence[Any], Play]:
    """Plays a tape. Returns its results, and what to call for such arguments in future."""
    run = next((x for x in arguments if isinstance(x, Run)), None)
    cancellation = run.cancellation if run else Cancellation()
    recorded = _RecordedRun(cancellation, puts_off_checks=True, is_recorded=True)
    # One tensor may be given in two places this time, and not the next, so each gets an alias.
    own = [recorded if x is run else x.detach() for x in arguments]
    with Recorder([x for x in own if x is not recorded]) as recorder:
        results = play(own)
        # They go in one tensor, since Python hands the global lock over for each that it frees.
        passed = torch.stack(recorded.conditions) if recorded.checks else _NO_CONDITIONS
    checks, count = recorded.checks, len(results)
    _look_at(checks, passed)
    function = recorder.function_giving([*results, passed])
    if function is None:
        return results, play

    def replay(arguments: Sequence[Any]) -> Sequence[Any]:
        try:
            # The optimizer could change the rounding, and no kernel needs autograd's bookkeeping.
            with torch.jit.optimized_execution(False), torch._C._AutoDispatchBelowADInplaceOrView():
                given = function(*[x for x in arguments if not isinstance(x, Run)])
        except RuntimeError:
            play(arguments)  # This raises the right kind of error, which the interpreter hides.
            raise
        _look_at(checks, given[count])
        return given[:count]

    return results, replay


def _look_at(checks: Sequence[_Check], passed: torch.Tensor) -> None:
    for check, has_passed in zip(checks, passed.tolist(), strict=True):
        if not has_passed:
            raise check.error(check.message)
