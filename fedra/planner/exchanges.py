"""The nodes of a lowered program that involve the clients, as both driver and worker plan them.

`AtClients` is work that each client does alone. At a `Fold`, a `Fetch` or a `Scatter`, the clients
and the server communicate.
"""

from typing import Literal

import attrs

from fedra.planner.steps import Block, Slot, Slots, Step
from fedra.types import FederatedType

Combiner = Literal["sum", "min", "max"]


@attrs.frozen(eq=False)
class AtClients:
    """A step that each client takes. A bare `Step` is taken once, by the server."""

    step: Step

    @property
    def inputs(self) -> Slots:
        return self.step.inputs

    @property
    def outputs(self) -> Slots:
        return self.step.outputs


@attrs.frozen
class Addend:
    """A note that each client adds `value`, times any `weight`, to slot `lane` of a fold's state.

    It lets a backend do that sum in a faster way of its own.
    """

    lane: int
    value: Slot
    weight: Slot | None


@attrs.frozen(eq=False)
class Fold:
    """An aggregation over the clients. It gives a merged state, which later steps finish.

    Attributes:
        operator: The operator that it comes from.
        start: Gives the state of a shard with no clients.
        accumulate: Takes a state, reads one client's slots, and gives the next state.
        merge: Takes two states and gives one.
        outputs: The slots that the merged state goes into.
        combiner: What `merge` does to each slot, if it does the same simple thing to all.
        addends: The slots of the state that are plain float sums.
    """

    operator: str
    start: Block
    accumulate: Block
    merge: Block
    outputs: Slots
    combiner: Combiner | None = None
    addends: tuple[Addend, ...] = ()

    @property
    def is_secure(self) -> bool:
        return self.operator.startswith("federated_secure_sum")

    @property
    def inputs(self) -> Slots:
        return self.start.free + self.accumulate.free + self.merge.free


@attrs.frozen(eq=False)
class Fetch:
    """A transfer of each client's own values to the driver. The one output holds them all."""

    inputs: Slots
    outputs: Slots


@attrs.frozen(eq=False)
class Bundle:
    """A group of slots that each client has, and that travel as one `{T}@CLIENTS` value.

    Attributes:
        kept_by: The index of the stage that leaves it at the clients, if one does.
    """

    type: FederatedType
    slots: Slots
    kept_by: int | None = None


@attrs.frozen(eq=False)
class Scatter:
    """The reply of a `federated_select`: each client gets the results of `lookup` for its keys."""

    keys: Slot
    lookup: Block
    bundle: Bundle

    @property
    def inputs(self) -> Slots:
        return (self.keys, *self.lookup.free)

    @property
    def outputs(self) -> Slots:
        return self.bundle.slots


Node = Step | AtClients | Fold | Fetch | Scatter
