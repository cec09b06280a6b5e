"""`load_tff`, which reads a saved TFF computation on the driver and says why if it cannot."""

import os
from pathlib import Path
from typing import Literal

from fedra.compat.saved.evaluation import Evaluator
from fedra.errors import FormatError, TypeCheckError
from fedra.language.arguments import Arguments
from fedra.language.computation import Computation, TypedComputation
from fedra.paths import FilePath
from fedra.serialization.container import MAGIC

_LARGEST_MESSAGE = 2**31


def load_tff(
    source: FilePath | bytes | bytearray | memoryview,
    /,
    *,
    field_order: Literal["sorted", "declared"] | None = None,
) -> Computation:
    """Reads a computation that TensorFlow Federated saved, and runs none of it.

    The result is an ordinary computation. Named structs become dicts, and others tuples.

    Args:
        source: A file or its bytes, as `tff.framework.serialize_computation(computation)` and
            then `SerializeToString()` give them.
        field_order: How the TensorFlow code expects the fields of a dataset's elements, wherever
            its graph does not show that: "sorted" if it was traced with dicts, and "declared" if
            with namedtuples. The default is "sorted", with a warning.
    """
    if field_order not in (None, "sorted", "declared"):
        raise ValueError(f'field_order is "sorted" or "declared", not {field_order!r}.')
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise TypeCheckError(
            f"load_tff takes a path or bytes, not a {type(source).__name__}. "
            "For a protocol buffer, pass its SerializeToString()."
        )
    where = str(source) if isinstance(source, str | os.PathLike) else "the data"
    try:
        data = _read(source) if isinstance(source, str | os.PathLike) else bytes(source)
        if not data:
            raise FormatError("It is empty. Save it again.")
        if data.startswith(MAGIC):
            raise FormatError("Fedra saved it, not TensorFlow Federated. Use fedra.load.")
        closure = Evaluator(field_order).closure_of(data)
    except (FormatError, TypeCheckError) as error:
        raise FormatError(f"Cannot load {where}. {error.message}", detail=error.detail) from None
    except RecursionError:
        raise FormatError(
            f"Cannot load {where}. It is nested too deeply, or calls itself. "
            "Save its parts one by one, and compose them in Fedra."
        ) from None
    return TypedComputation(closure, Arguments.of_parameter(closure.type_signature.parameter), None)


def _read(source: FilePath) -> bytes:
    path = Path(source).expanduser()
    if path.is_dir():
        raise FormatError("It is a folder, not one file. For a SavedModel, use fedra.from_model.")
    if path.stat().st_size >= _LARGEST_MESSAGE:
        raise FormatError("It is larger than any protocol buffer, so it is some other file.")
    return path.read_bytes()
