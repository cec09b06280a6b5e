"""Plays the tape of a loop's body for each element of a sequence, on a driver or a worker."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from fedra.attributes import cached_property
from fedra.backends.eager.engine import Engine, Run
from fedra.backends.eager.sequences import Span
from fedra.backends.eager.tape import Play, Tape

# Python takes a quarter of a small step's time, so an engine's shortcut gets this many in one call.
_MOST_STEPS_AT_ONCE = 6
# With more calls in a step, the shortcut would take longer to prepare than it saves.
_MOST_CALLS = 128


def mapped(body: Tape, run: Run, sequence: Iterable[Any], *around: Any) -> list[Sequence[Any]]:
    play, elements = body.player(), []
    for element in sequence:
        run.cancellation.check()
        elements.append(play([*element, *around]))
    return elements


class Reduction:
    """A loop that carries a state. Its body takes that, an element, and the values around it.

    Args:
        width: The number of tensors in the state.
        element_width: The number of atoms in an element.
    """

    def __init__(self, engine: Engine, body: Tape, width: int, element_width: int) -> None:
        self._engine, self._body = engine, body
        self._width, self._element_width = width, element_width
        self._fresh = body.fresh()
        self._takes_stacks = engine.shortcut is not None and body.is_flat(_MOST_CALLS)

    def __call__(self, run: Run, sequence: Any, *rest: Any) -> Sequence[Any]:
        state: Sequence[Any] = rest[: self._width]
        around, donated = rest[self._width :], frozenset[int]()
        if not sequence:  # The caller may write over the results that the body would have made.
            return [self._engine.copy(x) if at in self._fresh else x for at, x in enumerate(state)]
        if self._takes_stacks and isinstance(sequence, Span):
            pieces = sequence.in_stacks(_MOST_STEPS_AT_ONCE)
        else:
            pieces = ((False, element) for element in sequence)
        for is_stack, atoms in pieces:
            run.cancellation.check()
            play = self._stack_players[donated] if is_stack else self._body.player(donated)
            state, donated = play([*state, *atoms, *around]), self._fresh
        return state

    @cached_property
    def _stack_players(self) -> dict[frozenset[int], Play]:
        """Like the body's own players, but each takes a stack of elements in the place of one."""
        assert self._engine.shortcut is not None
        piles = {at for at, x in enumerate(self._body.inputs) if x.is_pile}
        firsts = {x: self._body.plain_player(x) for x in (frozenset[int](), self._fresh)}
        return {
            donated: self._engine.shortcut(
                functools.partial(self._play_stack, first, firsts[self._fresh]), piles
            )
            for donated, first in firsts.items()
        }

    def _play_stack(self, first: Play, later: Play, arguments: Sequence[Any]) -> Sequence[Any]:
        end = self._width + self._element_width
        state, stacks, around = (
            arguments[: self._width],
            arguments[self._width : end],
            arguments[end:],
        )
        for at in range(stacks[0].shape[0]):
            state = (later if at else first)([*state, *(x[at] for x in stacks), *around])
        return state
