"""The Arm NN backend, on a driver or a worker.

It runs .tflite models with fixed shapes. It does so in a child process, because Arm NN may abort.
"""

import functools
import json
import logging
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import attrs
import numpy as np

from fedra.backends import options
from fedra.backends.agreement import agree
from fedra.backends.compiling import CompilingBackend, Inputs, inputs_of
from fedra.backends.edge.isolated.engines import engine
from fedra.backends.edge.litert import LiteRT, conversion
from fedra.backends.options import option
from fedra.backends.protocol import Cancellation, Executable
from fedra.backends.tensorflow import TensorFlow
from fedra.errors import BackendError
from fedra.formats.effects import LITERT_FORMAT, TENSORFLOW_FORMAT, effects_of
from fedra.ir.leaf import Effect, Leaf
from fedra.types.relations import tensors_of

_DEVICES = ("CpuAcc", "GpuAcc", "CpuRef")
_TOLERANCES = {"float32": 1e-3, "float16": 3e-2}


def _read_devices(given: Any) -> tuple[str, ...]:
    names = given.split("+") if isinstance(given, str) else given
    if not names:
        raise ValueError
    return tuple(map(options.one_of(*_DEVICES).read, names))


@attrs.frozen(kw_only=True, cache_hash=True)
class ArmNN(CompilingBackend):
    """The backend that runs .tflite models and TensorFlow leaves on Arm NN.

    `fedra backends show armnn` lists its options.
    """

    name: ClassVar[str] = "armnn"
    formats: ClassVar[tuple[str, ...]] = (LITERT_FORMAT, TENSORFLOW_FORMAT)
    libraries: ClassVar[Mapping[str, str]] = {"ai_edge_litert": "ai-edge-litert"}
    _run_time_options: ClassVar[tuple[str, ...]] = ("debug", "device", "precision")

    device: str | Sequence[str] = option(
        options.Values(f"one or more of {', '.join(_DEVICES)}", _read_devices),
        ("CpuAcc", "CpuRef"),
        "Each layer runs on the first of these that has it.",
    )
    precision: str = option(
        options.one_of("float32", "float16"), "float32", "What float32 layers compute in."
    )
    debug: bool = option(options.FLAG, False, "Whether to log the range of each layer's output.")
    python: str = option(options.PATH, "/usr/bin/python3", "A Python that can import pyarmnn.")
    allow: tuple[str, ...] = option(
        options.any_of("unchecked"), (), "Accept unchecked indices and divisors."
    )

    def why_unavailable(self) -> str | None:
        if _version_under(self.python):
            return super().why_unavailable()
        return (
            f"{self.python} cannot import pyarmnn. "
            "Install it with: apt-get install python3-pyarmnn libarmnn-cpuref-backend22"
        )

    def versions(self) -> dict[str, str]:
        return {"armnn": _version_under(self.python), **super().versions()}

    def devices_present(self) -> list[str]:
        """The devices that are installed. Debian ships each one as a plug-in."""
        return [name for name in _DEVICES if any(Path("/usr/lib").glob(f"*/armnn*/Arm_{name}_*"))]

    def why_not(self, leaf: Leaf) -> str | None:
        if reason := super().why_not(leaf):
            return reason
        tensors = (*inputs_of(leaf), *tensors_of(leaf.type_signature.result))
        if other := next((tensor for tensor in tensors if tensor.dtype != np.float32), None):
            return f"it takes and gives only float32, not {other}"
        if effects_of(leaf) & Effect.LOCAL_STATE:
            return "it would keep the model's state from one client to the next"
        return None

    def compile(self, leaf: Leaf) -> Executable:
        executable = self._compile_as_it_is(leaf)
        if self.checked_form(leaf) is None:
            return executable
        # Arm NN lacks the integer ops that checks are made of, so TensorFlow tries each call first.
        trial = TensorFlow().compile(leaf)

        def run(arguments: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
            trial(arguments, cancellation)
            return executable(arguments, cancellation)

        return run

    def translate(self, leaf: Leaf, inputs: Inputs) -> bytes:
        from fedra.backends.edge.litert import rewriting

        model = conversion.model_of(leaf, inputs)
        return rewriting.with_biases(rewriting.with_fixed_shapes(model, inputs))

    def load(self, artifact: bytes, leaf: Leaf, inputs: Inputs) -> Executable:
        from fedra.formats import litert_models

        float16 = self.precision == "float16"
        settings = {"devices": self.device, "float16": float16, "debug": self.debug}
        show = self._show_layer if self.debug else None
        children = engine(self.name, self.python, settings, shares_modules=False)
        executable = children.load(artifact, show=show)
        shapes = [port.type.shape for port in litert_models.ports_of(artifact)[1]]

        def run(arguments: Sequence[Any], cancellation: Cancellation) -> list[np.ndarray]:
            # Arm NN has no scalars.
            results = executable([np.atleast_1d(array) for array in arguments], cancellation)
            return [array.reshape(shape) for array, shape in zip(results, shapes, strict=True)]

        if self.debug:
            # This makes the comparison without logging the layers for its sample inputs.
            attrs.evolve(self, debug=False).load(artifact, leaf, inputs)
        else:
            self._compare_with_litert(run, artifact, leaf, inputs)
        return run

    def _compare_with_litert(
        self, run: Executable, artifact: bytes, leaf: Leaf, inputs: Inputs
    ) -> None:
        """Checks the results for sample inputs, as Arm NN silently ignores newer options of ops."""
        random = np.random.default_rng(0)
        arguments = [random.standard_normal(t.static_shape or (), np.float32) for t in inputs]
        expected = LiteRT(kernels="builtin").load(artifact, leaf, inputs)(arguments, Cancellation())
        for actual, wanted in zip(run(arguments, Cancellation()), expected, strict=True):
            if not agree(actual, wanted, _TOLERANCES[self.precision]):
                raise BackendError("its results for sample inputs differ from LiteRT's")

    def _show_layer(self, line: str) -> None:
        summary = line.partition(', "data":')[0]
        try:
            layer = json.loads(f"{summary}}}")
            summary = "{layerName} gave float32{shape} from {min} to {max}".format(**layer)
        except (KeyError, ValueError):
            pass  # NaN is not JSON, and the line says enough as it is.
        self.show(logging.INFO, summary)


@functools.cache
def _version_under(python: str) -> str:
    """The version of Arm NN that a Python can import, or an empty string if it has none."""
    command = [python, "-I", "-c", "import pyarmnn; print(pyarmnn.GetVersion())"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.split()[-1] if done.stdout.strip() else ""
