"""Stages: the parts of a plan, each a function that one executor can run.

A server stage runs on the driver. A client stage runs wherever the clients are, which is on the
workers or, in a local runtime, on the driver too.
"""

from __future__ import annotations

import attrs

from fedra.attributes import cached_property
from fedra.formats.effects import effects_of
from fedra.ir.leaf import Effect, Leaf
from fedra.ir.operators import FLOAT32_SUM
from fedra.ir.program import Function
from fedra.planner.exchanges import Bundle, Fetch, Fold
from fedra.planner.steps import Block, Loop, Slot, Slots, leaves_in, types_of
from fedra.types import CLIENTS, FederatedType, FunctionType, StructType, TensorType, dtypes
from fedra.types.relations import least_bytes
from fedra.values.digests import digest_of


def struct_of(slots: Slots) -> StructType:
    return StructType(types_of(slots))


def bundle_of(slots: Slots) -> Bundle:
    return Bundle(FederatedType(struct_of(slots), CLIENTS), slots)


@attrs.frozen(eq=False, slots=False, repr=False)
class Stage:
    """Stage number `index` of the plan for `function`. From those two, a worker can rebuild it."""

    function: Function
    index: int

    @property
    def blocks(self) -> tuple[Block, ...]:
        raise NotImplementedError

    @property
    def type_signature(self) -> FunctionType:
        raise NotImplementedError

    @cached_property
    def digest(self) -> str:
        return digest_of("stage", self.function.digest, str(self.index))

    @cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        return leaves_in(*self.blocks)

    @cached_property
    def effects(self) -> Effect:
        return effects_of(*self.leaves)

    def __repr__(self) -> str:
        return f"<stage {self.index} of {self.function.name}: {self.type_signature}>"


@attrs.frozen(eq=False, slots=False, repr=False)
class ServerStage(Stage):
    """A stage that runs once, and not for each client. Its block has no free slots."""

    block: Block

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.block,)

    @cached_property
    def type_signature(self) -> FunctionType:
        return FunctionType(struct_of(self.block.parameters), struct_of(self.block.results))


@attrs.frozen(eq=False, slots=False, repr=False)
class ClientStage(Stage):
    """A stage with all that a shard of clients does between two exchanges with the server.

    It takes the shared values and then the bundles. It gives the shard's client count and partial
    aggregates, a bundle for later stages if they need one, and a bundle for each fetch.

    Attributes:
        shared: The values that are the same for all clients, such as a broadcast model.
        bundles: The values that differ between clients.
        start: Gives the first state of all the folds.
        step: Takes a state and reads one client. Gives the next state, then the client's kept
            slots, then its fetched ones.
        merge: Takes two states and then `merge_shared`, and gives one state.
        kept: The values that stay at the clients for later stages.
        has_piles: Whether each tensor that grows in a loop is a factor of one client's weight.
            That is so only in a stage that `lockstep` has rewritten.
    """

    shared: Slots
    bundles: tuple[Bundle, ...]
    start: Block
    step: Block
    merge: ServerStage
    merge_shared: Slots
    folds: tuple[Fold, ...]
    fetches: tuple[Fetch, ...]
    kept: Bundle
    has_piles: bool = False

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.start, self.step, self.merge.block)

    @cached_property
    def state(self) -> Slots:
        """The slots that the merged state goes into."""
        return tuple(slot for fold in self.folds for slot in fold.outputs)

    @property
    def combiners(self) -> list[str | None]:
        """For each slot of the state, the name of the reduction that merges it, if there is one."""
        return [fold.combiner for fold in self.folds for _ in fold.outputs]

    @property
    def is_large(self) -> bool:
        """Whether it takes or gives a megabyte or more, apart from the clients' own values."""
        return self.shared_bytes + self.state_bytes >= 2**20

    @cached_property
    def shared_bytes(self) -> int:
        """A lower bound on the size of the shared values."""
        return least_bytes(struct_of(self.shared))

    @cached_property
    def state_bytes(self) -> int:
        """A lower bound on the size of a shard's partial aggregates."""
        return least_bytes(struct_of(self.state))

    @cached_property
    def sums_in_float32(self) -> bool:
        return any(fold.operator == FLOAT32_SUM for fold in self.folds)

    @cached_property
    def secure_lanes(self) -> tuple[int, ...]:
        """The positions of secure sums among the partial aggregates. The client count is at 0."""
        are_secure = (fold.is_secure for fold in self.folds for _ in fold.outputs)
        return tuple(lane for lane, is_secure in enumerate(are_secure, 1) if is_secure)

    @cached_property
    def inputs(self) -> Slots:
        """What each client has beforehand: the slots of all the bundles."""
        return tuple(slot for bundle in self.bundles for slot in bundle.slots)

    @cached_property
    def outputs(self) -> Slots:
        """What each client has afterwards: the kept slots, then the fetched ones."""
        return self.step.results[len(self.state) :]

    @cached_property
    def trained(self) -> list[TensorType]:
        """The types of the floating tensors that its loops carry, unless they start constant."""
        varying, carried = {*self.shared, *self.inputs}, []
        for step in self.step.steps:
            if isinstance(step, Loop):
                carried += [slot.type for slot in step.initial or () if slot in varying]
            if not varying.isdisjoint(step.inputs):
                varying.update(step.outputs)
        return [x for x in carried if isinstance(x, TensorType) and dtypes.is_floating(x.dtype)]

    @cached_property
    def results(self) -> tuple[Bundle, ...]:
        """The `outputs`, grouped into the bundles that the stage gives."""
        kept = (self.kept,) if self.kept.slots else ()
        return (*kept, *(bundle_of(fetch.inputs) for fetch in self.fetches))

    @cached_property
    def type_signature(self) -> FunctionType:
        parameter = StructType([*types_of(self.shared), *(bundle.type for bundle in self.bundles)])
        partial = StructType(["int64", *types_of(self.state)])
        return FunctionType(parameter, StructType([partial, *(b.type for b in self.results)]))


@attrs.frozen(eq=False)
class SelectStage:
    """The server's part of a `federated_select`.

    Attributes:
        lookup: Takes a sequence of distinct keys and then shared values, and gives a sequence.
    """

    keys: Slot
    lookup: ServerStage
    bundle: Bundle
