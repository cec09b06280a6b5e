"""Fills a capability table by running each op, in a process that may crash without harm."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from fedra.backends.edge.capabilities.tables import Combination, Table, Verdict
from fedra.backends.edge.isolated.children import Child, ChildDiedError

DEFAULT_DTYPES = ("bool", "int8", "int32", "int64", "float16", "float32", "float64", "complex64")
DEFAULT_TIMEOUT = 120.0


class Prober:
    """Probes the backend that `spec` names, as `--backends` would."""

    def __init__(self, spec: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._command = [sys.executable, "-P", "-m", f"{__package__}.trials", spec]
        self._timeout = timeout
        self._child: Child | None = None

    def common_ops(self) -> list[str]:
        """The ops that have a sample of their own."""
        return self._ask({})["ops"]

    def extend(self, table: Table, ops: Sequence[str], dtypes: Sequence[str]) -> Iterator[Table]:
        """Gives the table after each op. What it has already is not probed again."""
        for op in ops:
            verdicts = dict(table.ops.get(op, {}))
            attributes = None if op in table.blocked else self._ask({"op": op})["attributes"]
            for chosen in itertools.product(dtypes, repeat=len(attributes)) if attributes else ():
                combination = tuple(zip(attributes or (), chosen, strict=True))
                if combination not in verdicts and (verdict := self._verdict(op, combination)):
                    verdicts[combination] = verdict
            unprobed = {name: why for name, why in table.unprobed.items() if name != op}
            if op in table.blocked:
                unprobed[op] = "it is blocked"
            elif not verdicts:
                unprobed[op] = (
                    "its sample does not run in its own framework with any of the dtypes"
                    if attributes
                    else "there are no sample inputs for it"
                )
            ops_now = {**table.ops, op: verdicts} if verdicts else table.ops
            yield (table := attrs.evolve(table, ops=ops_now, unprobed=unprobed))

    def close(self) -> None:
        if self._child is not None:
            self._child.close()

    def _verdict(self, op: str, combination: Combination) -> Verdict | None:
        self._started()  # A failure to start is not the op's.
        try:
            verdict = self._ask({"op": op, "dtypes": dict(combination)})["verdict"]
        except ChildDiedError:
            return Verdict.CRASHES
        return verdict and Verdict(verdict)

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        return self._started().ask(request, timeout=self._timeout)[0]

    def _started(self) -> Child:
        if self._child is None or not self._child.is_alive:
            self._child = Child(self._command, shares_modules=True)
            self._child.ask({}, timeout=max(self._timeout, DEFAULT_TIMEOUT))
        return self._child
