"""Each option, by what it changes."""

import logging
import re
import shutil
import subprocess

import numpy as np
import psutil
import pytest
import tensorflow as tf

import fedra as fd
from fedra.backends import IREE, XLA, ArmNN, Cancellation, ExecuTorch, LiteRT, TensorFlow, registry
from fedra.errors import BackendError
from tests.backends import models
from tests.backends.models import ARMNN, COMPILERS, backends_in, run

EXPECTED = models.mlp_in_numpy(models.ROWS)


@pytest.mark.parametrize(
    ("backend", "options", "valid"),
    [
        (XLA, {"speed": 1}, "Its options are cache_dir, .* fast_math"),
        (TensorFlow, {"threads": 2}, "Its options are device, fuse"),
        (TensorFlow, {"device": "CPU:x"}, "a device such as CPU:1"),
        (LiteRT, {"fast_math": True}, "Its options are .* kernels"),
        (LiteRT, {"zero_copy": True}, "Its options are"),
        (LiteRT, {"precision": "bfloat16"}, "one of float32, float16"),
        (LiteRT, {"kernels": "gpu"}, "one of xnnpack, builtin, reference"),
        (LiteRT, {"delegate_options": {"a": 1}}, "without a delegate"),
        (ArmNN, {"precision": "bfloat16"}, "one of float32, float16"),
        (ArmNN, {"device": []}, "CpuAcc, GpuAcc, CpuRef"),
        (IREE, {"threads": 0}, "a whole number from 1"),
        (IREE, {"threads": 1.5}, "a whole number from 1"),
        (IREE, {"threads": True}, "a whole number from 1"),
        (IREE, {"cache_dir": __file__}, "a folder"),
        (IREE, {"capabilities": "absent.yaml"}, "a file that exists"),
        (XLA, {"fuse": "maybe"}, "true or false"),
        (XLA, {"allow": ["float64"]}, "any of assertions, random"),
        (XLA, {"log_level": "loud"}, "one of debug, info, warning"),
        (ExecuTorch, {"cache_dir": "."}, "options are capabilities, log_level, threads"),
        (ExecuTorch, {"partition": False}, "options are capabilities, log_level, threads"),
    ],
)
def test_what_cannot_be_honoured_is_a_value_error_that_lists_what_can(backend, options, valid):
    with pytest.raises(ValueError, match=f"{backend.name} cannot honour.*{valid}"):
        backend(**options)


def test_options_have_a_text_form():
    backend = XLA(device=["cpu:1", "GPU"], fast_math=True, allow={"random", "assertions"})
    assert str(backend) == "xla:device=CPU:1+GPU:fast_math=true:allow=assertions+random"
    assert registry.to_backend(str(backend)) == backend
    for text in ["litert:threads", "litert:threads=1:threads=2"]:
        with pytest.raises(ValueError, match="NAME:OPTION=VALUE"):
            fd.local(backends=text)


@pytest.mark.parametrize("backend", [LiteRT, IREE])
def test_threads_are_started(backend):
    def threads_started_by(threads):
        before = {thread.id for thread in psutil.Process().threads()}
        executable = backend(threads=threads).compile(models.mlp.definition)
        models.assert_close(executable([models.ROWS], Cancellation())[0], EXPECTED)
        return len({thread.id for thread in psutil.Process().threads()} - before)

    threads_started_by(1)  # The libraries start some of their own.
    assert threads_started_by(1) < 6 <= threads_started_by(7)


@models.needs("executorch")
def test_executorch_starts_its_threads():
    before = set(psutil.Process().children())
    run(ExecuTorch(threads=23), fd.from_model(models.SAMPLES / "conv_net.pte"), models.IMAGES)
    (child,) = set(psutil.Process().children()) - before
    assert child.num_threads() >= 23


def test_fast_math_assumes_that_there_is_no_nan():
    is_nan = fd.tf_computation(lambda x: x != x, "float32[1]")
    assert run(XLA(), is_nan, [np.nan])[0] == [True]
    assert run(XLA(fast_math=True), is_nan, [np.nan])[0] == [False]


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("backend", [XLA, IREE])
def test_precision_rounds_the_operands_of_products(backend, precision):
    def rounded(array):
        return array.astype(fd.to_type(precision).dtype).astype(np.float32)

    product = fd.tf_computation(lambda x, w: x @ w, "float32[6,12]", "float32[12,16]")
    value, _ = run(backend(precision=precision), product, models.ROWS, models.W1)
    models.assert_close(value, rounded(models.ROWS) @ rounded(models.W1))
    assert np.abs(value - models.ROWS @ models.W1).max() > 1e-4


@pytest.mark.parametrize("backend", [*COMPILERS, ARMNN])
def test_float16_changes_a_conv_net_a_little(backend):
    value, _ = run(f"{backend}:precision=float16", models.conv_net, models.IMAGES)
    assert 1e-5 < np.abs(value - models.conv_net_in_numpy(models.IMAGES)).max() < 1e-2


def test_precision_is_not_ignored_for_a_model_that_is_converted_already():
    with pytest.raises(BackendError, match="converted already"):
        run(
            LiteRT(precision="float16"),
            fd.from_model(models.int8_conv_net()),
            np.zeros((3, 8, 8, 1), int),
        )


@pytest.mark.parametrize("backend", ["litert", ARMNN])
def test_debug_logs_each_ops_output(backend, caplog):
    run(backend, models.mlp, models.ROWS)
    assert not caplog.messages
    run(f"{backend}:debug=true", models.mlp, models.ROWS)
    ranges = [re.search(r"float32\[(.*)\] from (\S+) to (\S+)", line) for line in caplog.messages]
    hidden = [float(found[3]) for found in ranges if found[1] == "6, 16"]
    assert hidden[-1] == pytest.approx((models.ROWS @ models.W1 + models.B1).max(), 1e-4)
    assert float(ranges[-1][3]) == pytest.approx(EXPECTED.max(), 1e-4)


@pytest.mark.parametrize(("kernels", "is_delegated"), [("xnnpack", True), ("builtin", False)])
def test_kernels_turn_xnnpack_on_and_off(kernels, is_delegated, monkeypatch):
    from ai_edge_litert.interpreter import Interpreter

    ops, invoke = [], Interpreter.invoke

    def spy(self):
        ops.extend(op["op_name"] for op in self._get_ops_details())
        invoke(self)

    monkeypatch.setattr(Interpreter, "invoke", spy)
    run(LiteRT(kernels=kernels), models.mlp, models.ROWS)
    assert "SOFTMAX" in ops
    assert ("DELEGATE" in ops) == is_delegated


@pytest.mark.parametrize(("zero_copy", "copied"), [(True, 0), (False, 4096 * 4)])
def test_zero_copy_reads_even_a_misaligned_argument_in_place(zero_copy, copied, caplog):
    misaligned = np.ones(4097, np.float32)[1:]
    total = fd.tf_computation(lambda x: tf.reduce_sum(x), "float32[4096]")
    assert run(XLA(zero_copy=zero_copy, log_level="debug"), total, misaligned)[0] == 4096
    assert f"xla copied {copied} bytes of arguments" in caplog.messages


@pytest.mark.parametrize(
    ("level", "shown"),
    [("warning", set()), ("info", {logging.INFO}), ("debug", {logging.INFO, logging.DEBUG})],
)
def test_the_log_level_is_the_backends_own(level, shown, caplog):
    run(LiteRT(log_level=level), models.mlp, models.ROWS)
    assert {r.levelno for r in caplog.records if r.name == "fedra.backends"} == shown


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc builds the delegate")
def test_an_external_delegate_gets_its_options_and_may_fail(tmp_path):
    library, log = tmp_path / "delegate.so", tmp_path / "log"
    source = models.SAMPLES / "delegate.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)

    def chosen(**options):
        value, report = run([LiteRT(**options), "tensorflow"], models.mlp, models.ROWS)
        models.assert_close(value, EXPECTED)
        return backends_in(report)

    assert chosen(delegate=library, delegate_options={"log": log}) == {"litert"}
    assert set(log.read_text().split()) == {"prepared"}
    assert chosen(delegate=library, delegate_options={"log": tmp_path}) == {"tensorflow"}
    assert chosen(delegate=library, delegate_options={"speed": 1}) == {"tensorflow"}
    assert chosen(delegate=tmp_path / "absent.so") == {"tensorflow"}
