"""Fedra reads and edits the StableHLO that TensorFlow prints. These fail if its form changes."""

import importlib

import pytest
import tensorflow as tf

import fedra as fd
from fedra.backends import mlir, mlir_text, stablehlo
from fedra.errors import BackendError
from fedra.types import to_type


def lowered(function, *types):
    call = tf.autograph.experimental.do_not_convert(lambda *tensors: function(*tensors))
    leaf = fd.tf_computation(call, *types).definition
    return stablehlo.lower_leaf(leaf, list(map(to_type, types)))


def builder_in(module, library):
    pytest.importorskip(library)
    return importlib.import_module(f"fedra.backends.{module}").BUILDER


def test_a_result_whose_size_depends_on_values_is_noticed():
    lowered(lambda x: tf.reduce_sum(x[x > 0]), "float32[4]")
    with pytest.raises(BackendError, match="depends on the values"):
        lowered(lambda x: x[x > 0], "float32[4]")


def test_the_dimension_numbers_of_a_gather_are_read_from_iree():
    found = []

    def read(root):
        (gather,) = mlir.operations_named(root, "stablehlo.gather")
        found.append(mlir_text.dimension_numbers(gather.attributes["dimension_numbers"]))

    module = lowered(tf.gather_nd, "float32[4,5,6]", "int32[3,2]")
    builder_in("edge.iree.indexing", "iree.compiler").edited(module, read)
    (numbers,) = found
    assert (numbers["start_index_map"], numbers["index_vector_dim"]) == ([0, 1], [1])


@pytest.mark.parametrize("engine", [("xla.engine", "jax"), ("edge.iree.indexing", "iree.compiler")])
@pytest.mark.parametrize(
    ("function", "types", "roundings"),
    [
        (tf.matmul, ["float32[2,3]", "float32[3,4]"], 2),
        (tf.matmul, ["float32[5,2,3]", "float32[5,3,4]"], 2),
        (lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), ["float32[1,4,4,2]", "float32[2,2,2,3]"], 2),
        (tf.matmul, ["float64[2,3]", "float64[3,4]"], 0),
    ],
)
def test_both_operands_of_each_float32_product_are_rounded(engine, function, types, roundings):
    module = mlir.with_precision(lowered(function, *types), "bfloat16", builder_in(*engine))
    conversions = [line for line in module.splitlines() if "stablehlo.convert" in line]
    assert sum("bf16" in line for line in conversions) == roundings


@pytest.mark.parametrize(("dtype", "count"), [("float32", 2), ("float16", 0)])
def test_an_accelerator_is_asked_not_to_round_float32_products(dtype, count):
    module = lowered(tf.matmul, f"{dtype}[2,3]", f"{dtype}[3,4]")
    exact = mlir.without_hidden_rounding(module, builder_in("xla.engine", "jax"))
    assert exact.count("HIGHEST") == count
