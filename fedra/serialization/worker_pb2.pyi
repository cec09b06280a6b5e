from fedra.serialization import stored_pb2 as _stored_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Frame(_message.Message):
    __slots__ = ("sizes", "data", "mark", "receipt")
    SIZES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    mark: int
    receipt: int
    def __init__(self, sizes: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., mark: _Optional[int] = ..., receipt: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "version", "name", "refusal", "instance", "max_message_bytes", "cache_bytes", "backends", "revision", "lone_clients", "timeout", "needs_signed_peers")
    class LoneClientsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    BACKENDS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    LONE_CLIENTS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    NEEDS_SIGNED_PEERS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    version: str
    name: str
    refusal: str
    instance: str
    max_message_bytes: int
    cache_bytes: int
    backends: _containers.RepeatedScalarFieldContainer[str]
    revision: int
    lone_clients: _containers.ScalarMap[str, str]
    timeout: float
    needs_signed_peers: bool
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., name: _Optional[str] = ..., refusal: _Optional[str] = ..., instance: _Optional[str] = ..., max_message_bytes: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., backends: _Optional[_Iterable[str]] = ..., revision: _Optional[int] = ..., lone_clients: _Optional[_Mapping[str, str]] = ..., timeout: _Optional[float] = ..., needs_signed_peers: bool = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("operations", "releases")
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    operations: _containers.RepeatedCompositeFieldContainer[Operation]
    releases: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, operations: _Optional[_Iterable[_Union[Operation, _Mapping]]] = ..., releases: _Optional[_Iterable[int]] = ...) -> None: ...

class Operation(_message.Message):
    __slots__ = ("id", "value", "definition", "stage", "view", "call", "struct", "selection", "compute", "cancel", "compute_call", "buffers", "is_transient")
    class Stage(_message.Message):
        __slots__ = ("definition", "index")
        DEFINITION_FIELD_NUMBER: _ClassVar[int]
        INDEX_FIELD_NUMBER: _ClassVar[int]
        definition: int
        index: int
        def __init__(self, definition: _Optional[int] = ..., index: _Optional[int] = ...) -> None: ...
    class View(_message.Message):
        __slots__ = ("kind", "json")
        KIND_FIELD_NUMBER: _ClassVar[int]
        JSON_FIELD_NUMBER: _ClassVar[int]
        kind: str
        json: str
        def __init__(self, kind: _Optional[str] = ..., json: _Optional[str] = ...) -> None: ...
    class Call(_message.Message):
        __slots__ = ("function", "argument")
        FUNCTION_FIELD_NUMBER: _ClassVar[int]
        ARGUMENT_FIELD_NUMBER: _ClassVar[int]
        function: int
        argument: int
        def __init__(self, function: _Optional[int] = ..., argument: _Optional[int] = ...) -> None: ...
    class ComputeCall(_message.Message):
        __slots__ = ("function", "argument")
        FUNCTION_FIELD_NUMBER: _ClassVar[int]
        ARGUMENT_FIELD_NUMBER: _ClassVar[int]
        function: int
        argument: _stored_pb2.Value
        def __init__(self, function: _Optional[int] = ..., argument: _Optional[_Union[_stored_pb2.Value, _Mapping]] = ...) -> None: ...
    class Struct(_message.Message):
        __slots__ = ("elements", "names")
        ELEMENTS_FIELD_NUMBER: _ClassVar[int]
        NAMES_FIELD_NUMBER: _ClassVar[int]
        elements: _containers.RepeatedScalarFieldContainer[int]
        names: _stored_pb2.Names
        def __init__(self, elements: _Optional[_Iterable[int]] = ..., names: _Optional[_Union[_stored_pb2.Names, _Mapping]] = ...) -> None: ...
    class Selection(_message.Message):
        __slots__ = ("source", "index")
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        INDEX_FIELD_NUMBER: _ClassVar[int]
        source: int
        index: int
        def __init__(self, source: _Optional[int] = ..., index: _Optional[int] = ...) -> None: ...
    class Plain(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    DEFINITION_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    STRUCT_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_CALL_FIELD_NUMBER: _ClassVar[int]
    BUFFERS_FIELD_NUMBER: _ClassVar[int]
    IS_TRANSIENT_FIELD_NUMBER: _ClassVar[int]
    id: int
    value: _stored_pb2.Value
    definition: _stored_pb2.Definition
    stage: Operation.Stage
    view: Operation.View
    call: Operation.Call
    struct: Operation.Struct
    selection: Operation.Selection
    compute: int
    cancel: Operation.Plain
    compute_call: Operation.ComputeCall
    buffers: int
    is_transient: bool
    def __init__(self, id: _Optional[int] = ..., value: _Optional[_Union[_stored_pb2.Value, _Mapping]] = ..., definition: _Optional[_Union[_stored_pb2.Definition, _Mapping]] = ..., stage: _Optional[_Union[Operation.Stage, _Mapping]] = ..., view: _Optional[_Union[Operation.View, _Mapping]] = ..., call: _Optional[_Union[Operation.Call, _Mapping]] = ..., struct: _Optional[_Union[Operation.Struct, _Mapping]] = ..., selection: _Optional[_Union[Operation.Selection, _Mapping]] = ..., compute: _Optional[int] = ..., cancel: _Optional[_Union[Operation.Plain, _Mapping]] = ..., compute_call: _Optional[_Union[Operation.ComputeCall, _Mapping]] = ..., buffers: _Optional[int] = ..., is_transient: bool = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("id", "value", "error", "draining", "farewell", "stages", "cache_hits")
    ID_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    FAREWELL_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    id: int
    value: _stored_pb2.Value
    error: Error
    draining: Operation.Plain
    farewell: Error
    stages: _containers.RepeatedCompositeFieldContainer[StageRun]
    cache_hits: int
    def __init__(self, id: _Optional[int] = ..., value: _Optional[_Union[_stored_pb2.Value, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., draining: _Optional[_Union[Operation.Plain, _Mapping]] = ..., farewell: _Optional[_Union[Error, _Mapping]] = ..., stages: _Optional[_Iterable[_Union[StageRun, _Mapping]]] = ..., cache_hits: _Optional[int] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("kind", "message", "detail", "client_number", "client_name")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    CLIENT_NUMBER_FIELD_NUMBER: _ClassVar[int]
    CLIENT_NAME_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    detail: str
    client_number: int
    client_name: str
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ..., detail: _Optional[str] = ..., client_number: _Optional[int] = ..., client_name: _Optional[str] = ...) -> None: ...

class StageRun(_message.Message):
    __slots__ = ("stage", "path", "backends", "clients", "graph_calls", "seconds", "devices", "fallbacks")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    BACKENDS_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_CALLS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    stage: int
    path: str
    backends: _containers.RepeatedScalarFieldContainer[str]
    clients: int
    graph_calls: int
    seconds: float
    devices: _containers.RepeatedScalarFieldContainer[str]
    fallbacks: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, stage: _Optional[int] = ..., path: _Optional[str] = ..., backends: _Optional[_Iterable[str]] = ..., clients: _Optional[int] = ..., graph_calls: _Optional[int] = ..., seconds: _Optional[float] = ..., devices: _Optional[_Iterable[str]] = ..., fallbacks: _Optional[_Iterable[str]] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("name", "version", "protocol", "backends", "datasets", "releases", "min_rows", "approved_programs", "sessions", "handles", "value_bytes", "cache_bytes", "cache_entries", "running", "program_bytes")
    class Dataset(_message.Message):
        __slots__ = ("name", "clients", "columns")
        NAME_FIELD_NUMBER: _ClassVar[int]
        CLIENTS_FIELD_NUMBER: _ClassVar[int]
        COLUMNS_FIELD_NUMBER: _ClassVar[int]
        name: str
        clients: int
        columns: _containers.RepeatedCompositeFieldContainer[WorkerStatus.Column]
        def __init__(self, name: _Optional[str] = ..., clients: _Optional[int] = ..., columns: _Optional[_Iterable[_Union[WorkerStatus.Column, _Mapping]]] = ...) -> None: ...
    class Column(_message.Message):
        __slots__ = ("name", "type")
        NAME_FIELD_NUMBER: _ClassVar[int]
        TYPE_FIELD_NUMBER: _ClassVar[int]
        name: str
        type: str
        def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    BACKENDS_FIELD_NUMBER: _ClassVar[int]
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    MIN_ROWS_FIELD_NUMBER: _ClassVar[int]
    APPROVED_PROGRAMS_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    VALUE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    protocol: int
    backends: _containers.RepeatedScalarFieldContainer[str]
    datasets: _containers.RepeatedCompositeFieldContainer[WorkerStatus.Dataset]
    releases: _containers.RepeatedScalarFieldContainer[str]
    min_rows: int
    approved_programs: int
    sessions: int
    handles: int
    value_bytes: int
    cache_bytes: int
    cache_entries: int
    running: int
    program_bytes: int
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ..., protocol: _Optional[int] = ..., backends: _Optional[_Iterable[str]] = ..., datasets: _Optional[_Iterable[_Union[WorkerStatus.Dataset, _Mapping]]] = ..., releases: _Optional[_Iterable[str]] = ..., min_rows: _Optional[int] = ..., approved_programs: _Optional[int] = ..., sessions: _Optional[int] = ..., handles: _Optional[int] = ..., value_bytes: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., cache_entries: _Optional[int] = ..., running: _Optional[int] = ..., program_bytes: _Optional[int] = ...) -> None: ...
