"""Runs numbered cases in forked processes, so that a crash is reported and the run goes on.

    python -m tests.formats.aten_fuzzing.campaign FIRST COUNT [PATTERN]

prints a report as JSON. A case follows from its number, and from the pattern, which selects ops.
"""

import collections
import gc
import json
import mmap
import os
import re
import resource
import signal
import sys
import tempfile
import warnings
from random import Random

import attrs
import numpy as np
import psutil
import torch

from fedra.formats.aten import graphs
from tests.formats.aten_fuzzing import corpus, mutations, trials

_CASES_PER_PROCESS = 1000
_SECONDS_PER_CASE = 2
_SPARE_BYTES = 2**28


class Campaign:
    def __init__(self, pattern=""):
        self._corpus, groups = corpus.build(), graphs.allowed_ops()
        self._is_for_all = not pattern
        # An op with many arguments has many more ways to go wrong.
        self._ops = [
            op
            for op, calls in sorted(self._corpus.calls.items())
            for _ in range(1 + len(calls[0].arguments) * (2 if groups[op] == "alone" else 1))
            if re.search(pattern, op)
        ]

    def uncovered(self):
        """The allowed ops of which the corpus has no call, or has one that fails."""
        calls = self._corpus.calls
        return [
            op
            for op in graphs.allowed_ops()
            if op not in calls or not all(trials.try_call(x, Random(0)) for x in calls[op])
        ]

    def case(self, number):
        """What the case is, and a function that tries it."""
        random, whole = Random(number), self._corpus.leaf
        if self._is_for_all and number % 20 < 2:
            mutate = mutations.of_document if number % 20 else mutations.of_bytes
            leaf = attrs.evolve(whole, payload=mutate(random, whole.payload))
            return mutate.__name__, lambda: trials.try_leaf(leaf, [self._corpus.argument])
        valid = random.choice(self._corpus.calls[random.choice(self._ops)])
        call = mutations.of_call(random, valid)
        return call, lambda: trials.try_call(call, random)

    def run(self, first, count):
        outcomes, findings, stop = collections.Counter(), [], first + count
        # The number of the case in hand, and how many cases have given results.
        progress = np.frombuffer(mmap.mmap(-1, 16), np.int64)
        while first < stop:
            numbers = range(first, min(stop, first + _CASES_PER_PROCESS))
            if problem := self._in_child(numbers, progress):
                number = int(progress[0])
                findings.append(f"{problem} in case {number}: {self.case(number)[0]}")
                print(findings[-1], file=sys.stderr, flush=True)  # noqa: T201
            first = int(progress[0]) + 1
        outcomes.update(results=int(progress[1]), refusals=count - int(progress[1]) - len(findings))
        return {**outcomes, "findings": findings}

    def _in_child(self, numbers, progress):
        """Tries cases until one goes wrong, and says how it did."""
        progress[0] = numbers[0]
        with tempfile.TemporaryFile("w+") as note:
            if (child := os.fork()) == 0:
                try:
                    self._try_each(numbers, progress)
                except BaseException as error:
                    print(f"{error!r:.200}", file=note, flush=True)
                os._exit(0)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            note.seek(0)
            if code == -signal.SIGPROF:
                return "too much time"
            return f"exit status {code}" if code else note.read().strip()

    def _try_each(self, numbers, progress):
        limit = psutil.Process().memory_info().vms + _SPARE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in numbers:
            progress[0] = number
            signal.setitimer(signal.ITIMER_PROF, _SECONDS_PER_CASE)
            progress[1] += self.case(number)[1]()


def main(first, count, pattern=""):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    campaign = Campaign(pattern)
    report = {"uncovered": campaign.uncovered()}
    gc.freeze()
    json.dump(report | campaign.run(int(first), int(count)), sys.stdout, indent=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
