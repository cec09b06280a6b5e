"""Saves and loads types, computations, values and client state.

The driver does both. A worker only reads the computations that its operator has approved.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedra.errors import FormatError, TypeCheckError
from fedra.language import pinning
from fedra.language.arguments import Arguments
from fedra.language.computation import Computation, TypedComputation
from fedra.language.state import ClientState
from fedra.language.state_storage import decode_state, encode_state
from fedra.paths import FilePath
from fedra.serialization import container
from fedra.serialization import stored_pb2 as pb
from fedra.serialization.buffers import Buffer, Buffers
from fedra.serialization.programs import decode_definition, encode_definition
from fedra.serialization.types import decode_type, encode_type
from fedra.serialization.values import decode_value, encode_value
from fedra.serialization.writing import write_atomically
from fedra.types import FunctionType, StructType, Type, to_type
from fedra.types.relations import require_assignable
from fedra.values.conversion import to_value
from fedra.values.reading import to_python
from fedra.values.value import Value

Stored = Type | TypedComputation | Value | ClientState


def dumps(x: Any, type: Any = None) -> bytes:
    """The bytes that `save` would write."""
    with _encoded(x, type) as pieces:
        return b"".join(pieces)


def loads(data: bytes | bytearray | memoryview) -> Any:
    """What `dumps` was given, as `load` would return it."""
    if isinstance(data, str | os.PathLike):
        raise TypeCheckError("loads takes bytes. For a file, use load.")
    return _as_python(_decode(data, "the data"))


def save(x: Any, path: FilePath, type: Any = None) -> None:
    """Writes a type, computation, value or `ClientState`. A failure leaves the file as it was.

    Args:
        x: What to store.
        path: The file to write.
        type: For a value, its type, which is otherwise inferred. For a computation, a function
            type that it must fit; a polymorphic one is traced for its parameter.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeCheckError("save takes what to store first, and then the path of the file.")
    with _encoded(x, type) as pieces:
        write_atomically(path, pieces)


def load(path: FilePath) -> Any:
    """Reads what `save` wrote, and runs none of it. Named structs become dicts, others tuples."""
    if not isinstance(path, str | os.PathLike):
        raise TypeCheckError("load takes the path of a file. For bytes, use loads.")
    return _as_python(read(path))


def read(path: FilePath) -> Stored:
    """Like `load`, but it leaves a value as a `Value`, which has its type."""
    location = Path(path).expanduser()
    with location.open("rb") as file:
        start = file.read(container.HEADER_SIZE)
        try:
            container.check_header(start)  # The wrong kind of file may be huge, so check first.
        except FormatError as error:
            raise _cannot_load(str(path), error) from None
        # Joining the rest to the start needs the memory twice, but a pipe cannot be read again.
        data = location.read_bytes() if file.seekable() else start + file.read()
    return _decode(data, str(path), location.parent)


@contextlib.contextmanager
def _encoded(x: Any, type_: Any) -> Iterator[list[Buffer]]:
    """Yields the bytes to store. If storing them fails, the workers' pins are released again."""
    if not isinstance(x, ClientState):
        yield _encode(x, type_)
        return
    versions = x._memory.versions
    pin = pinning.new_pin(versions)
    pieces = encode_state(x, pin)
    pinning.keep(versions, pin)
    try:
        yield pieces
    except OSError:
        pinning.undo(versions, pin)
        raise


def _encode(x: Any, type_: Any) -> list[Buffer]:
    buffers = Buffers()
    if isinstance(x, Type):
        document = pb.Document(type=encode_type(x))
    elif isinstance(x, Computation):
        document = pb.Document(computation=_encode_computation(_typed_as(x, type_), buffers))
    else:
        document = pb.Document(value=encode_value(to_value(x, type_), buffers))
    return container.wrap(document, buffers)


def _typed_as(computation: Computation, spec: Any) -> TypedComputation:
    """The computation, specialized to and checked against the function type `spec`, if given."""
    if spec is not None:
        expected = to_type(spec)
        if not isinstance(expected, FunctionType):
            raise TypeCheckError(f"The type of a computation is a function type, not {expected}.")
        computation = computation.specialize(*expected.children[:-1])
        require_assignable(expected, computation.type_signature, computation.__name__)
    return computation._typed()


def _encode_computation(computation: TypedComputation, buffers: Buffers) -> pb.Computation:
    arguments = computation.arguments
    return pb.Computation(
        definition=encode_definition(computation.definition, buffers),
        doc=computation.__doc__,
        argument_names=[name or "" for name in arguments.names],
        defaults=[
            pb.Computation.Default(name=name, value=encode_value(value, buffers))
            for name, value in arguments.defaults.items()
        ],
    )


def _decode(
    data: bytes | bytearray | memoryview, source: str, folder: Path | None = None
) -> Stored:
    try:
        document, buffers = container.unwrap(bytes(data))
        match document.WhichOneof("content"):
            case "type":
                return decode_type(document.type)
            case "computation":
                return _decode_computation(document.computation, buffers)
            case "client_state":
                return decode_state(document.client_state, buffers, folder)
            case "value":
                return decode_value(document.value, buffers)
        raise FormatError("It holds nothing that this version of Fedra knows. Upgrade Fedra.")
    except (FormatError, TypeCheckError) as error:
        raise _cannot_load(source, error) from None


def _decode_computation(message: pb.Computation, buffers: Buffers) -> TypedComputation:
    function = decode_definition(message.definition, buffers)
    parameter = function.type_signature.parameter
    names = tuple(name or None for name in message.argument_names)
    # The parameter is one argument, or else a struct that has a field for each.
    counts = {0} if parameter is None else {1}
    if isinstance(parameter, StructType) and parameter.names:
        counts.add(len(parameter.names))
    if len(names) not in counts:
        raise FormatError("A computation is damaged: its arguments do not fit its parameter.")
    defaults = {default.name: decode_value(default.value, buffers) for default in message.defaults}
    arguments = Arguments(parameter, names, defaults)
    return TypedComputation.of_definition(function, arguments, message.doc or None)


def _as_python(stored: Stored) -> Any:
    return to_python(stored) if isinstance(stored, Value) else stored


def _cannot_load(source: str, error: FormatError | TypeCheckError) -> FormatError:
    return FormatError(f"Cannot load {source}. {error.message}")
