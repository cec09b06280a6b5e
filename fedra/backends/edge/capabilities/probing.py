"""Fills a capability table, for `fedra backends probe`.

Each op is run in a child process, which may crash without harm.
"""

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
    """A prober of one backend, which `spec` names in the way that `--backends` does."""

    def __init__(self, spec: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._command = [sys.executable, "-P", "-m", f"{__package__}.trials", spec]
        self._timeout = timeout
        self._child: Child | None = None

    def common_ops(self) -> list[str]:
        """The ops that have a sample of their own."""
        return self._ask({})["ops"]

    def extend(self, table: Table, ops: Sequence[str], dtypes: Sequence[str]) -> Iterator[Table]:
        """Yields the table after each op. Verdicts that it has already are not probed again."""
        for op in ops:
            verdicts = dict(table.ops.get(op, {}))
            unprobed = {name: why for name, why in table.unprobed.items() if name != op}
            if op in table.blocked:
                unprobed[op] = "it is blocked"
            elif attributes := self._ask({"op": op})["attributes"]:
                for chosen in itertools.product(dtypes, repeat=len(attributes)):
                    combination = tuple(zip(attributes, chosen, strict=True))
                    if combination not in verdicts and (verdict := self._verdict(op, combination)):
                        verdicts[combination] = verdict
                if not verdicts:
                    unprobed[op] = (
                        "its sample does not run in its own framework with any of the dtypes"
                    )
            elif not verdicts:
                unprobed[op] = "there are no sample inputs for it"
            ops_now = {**table.ops, op: verdicts} if verdicts else table.ops
            table = attrs.evolve(table, ops=ops_now, unprobed=unprobed)
            yield table

    def close(self) -> None:
        if self._child is not None:
            self._child.close()

    def _verdict(self, op: str, combination: Combination) -> Verdict | None:
        self._started()  # If the child fails to start, that must not count as the op's crash.
        try:
            verdict = self._ask({"op": op, "dtypes": dict(combination)})["verdict"]
        except ChildDiedError:
            return Verdict.CRASHES
        return None if verdict is None else Verdict(verdict)

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        return self._started().ask(request, timeout=self._timeout)[0]

    def _started(self) -> Child:
        if self._child is None or not self._child.is_alive:
            self._child = Child(self._command, shares_modules=True)
            self._child.ask({}, timeout=max(self._timeout, DEFAULT_TIMEOUT))
        return self._child
