"""The result of running a stage, or one shard of it, on a driver or a worker."""

from collections.abc import Sequence
from typing import NamedTuple

from fedra.values.columns import Atom, Records

_NO_RECORDS = Records(0, ())


class Outcome(NamedTuple):
    """The results of one run, and the facts about it that go into a report.

    Attributes:
        atoms: The results of a server stage, or the partial aggregates of a client stage.
        records: For a client stage, each client's outputs.
        fallbacks: A line about each backend that was chosen and then failed.
        is_quick: Whether the next run is sure to take only a moment for each client.
    """

    atoms: Sequence[Atom]
    graph_calls: int
    records: Records = _NO_RECORDS
    is_fused: bool = False
    backends: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()
    is_quick: bool = False
