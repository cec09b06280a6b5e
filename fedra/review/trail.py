"""The state of one pass through a program: what it has noted, and how much work it may still do."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs

from fedra.review import rules, wording
from fedra.review.flows import ROWS, Flow, Shape, Trait, count_of, either, mixed, sequence

# Calls and nested loops let a small file stand for any number of ops. Past this many operands and
# results, a pass assumes that all depends on all, so that its time is linear in the file's size.
_MOST_WORK = 600_000

Body = Callable[[Sequence[Flow]], Sequence[Flow]]


class TooMuchWorkError(Exception):
    """A pass has used up the work that it may do."""


@attrs.frozen
class Layer:
    """One layer of a model, and the shape of its weights if it has any."""

    kind: str
    shape: Shape | None = None


@attrs.define
class Trail:
    """One pass through a program.

    Attributes:
        checked: All that decides whether the program's own checks fail.
        unfollowed: What the rows could not be followed through, in the order found.
        layers: The layers in the order of their first use, by their weights or their ops.
        graphs: The leaves that have been read, by digest.
    """

    checked: Flow = attrs.Factory(Flow)
    unfollowed: dict[str, None] = attrs.Factory(dict)
    layers: dict[Hashable, Layer] = attrs.Factory(dict)
    graphs: dict[str, Any] = attrs.Factory(dict)
    _layer_inputs: set[Hashable] = attrs.Factory(set)
    _work_done: int = 0

    def spend(self, work: int) -> None:
        self._work_done += work
        if self._work_done > _MOST_WORK:
            raise TooMuchWorkError

    def apply(
        self, op: str, operands: Sequence[Flow], rule: Callable[[], Flow | list[Flow]]
    ) -> list[Flow]:
        """The results of an op by its rule, which may give one flow for all of them."""
        self.spend(1 + len(operands))
        try:
            found = rule()
        except rules.MISFITS:
            found = rules.unfollowed(*operands)
        results = found if isinstance(found, list) else [found]
        is_lost = any(Trait.UNFOLLOWED in x.traits for x in results)
        if is_lost and not any(Trait.UNFOLLOWED in x.traits for x in operands):
            self.unfollowed[f"the operation {wording.quoted(op)}"] = None
        return results or [mixed(*operands)]

    def give_up(self, what: str, operands: Sequence[Flow]) -> Flow:
        """The result of a whole part of the program that cannot be looked into."""
        result = rules.unfollowed(*operands)
        if any(x.is_by_row for x in operands):
            self.unfollowed[what] = None
        return result

    def check(self, *conditions: Flow) -> None:
        self.checked = mixed(self.checked, *conditions)

    def note_weights(self, kind: str, x: Flow, weights: Flow) -> None:
        """Notes a layer. The same weights come again in its gradient, and so does its input."""
        is_weights = weights.weight is not None and weights.weight not in self._layer_inputs
        if is_weights and count_of(weights.shape) and not weights.is_by_row:
            self.layers.setdefault(weights.weight, Layer(kind, weights.shape))
            if x.weight not in self.layers:
                self._layer_inputs.add(x.weight)

    def note_layer(self, kind: str, op: Hashable) -> None:
        """Notes a layer that has no weights to speak of, unless the leaf is no model so far."""
        if self.layers:
            self.layers.setdefault(op, Layer(kind))

    def forget_layers(self) -> None:
        self.layers, self._layer_inputs = {}, set()

    def repeat(self, body: Body, state: Sequence[Flow]) -> list[Flow]:
        """The state of a loop after any number of turns."""
        state = list(state)
        while True:
            self.spend(1 + len(state))
            following = [either(*pair) for pair in zip(state, body(state), strict=True)]
            if following == state:
                return state
            state = following

    def map(self, body: Body, rows: Flow) -> Flow:
        return sequence(body(rows.elements or ()), _length_of(rows))

    def reduce(self, body: Body, rows: Flow, initial: Sequence[Flow]) -> list[Flow]:
        """The state after a sequence. The body takes the state and then an element."""
        elements = rows.elements or ()

        def turn(state: Sequence[Flow]) -> Sequence[Flow]:
            return body([*state, *elements])

        state = self.repeat(turn, [x.having(Trait.CARRIED) for x in initial])
        if any(Trait.ONE_ROW in x.traits for x in elements):
            # A number that is carried from row to row, and takes nothing from them, counts them.
            counting = [
                x.having(Trait.POSITION, x.shape == () and Trait.DATA not in x.traits)
                for x in state
            ]
            state = self.repeat(turn, counting)
        length, results = _length_of(rows), []
        for first, last in zip(initial, state, strict=True):
            result = mixed(last, length, shape=last.shape)._replace(elements=last.elements)
            if Trait.ONE_ROW in last.traits and Trait.ONE_ROW not in first.traits:
                result = result.having(Trait.PICKED)
            ended = (Trait.CARRIED | Trait.ONE_ROW | Trait.POSITION) & ~first.traits
            results.append(result.without(ended))
        return results


def _length_of(rows: Flow) -> Flow:
    return rules.sizes_of(rows.shaped([ROWS]))
