"""The ExecuTorch backend, on a driver or a worker.

It runs .pte programs. It does so in a child process, because a kernel may abort.
"""

import sys
from collections.abc import Mapping
from typing import ClassVar

import attrs

from fedra.backends import options
from fedra.backends.compiling import CompilingBackend, Inputs, inputs_of
from fedra.backends.edge.isolated.engines import engine
from fedra.backends.options import option
from fedra.backends.protocol import Executable
from fedra.errors import BackendError
from fedra.formats import executorch_programs
from fedra.formats.effects import EXECUTORCH_FORMAT, effects_of
from fedra.formats.executorch_programs import METHOD
from fedra.ir.leaf import Effect, Leaf
from fedra.types import dtypes
from fedra.types.relations import tensors_of


@attrs.frozen(kw_only=True, cache_hash=True)
class ExecuTorch(CompilingBackend):
    """The backend that runs .pte programs. `fedra backends show executorch` lists its options."""

    name: ClassVar[str] = "executorch"
    formats: ClassVar[tuple[str, ...]] = (EXECUTORCH_FORMAT,)
    libraries: ClassVar[Mapping[str, str]] = {"executorch": "executorch", "torch": "torch"}

    # It compiles nothing and takes only whole programs, so these are not options here.
    cache_dir: None = attrs.field(default=None, init=False, repr=False)
    partition: bool = attrs.field(default=False, init=False, repr=False)
    threads: int = option(options.COUNT, 1, "How many threads share one call.")

    def why_not(self, leaf: Leaf) -> str | None:
        if reason := super().why_not(leaf):
            return reason
        tensors = (*inputs_of(leaf), *tensors_of(leaf.type_signature.result))
        has_bfloat16 = any(dtypes.name_of(tensor.dtype) == "bfloat16" for tensor in tensors)
        return "it cannot pass bfloat16 in or out" if has_bfloat16 else None

    def translate(self, leaf: Leaf, inputs: Inputs) -> bytes:
        return leaf.payload

    def load(self, artifact: bytes, leaf: Leaf, inputs: Inputs) -> Executable:
        _require_within_bounds(inputs, executorch_programs.read(artifact))
        settings = {"method": METHOD, "threads": self.threads}
        is_stateful = bool(effects_of(leaf) & Effect.LOCAL_STATE)
        return engine(self.name, sys.executable, settings).load(artifact, is_stateful)

    def _translated_for(self, leaf: Leaf, inputs: Inputs) -> Inputs:
        return inputs_of(leaf)


def _require_within_bounds(inputs: Inputs, method: executorch_programs.Method) -> None:
    for tensor, bounds in zip(inputs, method.largest_inputs, strict=False):
        if method.delegates and 0 in (tensor.shape or ()):  # XNNPACK would abort.
            raise BackendError("it cannot run on an empty tensor. Pass the rows in batches")
        if any((size or 0) > most for size, most in zip(tensor.shape or (), bounds, strict=False)):
            raise BackendError(
                f"the model failed, since it takes at most {list(bounds)} for an input. Use "
                "smaller batches, or compile it with a larger max_batch_size",
                detail=f"It was given {tensor}.",
            )
