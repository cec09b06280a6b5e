"""Reads and runs .tflite files with LiteRT alone, as the program on a device would."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def ops_in(path):
    """Each op's name, with the details of the tensors that it reads and of the one it gives."""
    interpreter = Interpreter(str(path))
    tensors = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}
    return [
        (op["op_name"], [tensors.get(index) for index in op["inputs"]], tensors[op["outputs"][0]])
        for op in interpreter._get_ops_details()
    ]


def kinds_in(path):
    return [f"{name} {output['dtype'].__name__}" for name, _, output in ops_in(path)]


def run_signature(path, x):
    runner = Interpreter(str(path)).get_signature_runner()
    (name,) = runner.get_input_details()
    (result,) = runner(**{name: x}).values()
    return result


def run_on_integers(path, x):
    """Runs a file that must take and give int8, with the scales that it declares."""
    interpreter = Interpreter(str(path))
    (into,), (out,) = interpreter.get_input_details(), interpreter.get_output_details()
    assert into["dtype"] == out["dtype"] == np.int8
    scale, zero = into["quantization"]
    result = run_signature(path, np.clip(np.rint(x / scale) + zero, -128, 127).astype(np.int8))
    scale, zero = out["quantization"]
    return (result.astype(np.float32) - zero) * scale
