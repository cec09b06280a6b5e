"""Clocks."""

import fcntl
import statistics
import time
import timeit

_WARM_UP_ROUNDS = 2
_SECONDS_TO_SETTLE = 0.03


class Turn:
    """The use of the machine, which processes hand to each other by locking one file."""

    def __init__(self, file):
        self._file = file
        fcntl.flock(file, fcntl.LOCK_EX)

    def hand_on(self):
        time.sleep(_SECONDS_TO_SETTLE)  # Idle threads spin for a while.
        fcntl.flock(self._file, fcntl.LOCK_UN)
        time.sleep(_SECONDS_TO_SETTLE)  # A process that waits gets the lock first.
        fcntl.flock(self._file, fcntl.LOCK_EX)


class Stopwatch:
    """A system calls `start` before it builds its computation, and `lap` after each round."""

    def __init__(self, turn=None):
        self._turn, self._laps = turn, []

    def start(self):
        if self._turn:
            self._turn.hand_on()
        self._started = time.perf_counter()

    def lap(self):
        self._laps.append(time.perf_counter() - self._started)
        self.start()

    def summary(self):
        return {"first": self._laps[0], "round": statistics.median(self._laps[_WARM_UP_ROUNDS:])}


def median_seconds(function, repeats):
    """Of warm calls, with the garbage collector on."""
    function()
    return statistics.median(timeit.repeat(function, "gc.enable()", number=1, repeat=repeats))


async def seconds_of_each(call, repeats):
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        await call()
        seconds.append(time.perf_counter() - started)
    return seconds
