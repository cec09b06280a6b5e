"""A script that runs a vendor's compiled model once, in a child process of the driver.

It reads the models and the inputs from a folder that `dispatching` has filled, and writes the
outputs there.
"""

import sys
from pathlib import Path

import numpy as np


def main(folder: Path) -> None:
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator

    accelerators = HardwareAccelerator.NPU | HardwareAccelerator.CPU
    model = CompiledModel.from_file(str(folder / "model.tflite"), hardware_accel=accelerators)
    lender = CompiledModel.from_file(str(folder / "lender.tflite"), environment=model.environment)
    inputs, outputs = (list(np.load(folder / n).values()) for n in ("inputs.npz", "outputs.npz"))
    buffers = lender.create_input_buffers(0)
    fed, filled = buffers[: len(inputs)], buffers[len(inputs) :]
    for buffer, array in zip(fed, inputs, strict=True):
        buffer.write(array.ravel())
    model.run_by_index(0, fed, filled)
    pairs = zip(filled, outputs, strict=False)
    results = [buffer.read(like.size, like.dtype).reshape(like.shape) for buffer, like in pairs]
    np.savez(folder / "outputs.npz", *results)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
