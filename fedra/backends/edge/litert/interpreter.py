"""Runs a .tflite model on inputs of fixed shapes, on a driver, a worker or a child process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import interpreter as litert

from fedra.backends.protocol import Cancellation
from fedra.errors import BackendError

_RESOLVERS = {
    "xnnpack": litert.OpResolverType.BUILTIN,
    "builtin": litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": litert.OpResolverType.BUILTIN_REF,
}


class Interpreter:
    """An executable for a .tflite model, which only one thread may use at a time.

    Args:
        show: If given, it gets a line about the output of each op that has run.
    """

    def __init__(
        self,
        model: bytes,
        shapes: Sequence[Sequence[int | None]],
        *,
        threads: int,
        kernels: str,
        delegate: str | None,
        delegate_options: Mapping[str, str],
        show: Callable[[str], None] | None,
    ) -> None:
        self._show = show
        if show and kernels == "xnnpack":
            kernels = "builtin"  # XNNPACK does not expose the tensors between its ops.
        self._engine = engine = litert.Interpreter(
            model_content=model,
            num_threads=threads,
            experimental_op_resolver_type=_RESOLVERS[kernels],
            experimental_delegates=[_delegate(delegate, delegate_options)] if delegate else None,
            experimental_preserve_all_tensors=show is not None,
        )
        self._inputs = [tensor["index"] for tensor in engine.get_input_details()]
        self._outputs = [tensor["index"] for tensor in engine.get_output_details()]
        for tensor, shape in zip(engine.get_input_details(), shapes, strict=True):
            if tensor["shape"].tolist() != list(shape):
                engine.resize_tensor_input(tensor["index"], shape, strict=True)
        engine.allocate_tensors()

    def __call__(self, arguments: Sequence[Any], _: Cancellation | None = None) -> list[np.ndarray]:
        for index, argument in zip(self._inputs, arguments, strict=True):
            if argument.size:
                self._engine.set_tensor(index, argument)
        self._engine.invoke()
        if self._show is not None:
            for op in self._engine._get_ops_details():
                for index in op["outputs"]:
                    self._show(f"{op['op_name']} gave {_described(self._read(index))}")
        return list(map(self._read, self._outputs))

    def _read(self, index: int) -> np.ndarray:
        try:
            return np.asarray(self._engine.get_tensor(index))
        except ValueError:
            # An empty tensor has no memory to read.
            tensor = next(t for t in self._engine.get_tensor_details() if t["index"] == index)
            if tensor["shape"].all():
                raise
            return np.empty(tensor["shape"], tensor["dtype"])


def _delegate(library: str, options: Mapping[str, str]) -> Any:
    try:
        return litert.load_delegate(library, dict(options))
    except (AttributeError, OSError, ValueError) as error:
        raise BackendError("its delegate cannot be loaded", detail=str(error).strip()) from None


def _described(array: np.ndarray) -> str:
    shape = f"{array.dtype}{list(array.shape)}"
    return f"{shape} from {array.min():.6g} to {array.max():.6g}" if array.size else shape
