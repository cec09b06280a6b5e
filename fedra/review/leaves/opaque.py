"""Counts the ops of the leaves whose graphs are not followed: StableHLO, .tflite and .pte."""

import collections
import importlib.util
import struct
from collections.abc import Iterator
from typing import Any

from fedra.errors import FormatError
from fedra.formats import executorch_programs, stablehlo_modules
from fedra.formats.effects import EXECUTORCH_FORMAT, LITERT_FORMAT, STABLEHLO_FORMAT
from fedra.ir.leaf import Leaf
from fedra.review.wording import quoted
from fedra.values.digests import digest_of

_KINDS = {
    STABLEHLO_FORMAT: "a JAX function (StableHLO)",
    LITERT_FORMAT: "a LiteRT model (.tflite)",
    EXECUTORCH_FORMAT: "an ExecuTorch model (.pte)",
}


def kind_of(leaf: Leaf) -> str:
    return _KINDS.get(leaf.format, f"code in the unknown format {quoted(leaf.format)}")


def op_counts(leaf: Leaf) -> collections.Counter[str]:
    """How often each op occurs. It is empty if the leaf cannot be read on this machine."""
    if leaf.format == STABLEHLO_FORMAT and importlib.util.find_spec("jax"):
        return collections.Counter(_stablehlo_ops(leaf.payload))
    if leaf.format == LITERT_FORMAT:
        return collections.Counter(_litert_ops(leaf.payload))
    if leaf.format == EXECUTORCH_FORMAT:
        method = executorch_programs.read(leaf.payload)
        return collections.Counter([*(op for op, _ in method.kernels), *method.delegates])
    return collections.Counter()


def contents(leaf: Leaf) -> Iterator[str]:
    yield f"{kind_of(leaf)} with the content #{digest_of(leaf.payload)[:8]}"
    yield from (f"the operation {quoted(op)}" for op in op_counts(leaf).elements())


def _stablehlo_ops(payload: bytes) -> Iterator[str]:
    module = stablehlo_modules.parse(payload)
    pending: list[Any] = [module.operation]
    for op in pending:
        pending += [inner.operation for region in op.regions for block in region for inner in block]
        dialect, _, name = op.name.partition(".")
        if dialect == "stablehlo" and name != "return":
            yield name


def _litert_ops(payload: bytes) -> Iterator[str]:
    from tensorflow.lite.python import schema_py_generated as schema

    from fedra.formats.litert_models import OP_NAMES

    try:
        model = schema.Model.GetRootAs(payload)
        graph = model.Subgraphs(0)
        for position in range(graph.OperatorsLength()):
            code = model.OperatorCodes(graph.Operators(position).OpcodeIndex())
            yield OP_NAMES.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "unknown")
    except (struct.error, AttributeError, IndexError, TypeError, ValueError):
        raise FormatError("A leaf is damaged: it is not a LiteRT model.") from None
