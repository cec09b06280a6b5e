"""Cuts the nodes between some tensors out of a graph as a new leaf, on a driver or worker."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from fedra import ordering
from fedra.errors import TypeCheckError
from fedra.formats.tensorflow import graph_defs, op_definitions, protos
from fedra.formats.tensorflow.graph_defs import EFFECTS, INPUT, OUTPUT
from fedra.formats.tensorflow.nodes import Node, node_of, renamed, unused_name
from fedra.formats.tensorflow.protos import NodeDef
from fedra.graph.structure import OpGraph
from fedra.ir.leaf import Leaf
from fedra.types import FunctionType, StructType, Type


def cut(
    graph: OpGraph,
    inputs: Sequence[str],
    outputs: Sequence[str],
    kept: Iterable[str] = (),
    *,
    signature: FunctionType | None = None,
    waits_for: Callable[[str], bool] = lambda _: True,
) -> Leaf:
    """A leaf of the nodes that `outputs` and `kept` need, with the `inputs` as its arguments.

    Args:
        signature: By default, a struct of the inputs' types to one of the outputs' types.
        waits_for: Takes a node's name, and says whether to keep control dependencies on that node.
    """
    signature = signature or FunctionType(
        StructType(map(graph.type_of, inputs)) if inputs else None,
        StructType(map(graph.type_of, outputs)),
    )
    feeds = {tensor: INPUT.format(index) for index, tensor in enumerate(inputs)}
    fed = set(map(node_of, inputs))

    def edges_of(name: str) -> Iterator[str]:
        node = graph.nodes[name]
        yield from node.inputs
        yield from (f"^{n}" for n in node.control_inputs if n not in fed and waits_for(n))

    def sources(edges: Iterable[str]) -> Iterator[str]:
        return (node_of(edge) for edge in edges if edge not in feeds)

    kept = [name for name in kept if name not in fed]
    needed = ordering.breadth_first([*sources(outputs), *kept], lambda n: sources(edges_of(n)))
    if unfed := sorted(set(map(node_of, graph.inputs)).intersection(needed)):
        raise TypeCheckError(
            f"The outputs, or the nodes to keep, also depend on {', '.join(unfed)}. "
            "Add that to the inputs, or choose inputs that cut every path from it."
        )
    reserved = {EFFECTS, *feeds.values(), *map(OUTPUT.format, range(len(outputs)))}
    names = {n: unused_name(f"former_{n}", graph.nodes) for n in reserved.intersection(needed)}

    def moved(edge: str) -> str:
        return feeds.get(edge) or renamed(edge, names)

    atoms = signature.parameter.atoms if signature.parameter else ()
    nodes = list(map(_placeholder, feeds.values(), atoms))
    for name in sorted(needed, key=graph.position.__getitem__):
        node = protos.copy_of(graph.definitions[name], moved(name))
        node.input[:] = map(moved, edges_of(name))
        node.attr.pop("_output_shapes", None)  # Other inputs may give other shapes.
        nodes.append(node)
    nodes.append(NodeDef(name=EFFECTS, op="NoOp", input=[moved(f"^{name}") for name in kept]))
    for index, tensor in enumerate(outputs):
        edges = [moved(tensor), f"^{EFFECTS}"]
        nodes.append(identity(OUTPUT.format(index), edges, graph.dtype_of(tensor)))
    return graph.leaf_of(nodes, signature)


def isolated(graph: OpGraph, node: Node) -> Leaf:
    """One node as a leaf, with an argument for each input even if two inputs are one tensor."""
    types = list(map(graph.type_of, node.inputs))
    nodes = [_placeholder(INPUT.format(index), type_) for index, type_ in enumerate(types)]
    alone = NodeDef(name=node.op, op=node.op, input=[each.name for each in nodes])
    alone.attr.MergeFrom(graph.definitions[node.name].attr)
    for index, dtype in enumerate(node.dtypes):
        nodes.append(identity(OUTPUT.format(index), [f"{alone.name}:{index}"], dtype))
    signature = FunctionType(StructType(types), StructType(map(graph.type_of, node.outputs)))
    return graph.leaf_of([alone, *nodes, NodeDef(name=EFFECTS, op="NoOp")], signature)


def identity(name: str, edges: Iterable[str], dtype: str) -> NodeDef:
    return protos.identity(name, edges, op_definitions.dtype_number(dtype))


def _placeholder(name: str, atom: Type) -> NodeDef:
    node, spec = NodeDef(name=name, op="Placeholder"), graph_defs.spec_of(atom)
    node.attr["dtype"].type = spec.dtype.as_datatype_enum
    node.attr["shape"].shape.CopyFrom(spec.shape.as_proto())
    return node
