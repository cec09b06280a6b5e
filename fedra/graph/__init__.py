"""Tools to search, draw and cut the op graph inside a TensorFlow leaf.

Users call them on the driver. Backends also use them, on workers too, to split and rewrite a leaf.
"""

from fedra.formats.tensorflow.nodes import Node
from fedra.graph.filters import Filter, by_dtype, by_name, by_op, by_prefix
from fedra.graph.view import Graph

__all__ = ["Filter", "Graph", "Node", "by_dtype", "by_name", "by_op", "by_prefix"]
