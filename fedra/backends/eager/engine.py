"""What an array library must offer for tapes to be played with it, on a driver or a worker."""

import abc
import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs
import numpy as np

from fedra.arrays.graph import Node
from fedra.backends.eager.tape import Register, Shortcut, Tape
from fedra.backends.protocol import Cancellation
from fedra.errors import ExecutionError
from fedra.ir.leaf import Leaf


@attrs.define(eq=False)
class Run:
    """One call of an executable.

    Attributes:
        puts_off_checks: Whether checks are looked at only when the run is over.
        is_recorded: Whether its kernels are recorded, to be called again on a CPU.
        passed: If checks are put off, a tensor that says whether all have held so far, or None.
    """

    cancellation: Cancellation
    puts_off_checks: bool = False
    is_recorded: bool = False
    passed: Any = None

    def put_off(self, passed: Any, message: str, error: type[ExecutionError]) -> None:
        self.passed = passed if self.passed is None else self.passed & passed


class Engine(abc.ABC):
    """An array library on one device.

    Attributes:
        overwriting: The primitives whose functions take an operand as their `out`.
        shortcut: How to make a stretch of a tape quicker to play, if there is a way.
        add_step: How to add `weight - rate * gradient` to a tape as one call, if there is a way.
        sums_quickly: Whether a loop over clients first tries what `quick_sums` describes.
        cuts_in_numpy: Whether it is quicker to cut a batch from its table and then to place it,
            than to cut it from the placed table.
    """

    overwriting: Collection[str]
    shortcut: Shortcut | None = None
    add_step: Callable[[Tape, Register, Register, Register], Register] | None = None
    sums_quickly = False
    cuts_in_numpy = False

    @abc.abstractmethod
    def function_of(self, node: Node) -> Callable[..., Any]:
        """The function from the operands of a node to its value."""

    def steady_function_of(self, node: Node) -> Callable[..., Any]:
        """Like `function_of`, but its choice of kernels does not depend on the operands' sizes.

        A shortcut calls the same kernels for a pile of any length, and must give the same bits.
        """
        return self.function_of(node)

    @abc.abstractmethod
    def place(self, array: Any) -> Any:
        """An argument or a constant, as a tensor on the device. It is never written to."""

    @abc.abstractmethod
    def fetch(self, tensor: Any) -> np.ndarray:
        """A tensor as a NumPy array, which may share its memory."""

    @abc.abstractmethod
    def take(self, data: Any, rows: Any) -> Any:
        """The rows of a table at some positions, which are a tensor or a NumPy array."""

    @abc.abstractmethod
    def copy(self, tensor: Any) -> Any: ...

    @abc.abstractmethod
    def running(self, run: Run) -> contextlib.AbstractContextManager[None]:
        """A block to play tapes in. It turns the library's errors into Fedra's."""

    def result(self, tensor: Any, is_fresh: bool) -> Any:
        """A tensor as the result of a stage. A caller may write to it only if it is fresh."""
        array = self.fetch(tensor)
        if not is_fresh:
            array = array.view()
            array.flags.writeable = False
        return array

    def has_room_for(self, table: np.ndarray) -> bool:
        """Whether to place a whole table of the clients' rows, or only those that a shard needs."""
        return True

    def check(self, error: type[ExecutionError], message: str, run: Run, condition: Any) -> None:
        if not condition.all():
            raise error(message)

    def add_leaf(
        self, tape: Tape, run: Register, leaf: Leaf, arguments: Sequence[Register]
    ) -> list[Register]:
        """Adds the ops of a leaf in the library's own format."""
        raise NotImplementedError

    def add_native(self, tape: Tape, run: Register, node: Node, operands: list[Register]) -> Any:
        """Adds an op of an opened leaf. Returns a register, or a tuple for several results."""
        raise NotImplementedError
