"""Sample calls of TensorFlow ops and their expected results, for the probe's child process."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from fedra.backends.edge.capabilities.inputs import Case, Input
from fedra.formats.effects import TENSORFLOW_FORMAT, effects_of
from fedra.formats.tensorflow import extraction, graph_defs
from fedra.ir.leaf import Effect, Leaf
from fedra.types import FunctionType, StructType, TensorType


@attrs.frozen
class _Dtype:
    """A placeholder for a type attribute that is not the dtype of any input, such as `DstT`."""

    attribute: str


# The inputs of an op in order, and its attributes by name.
_Sample = tuple[list[Any], dict[str, Any]]

_X, _POSITIVE, _IMAGES = Input(2, 3), Input(2, 3, is_positive=True), Input(1, 4, 4, 2)
_POOLED, _FILTER = Input(1, 2, 2, 2), Input(2, 2, 2, 2)
_POOL = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
_CONV = {"strides": [1, 1, 1, 1], "padding": "SAME"}


def _indices(*shape: int, attribute: str = "Tindices") -> Input:
    return Input(*shape, attribute=attribute, below=2)


_SAMPLES: dict[str, _Sample] = {
    """Abs Atan Ceil Cos Elu Erf Exp Floor Identity IsFinite IsNan LeakyRelu LogSoftmax Neg
    OnesLike Relu Relu6 Round Selu Sigmoid Sign Sin Softmax Softplus Square Tanh ZerosLike""": (
        [_X],
        {},
    ),
    "Log Log1p Reciprocal Rsqrt Sqrt": ([_POSITIVE], {}),
    """AddV2 DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual Maximum Minimum
    Mul NotEqual RealDiv ReluGrad SigmoidGrad SquaredDifference Sub TanhGrad""": ([_X, _X], {}),
    "Pow": ([_POSITIVE, _POSITIVE], {}),
    "AddN Pack": ([[_X, _X]], {}),
    "ArgMax ArgMin Cumsum ExpandDims Max Mean Min Prod Sum": ([_X, 1], {}),
    "AvgPool MaxPool": ([_IMAGES], _POOL),
    "BatchMatMulV2": ([Input(2, 2, 3), Input(2, 3, 2)], {}),
    "BiasAdd": ([_X, Input(3)], {}),
    "BiasAddGrad": ([_X], {}),
    "BroadcastTo": ([_X, [2, 2, 3]], {}),
    "Cast": ([Input(2, 3, attribute="SrcT", is_positive=True)], {"DstT": _Dtype("DstT")}),
    "ConcatV2": ([[_X, _X], 0], {}),
    "Conv2D DepthwiseConv2dNative": ([_IMAGES, _FILTER], _CONV),
    "Conv2DBackpropFilter": ([_IMAGES, [2, 2, 2, 2], _IMAGES], _CONV),
    "Conv2DBackpropInput": ([[1, 4, 4, 2], _FILTER, _IMAGES], _CONV),
    "Fill": ([[2, 3], Input()], {}),
    "GatherV2": ([Input(2, 3, attribute="Tparams"), _indices(4), 0], {}),
    "MatMul": ([_X, Input(3, 4)], {}),
    "MaxPoolGrad": ([_IMAGES, _POOLED, _POOLED], _POOL),
    "OneHot": ([_indices(4, attribute="TI"), 2, Input(), Input()], {}),
    "Pad": ([_X, [[1, 0], [0, 2]]], {}),
    "Reshape": ([_X, [3, 2]], {}),
    "ReverseV2": ([_X, [1]], {}),
    "SelectV2": ([[True, False, True], _X, _X], {}),
    "Slice": ([_X, [0, 1], [2, 2]], {}),
    "SparseSoftmaxCrossEntropyWithLogits": ([_X, _indices(2, attribute="Tlabels")], {}),
    "Split": ([0, _X], {"num_split": 2}),
    "Squeeze": ([Input(2, 1, 3)], {}),
    "StridedSlice": ([_X, [0, 0], [2, 3], [1, 2]], {}),
    "Tile": ([_X, [2, 1]], {}),
    "TopKV2": ([_X, 2], {}),
    "Transpose": ([_X, [1, 0]], {}),
    "Unpack": ([_X], {"num": 2}),
    "UnsortedSegmentSum": ([_X, _indices(2), 2], {}),
}
_BY_OP = {op: sample for ops, sample in _SAMPLES.items() for op in ops.split()}
# Some engines have these only with a constant as the second input.
_HAVE_WEIGHTS = ("BiasAdd", "Conv2D", "DepthwiseConv2dNative", "MatMul")

OPS = sorted(_BY_OP)


def attributes_of(op: str) -> list[str] | None:
    """The type attributes that the op's sample varies, or None if there is no sample."""
    if (sample := _sample_of(op)) is None:
        return None
    return sorted({p.attribute for p in _flattened(sample) if isinstance(p, Input | _Dtype)})


def cases_of(op: str, dtypes: Mapping[str, str]) -> Iterator[Case]:
    """The cases to try. There are none if TensorFlow does not run the op with these dtypes."""
    sample = _sample_of(op)
    if sample and (case := _case(op, sample, dtypes)):
        yield case
        if op in _HAVE_WEIGHTS:
            (first, weights), attributes = sample
            with_constant = [first, weights.draw(dtypes["T"], seed=1)]
            if case := _case(op, (with_constant, attributes), dtypes):
                yield case


def _case(op: str, sample: _Sample, dtypes: Mapping[str, str]) -> Case | None:
    inputs = [part for part in _flattened(sample) if isinstance(part, Input)]
    arguments = [input_.draw(dtypes[input_.attribute], seed) for seed, input_ in enumerate(inputs)]
    if any(argument is None for argument in arguments):
        return None

    def call(*tensors: tf.Tensor) -> list[tf.Tensor]:
        remaining = iter(tensors)

        def filled(part: Any) -> Any:
            if isinstance(part, list):
                return list(map(filled, part))
            if isinstance(part, _Dtype):
                return dtypes[part.attribute]
            return next(remaining) if isinstance(part, Input) else part

        names = inspect.signature(getattr(tf.raw_ops, op)).parameters
        given = {**dict(zip(names, sample[0], strict=False)), **sample[1]}
        return tf.nest.flatten(getattr(tf.raw_ops, op)(**{k: filled(v) for k, v in given.items()}))

    types = [TensorType(array.dtype, array.shape) for array in arguments if array is not None]
    specs = [graph_defs.spec_of(t, graph_defs.INPUT.format(i)) for i, t in enumerate(types)]
    try:
        traced = tf.function(call, autograph=False).get_concrete_function(*specs)
        results = StructType(TensorType(tensor.dtype, tensor.shape) for tensor in traced.outputs)
        signature = FunctionType(StructType(types), results)
        leaf = Leaf(op, signature, TENSORFLOW_FORMAT, extraction.extract(traced, len(specs)))
        if effects_of(leaf) & ~Effect.ASSERTION:
            return None
        expected = [np.asarray(tensor) for tensor in call(*map(tf.constant, arguments))]
    except (tf.errors.OpError, TypeError, ValueError):
        return None
    return Case(leaf, arguments, expected)


def _sample_of(op: str) -> _Sample | None:
    """An op's own sample. If it has none, and all its inputs have one dtype, an elementwise one."""
    definition = op_def_registry.get(op) if hasattr(tf.raw_ops, op) else None
    if op in _BY_OP or definition is None:
        return _BY_OP.get(op)
    inputs = definition.input_arg
    if inputs and all(given.type_attr == "T" and not given.number_attr for given in inputs):
        return [_POSITIVE] * len(inputs), {}
    return None


def _flattened(part: Any) -> list[Any]:
    if isinstance(part, list | tuple | dict):
        children = part.values() if isinstance(part, dict) else part
        return [item for child in children for item in _flattened(child)]
    return [part]
