"""What is inside a leaf: its op graph, to search, draw and cut, and the effects that follow."""

from fedra.formats.tensorflow.nodes import Node
from fedra.graph.filters import Filter, by_dtype, by_name, by_op, by_prefix
from fedra.graph.view import Graph

__all__ = ["Filter", "Graph", "Node", "by_dtype", "by_name", "by_op", "by_prefix"]
