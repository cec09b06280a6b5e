"""Stored leaves of each format, and what a worker sees in them."""

import numpy as np
import pytest
import tensorflow as tf
from jax.extend.mlir import serialize_portable_artifact

import fedra as fd
from fedra.errors import BackendError, FormatError, RefusedError
from fedra.formats import effects
from fedra.ir.leaf import Effect, Leaf
from fedra.language.arguments import Arguments
from fedra.language.computation import TypedComputation
from fedra.language.tracing import Closure
from tests.backends import models
from tests.backends.models import SAMPLES, at_clients

MLP = (SAMPLES / "mlp.pte").read_bytes()
CONV_NET = (SAMPLES / "conv_net.pte").read_bytes()


def wrapped(format_, payload, type_="(float32 -> float32)"):
    leaf = Leaf("made_up", fd.to_type(type_), format_, payload)
    arguments = Arguments(leaf.type_signature.parameter, (None,))
    return TypedComputation(Closure(leaf, leaf.type_signature), arguments, None)


def stablehlo(line):
    """A module in which the line stands inside a branch."""
    text = f"""
        func.func @main(%x: tensor<f32>) -> tensor<f32> {{
          %no = stablehlo.constant dense<0> : tensor<i32>
          %r = "stablehlo.case"(%no) ({{
            {line}
            stablehlo.return %y : tensor<f32>
          }}) : (tensor<i32>) -> tensor<f32>
          return %r : tensor<f32>
        }}"""
    return wrapped(effects.STABLEHLO_FORMAT, serialize_portable_artifact(text, "1.0.0"))


def with_a_file_op():
    def read(x):
        return x + tf.strings.to_number(tf.io.read_file("absent"))

    return fd.from_model(models.convert(read, tf.TensorSpec([]), allow_custom_ops=True))


@pytest.mark.parametrize(
    ("name", "format_"),
    [
        ("stablehlo", "stablehlo.module/1"),
        ("litert", "litert.model/1"),
        pytest.param("executorch", "executorch.program/1", marks=models.needs("executorch")),
    ],
)
def test_what_version_1_stored_still_runs(name, format_):
    stored = fd.load(SAMPLES / f"{name}.fedra")
    assert stored.definition.format == format_
    assert effects.effects_of(stored.definition) == Effect.NONE
    models.assert_close(stored(models.ROWS), models.mlp_in_numpy(models.ROWS))


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (
            lambda: stablehlo(
                "%y = stablehlo.custom_call @xla_ffi_python_cpu_callback(%x) "
                ": (tensor<f32>) -> tensor<f32>"
            ),
            "the custom call xla_ffi_python_cpu_callback",
        ),
        (
            lambda: stablehlo(
                '%y = "stablehlo.collective_permute"(%x) {source_target_pairs = dense<[[0, 0]]> '
                ": tensor<1x2xi64>} : (tensor<f32>) -> tensor<f32>"
            ),
            "stablehlo.collective_permute",
        ),
        (with_a_file_op, "ReadFile"),
        (lambda: fd.from_model(MLP.replace(b"aten::relu", b"mine::relu")), "mine::relu"),
        (
            lambda: fd.from_model(CONV_NET.replace(b"XnnpackBackend", b"MachineBackend")),
            "the delegate MachineBackend",
        ),
    ],
    ids=["callback", "collective", "custom op", "custom kernel", "delegate"],
)
def test_a_worker_refuses_what_is_not_on_its_list(make, named, remote):
    computation = make()
    parameter = computation.type_signature.parameter
    argument = np.ones([size or 1 for size in parameter.shape])
    with pytest.raises(RefusedError, match=named):
        at_clients(computation)([argument])


def test_unseeded_draws_in_a_model_count_as_random():
    model = models.convert(lambda x: x + tf.random.uniform([1]), tf.TensorSpec([1]))
    draw = stablehlo(
        "%s = stablehlo.constant dense<> : tensor<0xi64>\n"
        "%y = stablehlo.rng %x, %x, %s, distribution = NORMAL "
        ": (tensor<f32>, tensor<f32>, tensor<0xi64>) -> tensor<f32>"
    )
    for computation in (fd.from_model(model), draw):
        assert effects.effects_of(computation.definition) == Effect.RANDOM
    assert "draws would repeat" in fd.backends.IREE().why_not(draw.definition)


@pytest.mark.parametrize(
    "format_",
    [
        effects.STABLEHLO_FORMAT,
        effects.LITERT_FORMAT,
        pytest.param(effects.EXECUTORCH_FORMAT, marks=models.needs("executorch")),
    ],
)
def test_a_damaged_payload_is_a_format_error(format_):
    with pytest.raises(FormatError, match="damaged"):
        wrapped(format_, b"nonsense")(1)


def test_a_damaged_executorch_program_is_noticed_without_executorch():
    with pytest.raises(FormatError, match="damaged"):
        effects.effects_of(wrapped(effects.EXECUTORCH_FORMAT, b"nonsense").definition)


def test_a_model_cannot_give_other_tensors_than_its_type_says():
    payload = models.convert(lambda x: tf.stack([x, x]), tf.TensorSpec([]))
    with pytest.raises(BackendError, match="its results do not have the leaf's type"):
        wrapped(effects.LITERT_FORMAT, payload)(1)
