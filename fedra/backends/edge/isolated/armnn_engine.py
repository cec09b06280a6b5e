"""Runs .tflite models with PyArmNN, in a child process."""

import functools
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarmnn

Arrays = list[np.ndarray]


@functools.cache
def _runtime() -> Any:
    options = pyarmnn.CreationOptions()
    # Debian ships each device as a plug-in, in a folder that Arm NN does not look in by itself.
    libraries = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "")
    options.m_DynamicBackendsPath = str(next(libraries.glob("armnn*/"), ""))
    return pyarmnn.IRuntime(options)


def load(
    model: bytes, devices: list[str], float16: bool, debug: bool
) -> Callable[[Arrays], Arrays]:
    runtime, parser = _runtime(), pyarmnn.ITfLiteParser()
    with tempfile.NamedTemporaryFile(suffix=".tflite") as file:
        file.write(model)
        file.flush()
        network = parser.CreateNetworkFromBinaryFile(file.name)
    inputs = [
        parser.GetNetworkInputBindingInfo(0, n) for n in parser.GetSubgraphInputTensorNames(0)
    ]
    names = parser.GetSubgraphOutputTensorNames(0)
    outputs = [parser.GetNetworkOutputBindingInfo(0, name) for name in names]
    options = pyarmnn.OptimizerOptions()
    options.m_ReduceFp32ToFp16, options.m_Debug = float16, debug
    preferred = [pyarmnn.BackendId(device) for device in devices]
    optimized, _ = pyarmnn.Optimize(network, preferred, runtime.GetDeviceSpec(), options)
    number, _ = runtime.LoadNetwork(optimized)

    def run(arguments: Arrays) -> Arrays:
        results = pyarmnn.make_output_tensors(outputs)
        runtime.EnqueueWorkload(number, pyarmnn.make_input_tensors(inputs, arguments), results)
        return [array.copy() for array in pyarmnn.workload_tensors_to_ndarray(results)]

    return run
