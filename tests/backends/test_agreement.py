"""Each backend gives what TensorFlow gives, here and on a worker."""

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from tests.backends import models
from tests.backends.models import ARMNN, COMPILERS, assert_close, at_clients, backends_in, run
from tests.support.comparing import assert_same
from tests.support.workers import forked_workers

NETS = [
    (models.mlp, models.mlp_in_numpy, models.ROWS),
    (models.conv_net, models.conv_net_in_numpy, models.IMAGES),
]
KERNELS = ["litert:kernels=builtin", "litert:kernels=reference"]


@pytest.mark.parametrize("backend", ["tensorflow", *COMPILERS, *KERNELS, ARMNN])
@pytest.mark.parametrize(("net", "in_numpy", "batch"), NETS, ids=["mlp", "conv_net"])
def test_inference_agrees(backend, net, in_numpy, batch):
    value, report = run(backend, net, batch)
    assert_close(value, in_numpy(batch))
    assert_close(value, net(batch))
    assert backends_in(report) == {backend.partition(":")[0]}


@pytest.mark.parametrize("backend", [*COMPILERS, ARMNN])
def test_inference_agrees_on_a_worker(backend):
    with forked_workers(1, backends=backend) as addresses, fd.connect(addresses) as runtime:
        for net, in_numpy, batch in NETS:
            values, report = models.run_on(runtime, at_clients(net), [batch, batch[::-1]])
            assert_close(values, [in_numpy(batch), in_numpy(batch[::-1])])
            assert [(s.worker, s.backends) for s in report.stages] == [(addresses[0], (backend,))]
        (stage,) = runtime.explain(at_clients(models.mlp)).stages
        assert (stage.worker, stage.backends) == (addresses[0], (backend,))
        assert stage.path == report.stages[0].path


@pytest.mark.parametrize("backend", ["xla", "iree"])
def test_a_training_step_agrees(backend):
    @fd.tf_computation(
        "<kernel=float32[3,3,1,4],head=float32[36,5]>", "float32[?,8,8,1]", "int32[?]"
    )
    def step(weights, x, y):
        with tf.GradientTape() as tape:
            tape.watch(list(weights.values()))
            features = tf.nn.relu(tf.nn.conv2d(x, weights.kernel, 1, "VALID"))
            pooled = tf.reshape(tf.nn.max_pool2d(features, 2, 2, "VALID"), [-1, 36])
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, pooled @ weights.head)
            loss = tf.reduce_mean(losses)
        gradients = tape.gradient(loss, dict(weights))
        return {name: weights[name] - 0.5 * gradients[name] for name in weights}, loss

    arguments = ({"kernel": models.KERNEL, "head": models.HEAD}, models.IMAGES, [0, 4, 2])
    value, report = run(backend, step, *arguments)
    assert_same(value, step(*arguments), 1e-5)
    assert np.abs(value[0]["kernel"] - models.KERNEL).max() > 1e-2
    assert backends_in(report) == {backend}


@pytest.mark.parametrize("backend", COMPILERS)
def test_structs_keep_their_order_dtypes_and_unused_parts(backend):
    @fd.tf_computation("<z=float32[2],a=<n=int64,unused=int32,flag=bool>,b=uint8[2]>")
    def mixed(x):
        doubled = 2 * x.z
        return {"y": doubled, "same": doubled, "rest": (x.a.n + 2**40, ~x.a.flag, x.b, 7)}

    argument = {"z": [1, 2], "a": {"n": 5, "unused": 0, "flag": True}, "b": [3, 250]}
    doubled = np.float32([2, 4])
    rest = (np.int64(2**40 + 5), np.False_, np.uint8([3, 250]), np.int32(7))
    assert_same(run(backend, mixed, argument)[0], {"y": doubled, "same": doubled, "rest": rest})


@pytest.mark.parametrize("backend", COMPILERS)
def test_loops_and_captured_variables_work(backend):
    factor = tf.Variable([2.0, 3.0])

    @fd.tf_computation("int32")
    def power(n):
        x, read = tf.ones([2]), tf.identity(factor)
        for _ in tf.range(n):
            x *= read
        return x

    with fd.local(backends=backend):
        assert [power(n).tolist() for n in (0, 3)] == [[1, 1], [8, 27]]


@pytest.mark.parametrize("backend", [*COMPILERS, ARMNN])
def test_each_size_gets_its_own_result(backend):
    with fd.local(backends=backend):
        for rows in (1, 5):
            assert_close(models.mlp(models.ROWS[:rows]), models.mlp_in_numpy(models.ROWS[:rows]))


@pytest.mark.parametrize("backend", [*COMPILERS, ARMNN])
def test_empty_tensors_and_leaves_without_inputs(backend):
    total = fd.tf_computation(lambda x: (x + 1, tf.reduce_sum(x)), "float32[?]")
    with fd.local(backends=[backend, "tensorflow"]):
        assert_same(total([]), (np.float32([]), np.float32(0)))
        assert fd.tf_computation(lambda: tf.range(3.0))().tolist() == [0, 1, 2]
        assert fd.tf_computation(lambda x: (), "float32")(1) == ()
