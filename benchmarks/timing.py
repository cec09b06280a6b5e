"""Clocks."""

import statistics
import time
import timeit

_WARM_UP_ROUNDS = 2


class Stopwatch:
    """A system calls `start` before it builds its computation, and `lap` after each round."""

    def start(self):
        self._marks = [time.perf_counter()]

    def lap(self):
        self._marks.append(time.perf_counter())

    def summary(self):
        laps = [
            later - earlier for earlier, later in zip(self._marks, self._marks[1:], strict=False)
        ]
        return {"first": laps[0], "round": statistics.median(laps[_WARM_UP_ROUNDS:])}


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
