"""The view of a model that the compiler's stages work on, in any framework. It is on the driver.

A tensor is named by its node and its position among that node's outputs, as in `net/Relu:0`.
"""

import abc
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, Self

import attrs
import numpy as np

from fedra.compiler.config import Config
from fedra.compiler.quantization.schemes import Grid
from fedra.formats.tensorflow.nodes import Node
from fedra.graph.filters import Filter
from fedra.language.computation import Computation
from fedra.types import Type

BATCH_SIZE = 64
# Folding may make a tensor of this many elements out of smaller ones, but none larger.
SMALL_CONSTANT = 1024


class Role(enum.Flag):
    """What an op that is not a matrix product or convolution means for quantization."""

    NONE = 0
    JOIN = enum.auto()  # It counts as a layer, if all its float inputs are quantized already.
    BIAS = enum.auto()  # With a constant operand, it is part of the product before it.
    RELU = enum.auto()  # It is part of the layer before it.
    SAME_GRID = enum.auto()  # Its output uses the grid of its first input.
    RESHAPE = enum.auto()  # It also keeps every value.
    AVERAGE = enum.auto()  # Its output must be rounded to that grid again.
    SHAPE = enum.auto()  # It reads only the shape of its input.
    PROBABILITY = enum.auto()  # Its output is from 0 to 1.
    TANH = enum.auto()  # Its output is from -1 to 1.


@attrs.frozen(eq=False)
class Weights:
    """New values for a node's constant input. They have scales if they are quantized."""

    node: Node
    position: int
    values: np.ndarray
    scales: np.ndarray | None = None


@attrs.frozen
class Place:
    """A tensor to round to a grid, and the nodes that are to read the rounded one."""

    tensor: str
    grid: Grid
    readers: Sequence[Node]


class ModelGraph(abc.ABC):
    """An immutable graph of a model's ops.

    Attributes:
        nodes: The nodes by name, in execution order.
        inputs: The tensor for each atom of the parameter.
        outputs: The same for the result. Each is of a node that only passes its input on.
    """

    name: str
    parameter: Type | None
    nodes: Mapping[str, Node]
    inputs: Sequence[str]
    outputs: Sequence[str]

    @abc.abstractmethod
    def readers(self, tensor: str) -> list[Node]: ...

    @abc.abstractmethod
    def dtype_of(self, tensor: str) -> str: ...

    @abc.abstractmethod
    def role_of(self, node: Node) -> Role: ...

    @abc.abstractmethod
    def factors_of(self, node: Node) -> tuple[int, ...]:
        """The positions of the inputs that a node multiplies. Only a float32 product has any."""

    @abc.abstractmethod
    def output_axes(self, node: Node, position: int, rank: int) -> tuple[int, ...]:
        """The axes of the constant input at a position that the product does not sum over."""

    @abc.abstractmethod
    def constant_tensors(self) -> Set[str]:
        """The tensors that do not depend on the model's inputs."""

    @abc.abstractmethod
    def values_of(self, tensors: Iterable[str]) -> Mapping[str, np.ndarray]:
        """The values of some constant tensors."""

    @abc.abstractmethod
    def prepared(self, config: Config) -> Self:
        """The graph after the work that needs no data: users' transforms, and cleanup."""

    @abc.abstractmethod
    def simulated(
        self, weights: Sequence[Weights], places: Sequence[Place]
    ) -> tuple[Self, dict[str, str]]:
        """The graph that rounds in float arithmetic, and what stands for each rounded tensor."""

    @abc.abstractmethod
    def folded(self, leave_alone: Filter) -> Self:
        """The graph with constant tensors precomputed, except those that would grow much."""

    @abc.abstractmethod
    def computation(self) -> Computation:
        """A computation of the model's own type that runs this graph."""

    @abc.abstractmethod
    def probe(self, tensors: Sequence[str]) -> Computation:
        """A computation that takes the model's input, and returns a tuple of these tensors."""

    def as_step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Makes the step of a loop over batches, from code that calls probes and array leaves."""
        return function

    @property
    def batch_size(self) -> int:
        """How many rows to measure at a time."""
        return BATCH_SIZE
