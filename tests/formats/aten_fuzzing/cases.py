"""Small graphs that are written by hand or mutated, and the leaves that hold them."""

import attrs
import numpy as np

from fedra.formats.aten import graphs
from fedra.formats.aten.graphs import Captured, Graph, Node, Reference
from fedra.formats.effects import ATEN_FORMAT
from fedra.ir.leaf import Leaf
from fedra.types import FunctionType, StructType, TensorType


@attrs.frozen
class Made:
    """An argument that is an output of another call, such as a view or a pullback."""

    call: "Call"
    output: int = 0


@attrs.frozen(eq=False)
class Call:
    """A call of one op. Each NumPy array among its arguments becomes an input of the graph."""

    op: str
    arguments: tuple
    keywords: dict = attrs.field(factory=dict)
    outputs: int = 1
    unused: frozenset = frozenset()

    def __repr__(self):
        named = [f"{name}={_shown(x)}" for name, x in self.keywords.items()]
        return f"{self.op}({', '.join([*map(_shown, self.arguments), *named])})/{self.outputs}"

    def as_graph(self):
        """The graph, and the arrays for its inputs."""
        arrays, nodes = list(self._arrays()), []
        numbers = iter(range(len(arrays)))

        def written(argument):
            if isinstance(argument, np.ndarray):
                return Reference(next(numbers))
            if isinstance(argument, Made):
                return Reference(add(argument.call) + argument.output)
            return tuple(map(written, argument)) if isinstance(argument, tuple) else argument

        def add(call):
            arguments = written(call.arguments)
            keywords = {name: written(x) for name, x in call.keywords.items()}
            first = len(arrays) + sum(node.outputs for node in nodes)
            nodes.append(Node(call.op, arguments, keywords, call.outputs))
            return first

        first = add(self)
        results = [Reference(first + at) for at in range(self.outputs) if at not in self.unused]
        return Graph(len(arrays), [], nodes, results), arrays

    def _arrays(self):
        def within(argument):
            if isinstance(argument, np.ndarray):
                yield argument
            elif isinstance(argument, Made):
                yield from argument.call._arrays()
            elif isinstance(argument, tuple):
                for part in argument:
                    yield from within(part)

        return within((self.arguments, tuple(self.keywords.values())))


def call(op, *arguments, outputs=1, **keywords):
    return Call(op, arguments, keywords, outputs)


def made(op, *arguments, **keywords):
    return Made(call(op, *arguments, **keywords))


def leaf_of(graph, arrays, result_dtypes=None):
    """A leaf that takes the arrays, with results of any shape, which are float32 by default."""
    parameter = StructType([TensorType(x.dtype, x.shape) for x in arrays]) if arrays else None
    dtypes = result_dtypes or ["float32"] * len(graph.results)
    result = StructType([TensorType(dtype, None) for dtype in dtypes])
    return Leaf("case", FunctionType(parameter, result), ATEN_FORMAT, graphs.write(Captured(graph)))


def _shown(argument):
    if isinstance(argument, np.ndarray):
        return str(TensorType(argument.dtype, argument.shape))
    if isinstance(argument, Made):
        return f"{argument.call}[{argument.output}]"
    if isinstance(argument, tuple):
        return f"[{', '.join(map(_shown, argument))}]"
    return argument.name if isinstance(argument, np.dtype) else f"{argument!r:.30}"
