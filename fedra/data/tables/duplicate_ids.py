"""Gives distinct ids to clients at different sites that are named after files with the same name.

A file with no client column is one client, which a worker without a name calls by the file's stem.
Only the driver can see that two sites have the same id, such as `data`. It works out `aliases`, and
asks the second site for the dataset under one. That worker's `ServedTables` then calls the client
`data/2`. All other ids stay as they are, and so does the key of each client's state.
"""

import collections
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import attrs
import numpy as np

from fedra.data.tables.table import Table
from fedra.values.digests import digest_of

# An alias is NAME=2 and its client's id is STEM/2, since no dataset's name has = and no stem has /.
_ALIAS = re.compile(r"([^=]+)=([1-9][0-9]{0,5})")
_NUMBERED_ID = re.compile(rb"([^/]+)/[0-9]+")
_ALIASES_KEPT = 8


class ServedTables(Mapping[str, Table]):
    """A worker's datasets, by name or by alias.

    Args:
        whole_files: The names of those that are one client, for lack of a client column.
        real_ids: The clients' ids by their pseudonyms.
        row_hashes: For each dataset, gives a number by which to know each row again.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        whole_files: Collection[str] = (),
        real_ids: Mapping[bytes, bytes | np.integer] | None = None,
        row_hashes: Mapping[str, Callable[[], np.ndarray]] | None = None,
    ) -> None:
        self._tables, self._real_ids, self._row_hashes = tables, real_ids or {}, row_hashes or {}
        self._lone_ids: dict[str, bytes] = {name: tables[name].ids[0] for name in whole_files}
        self._numbered = functools.lru_cache(_ALIASES_KEPT)(self._with_number)

    @property
    def lone_clients(self) -> dict[str, str]:
        """For each dataset that is one client, the digest of that client's id."""
        return {name: digest_of(id_) for name, id_ in self._lone_ids.items()}

    def own_id(self, id_: bytes | np.integer) -> bytes | np.integer:
        """The id that a client has at its site, with no pseudonym and no number."""
        if not isinstance(id_, bytes):
            return id_
        match = _NUMBERED_ID.fullmatch(id_)
        is_numbered = match and match[1] in self._lone_ids.values()
        return match[1] if match and is_numbered else self._real_ids.get(id_, id_)

    def row_hashes(self, name: str) -> np.ndarray:
        return self._row_hashes[dataset_of(name)]()

    def __getitem__(self, name: str) -> Table:
        alias = _ALIAS.fullmatch(name)
        if alias and alias[1] in self._lone_ids:
            return self._numbered(alias[1], alias[2])
        return self._tables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def _with_number(self, name: str, number: str) -> Table:
        ids = np.array([self._lone_ids[name] + b"/" + number.encode()], object)
        return attrs.evolve(self._tables[name], ids=ids)


def dataset_of(name: str) -> str:
    """The dataset that a name or an alias stands for."""
    alias = _ALIAS.fullmatch(name)
    return alias[1] if alias else name


def aliases(workers: Sequence[tuple[str, Mapping[str, str]]]) -> list[dict[str, str]]:
    """The aliases to ask each worker for, by dataset. A worker is its name and its `lone_clients`.

    A shared id stays with the worker that has it as its own name, or else with the first one.
    """
    found: list[dict[str, str]] = [{} for _ in workers]
    holders: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
    for index, (_, lone_clients) in enumerate(workers):
        for client in lone_clients.items():
            holders[client].append(index)
    for (dataset, digest), indices in holders.items():
        if len(indices) > 1:
            _, *others = sorted(indices, key=lambda index: digest_of(workers[index][0]) != digest)
            for number, index in enumerate(others, 2):
                found[index][dataset] = f"{dataset}={number}"
    return found
