"""Ops that would hand out stale memory, never return, or need a GPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.backend.tensorflow import rnn

import fedra as fd
from fedra.errors import ExecutionError
from fedra.formats.operations import operations_in
from tests.backends.models import assert_close, at_clients, normal

raw = tf.raw_ops
SIZE = 16


def leaf_of(function, *types):
    return fd.tf_computation(tf.autograph.experimental.do_not_convert(function), *types)


def batch_statistics(x):
    row = x[0]
    inputs = {"scale": row, "offset": row, "mean": row, "variance": row}
    return raw.FusedBatchNormV3(x=x[None, None], is_training=False, **inputs)[3]


def gates_after_the_end(x):
    peepholes = dict.fromkeys(["wci", "wcf", "wco"], x[0])
    state = {"cs_prev": x, "h_prev": x, "w": tf.tile(x, [2, 4]), "b": tf.tile(x[0], [4])}
    return raw.BlockLSTM(seq_len_max=0, x=x[None], **state, **peepholes)[0]


@pytest.mark.parametrize(
    "unset",
    [
        lambda x: raw.Empty(shape=tf.shape(x), dtype=tf.float32),
        lambda x: tf.map_fn(lambda row: raw.Empty(shape=tf.shape(row), dtype=tf.float32), x),
        lambda x: raw.FakeParam(dtype=tf.float32, shape=[SIZE, SIZE]),
        lambda x: raw.Svd(input=x, compute_uv=False).u,
        lambda x: tf.linalg.cholesky(-x)[0, 1:],
        lambda x: raw.MatrixSolveLs(matrix=x[:0], rhs=x[:0], l2_regularizer=0),
        lambda x: raw.SparseSegmentSumGrad(
            grad=x, indices=tf.range(0), segment_ids=tf.range(0), output_dim0=SIZE
        ),
        batch_statistics,
        gates_after_the_end,
    ],
)
def test_what_a_kernel_leaves_unset_is_zero(unset):
    def after_litter(x):
        litter = [tf.reduce_max(tf.sort(part + n)) for part in (x, x[0]) for n in range(4)]
        with tf.control_dependencies(litter):
            return unset(tf.identity(x)), litter

    results = at_clients(leaf_of(after_litter, "float32[?,?]"))([np.full((SIZE, SIZE), 7)] * 8)
    assert not np.any([result[0] for result in results])


@pytest.mark.parametrize(
    ("function", "good", "expected", "bad"),
    [
        (lambda x: tf.random.poisson([], x), 0, 0, np.nan),
        (lambda x: tf.random.stateless_binomial([], [1, 2], 20.0, x), 1, 20, np.nan),
        (
            lambda x: tf.math.real(tf.linalg.logm(tf.complex([[x, 1], [0, x]], 0.0))),
            1,
            [[0, 1], [0, 0]],
            0,
        ),
    ],
)
def test_an_input_for_which_a_kernel_never_returns_is_an_error(function, good, expected, bad):
    leaf = leaf_of(function, "float32")
    assert_close(leaf(good), expected)
    with pytest.raises(ExecutionError, match=r"NaN|no inverse"):
        leaf(bad)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("kind", [keras.layers.LSTM, keras.layers.GRU])
def test_a_recurrent_layer_traced_for_cudnn_runs_on_workers(kind, remote, monkeypatch):
    layer = kind(3, return_sequences=True, return_state=True)
    layer.build((None, 4, 2))
    layer.set_weights([normal(*weight.shape) for weight in layer.weights])
    batch, mask = normal(2, 4, 2), tf.sequence_mask([4, 2], 4)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs, *states = layer(x, mask=mask)
            outputs *= tf.cast(mask, tf.float32)[..., None]  # cuDNN has zeros where it is masked.
            loss = sum(tf.reduce_sum(each**2) for each in (outputs, *states))
        return outputs, *states, *tape.gradient(loss, [x, *layer.weights])

    expected = step(tf.constant(batch))
    with monkeypatch.context() as patch:
        patch.setattr(rnn, "_is_gpu_available", lambda: True)
        patch.setitem(tf.sysconfig.get_build_info(), "is_cuda_build", True)
        leaf = leaf_of(step, "float32[2,4,2]")
    ops = {found.op for found in operations_in(leaf.definition)}
    assert {"CudnnRNNV3", "CudnnRNNBackpropV3"} <= ops
    (results,) = at_clients(leaf)([batch])
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)
