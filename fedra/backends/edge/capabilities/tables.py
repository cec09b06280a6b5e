"""Reads and writes capability tables, on a driver or a worker.

In a table's YAML form, the combinations of dtypes are folded into constraints. For example, `{SrcT:
T0, DstT: T1}` stands for every pair of a dtype of the alias T0 and one of the alias T1.
"""

import collections
import enum
import functools
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from fedra.errors import FormatError
from fedra.formats.operations import Operation
from fedra.serialization import documents
from fedra.types.dtypes import NAMES

FORMAT = "fedra.capabilities/1"

Combination = tuple[tuple[str, str], ...]
Constraint = dict[str, tuple[str, ...]]


class Verdict(enum.StrEnum):
    """The outcome of running one op with one combination of dtypes."""

    WORKS = "works"
    FAILS = "fails"
    WRONG = "wrong"
    CRASHES = "crashes"


_REASONS = {
    Verdict.FAILS: "op {op} has no {dtypes} on {backend}",
    Verdict.WRONG: "op {op} gives wrong results for {dtypes} on {backend}",
    Verdict.CRASHES: "op {op} crashes for {dtypes} on {backend}",
}


@attrs.frozen
class Table:
    """A record of what happened when each op was run with each combination of dtypes.

    Attributes:
        versions: The versions of the libraries that were probed.
        unprobed: The ops that were asked for but not run, each with the reason.
        blocked: The ops that are never probed, and that the backend is never given.
    """

    backend: str
    versions: Mapping[str, str] = attrs.field(factory=dict)
    ops: Mapping[str, Mapping[Combination, Verdict]] = attrs.field(factory=dict)
    unprobed: Mapping[str, str] = attrs.field(factory=dict)
    blocked: frozenset[str] = frozenset()

    def why_not(self, operation: Operation) -> str | None:
        """The reason not to run an operation, or None if it works or the table does not list it."""
        if operation.op in self.blocked:
            return f"op {operation.op} is blocked on {self.backend}"
        for combination, verdict in self.ops.get(operation.op, {}).items():
            if verdict is not Verdict.WORKS and set(combination) <= set(operation.dtypes):
                named = [
                    dtype if len(combination) == 1 else f"{key}={dtype}"
                    for key, dtype in combination
                ]
                facts = {"op": operation.op, "dtypes": ", ".join(named), "backend": self.backend}
                return _REASONS[verdict].format(**facts)
        return None


@functools.cache
def shipped(backend: str) -> Table:
    path = Path(__file__).with_name(f"{backend}.yaml")
    return read(path, backend) if path.is_file() else Table(backend)


def read(path: Path, backend: str) -> Table:
    return _read(path, backend, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=16)
def _read(path: Path, backend: str, modified: int) -> Table:
    table = documents.read(path, FORMAT, "capability table", _from_document)
    if table.backend != backend:
        raise FormatError(f"The table {path} is for {table.backend}, not for {backend}.")
    return table


def dumps(table: Table) -> str:
    import yaml

    aliases: dict[tuple[str, ...], str] = {}

    def named(dtypes: tuple[str, ...]) -> str:
        return dtypes[0] if len(dtypes) == 1 else aliases.setdefault(dtypes, f"T{len(aliases)}")

    ops = {
        op: {
            verdict.value: [{key: named(dtypes) for key, dtypes in each.items()} for each in folded]
            for verdict in Verdict
            if (folded := fold(c for c, found in verdicts.items() if found is verdict))
        }
        for op, verdicts in sorted(table.ops.items())
    }
    document = {
        "format": FORMAT,
        "backend": table.backend,
        "versions": dict(table.versions),
        "blocked": sorted(table.blocked),
        "unprobed": dict(sorted(table.unprobed.items())),
        "aliases": {name: list(dtypes) for dtypes, name in aliases.items()},
    }
    lines = [
        yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=100),
        "ops:\n",
    ]
    for op, verdicts in ops.items():
        line = yaml.safe_dump({op: verdicts}, sort_keys=False, default_flow_style=True, width=10**6)
        lines.append(f"  {line.strip()[1:-1]}\n")
    return "".join(lines)


def fold(combinations: Iterable[Combination]) -> list[Constraint]:
    """Constraints that stand for exactly these combinations."""
    rank = NAMES.index
    ordered = sorted(combinations, key=lambda pairs: [rank(dtype) for _, dtype in pairs])
    constraints: list[Constraint] = [{key: (dtype,) for key, dtype in pairs} for pairs in ordered]
    for key in sorted({key for constraint in constraints for key in constraint}):
        groups = collections.defaultdict(list)
        for constraint in constraints:
            others = tuple((k, () if k == key else v) for k, v in constraint.items())
            groups[others].append(constraint)
        # The constraints that differ only in this key become one.
        constraints = []
        for group in groups.values():
            merged = dict(group[0])
            if key in merged:
                merged[key] = tuple(dtype for member in group for dtype in member[key])
            constraints.append(merged)
    return constraints


def _from_document(document: dict[str, Any]) -> Table:
    kinds = {"backend": str, "blocked": list}
    kinds |= dict.fromkeys(["versions", "unprobed", "aliases", "ops"], dict)
    if unknown := [key for key in document if key not in kinds]:
        raise ValueError(f"{unknown[0]!r} is not one of its keys, which are {', '.join(kinds)}.")
    parts = {key: _as(kind, document.get(key), key) for key, kind in kinds.items()}
    aliases = {name: _as(list, dtypes, name) for name, dtypes in parts["aliases"].items()}
    ops = {
        str(op): {
            combination: _verdict(verdict, op)
            for verdict, constraints in _as(dict, verdicts, op).items()
            for constraint in _as(list, constraints, f"{verdict} of {op}")
            for combination in _unfold(_as(dict, constraint, f"a constraint of {op}"), aliases, op)
        }
        for op, verdicts in parts["ops"].items()
    }
    versions = {str(name): str(version) for name, version in parts["versions"].items()}
    blocked = frozenset(map(str, parts["blocked"]))
    return Table(parts["backend"], versions, ops, parts["unprobed"], blocked)


def _as(kind: type, value: Any, what: str) -> Any:
    """A part of the document, which must be of this kind. A missing part counts as empty."""
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"{what} should be a {kind.__name__}, not {value!r:.60}.")
    return kind() if value is None else value


def _verdict(name: Any, op: str) -> Verdict:
    if name not in list(Verdict):
        raise ValueError(f"{op} has {name!r}, which is not one of {', '.join(Verdict)}.")
    return Verdict(name)


def _unfold(
    constraint: dict[str, Any], aliases: dict[str, list[str]], op: str
) -> list[Combination]:
    choices = []
    for key, name in sorted((str(key), str(name)) for key, name in constraint.items()):
        dtypes = list(map(str, aliases.get(name, [name])))
        if unknown := [dtype for dtype in dtypes if dtype not in NAMES]:
            raise ValueError(f"{op} has {unknown[0]!r}, which is neither a dtype nor an alias.")
        choices.append([(key, dtype) for dtype in dtypes])
    return list(itertools.product(*choices))
