from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Placement(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PLACEMENT_UNSPECIFIED: _ClassVar[Placement]
    CLIENTS: _ClassVar[Placement]
    SERVER: _ClassVar[Placement]
PLACEMENT_UNSPECIFIED: Placement
CLIENTS: Placement
SERVER: Placement

class Document(_message.Message):
    __slots__ = ("type", "computation", "value", "client_state")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    COMPUTATION_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_STATE_FIELD_NUMBER: _ClassVar[int]
    type: Type
    computation: Computation
    value: Value
    client_state: ClientState
    def __init__(self, type: _Optional[_Union[Type, _Mapping]] = ..., computation: _Optional[_Union[Computation, _Mapping]] = ..., value: _Optional[_Union[Value, _Mapping]] = ..., client_state: _Optional[_Union[ClientState, _Mapping]] = ...) -> None: ...

class Type(_message.Message):
    __slots__ = ("nodes",)
    NODES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[TypeNode]
    def __init__(self, nodes: _Optional[_Iterable[_Union[TypeNode, _Mapping]]] = ...) -> None: ...

class TypeNode(_message.Message):
    __slots__ = ("tensor", "struct", "sequence", "function", "federated", "abstract", "placement")
    class Tensor(_message.Message):
        __slots__ = ("dtype", "dims", "unknown_rank")
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        DIMS_FIELD_NUMBER: _ClassVar[int]
        UNKNOWN_RANK_FIELD_NUMBER: _ClassVar[int]
        dtype: str
        dims: _containers.RepeatedScalarFieldContainer[int]
        unknown_rank: bool
        def __init__(self, dtype: _Optional[str] = ..., dims: _Optional[_Iterable[int]] = ..., unknown_rank: bool = ...) -> None: ...
    class Federated(_message.Message):
        __slots__ = ("placement", "all_equal")
        PLACEMENT_FIELD_NUMBER: _ClassVar[int]
        ALL_EQUAL_FIELD_NUMBER: _ClassVar[int]
        placement: Placement
        all_equal: bool
        def __init__(self, placement: _Optional[_Union[Placement, str]] = ..., all_equal: bool = ...) -> None: ...
    class Function(_message.Message):
        __slots__ = ("has_parameter",)
        HAS_PARAMETER_FIELD_NUMBER: _ClassVar[int]
        has_parameter: bool
        def __init__(self, has_parameter: bool = ...) -> None: ...
    class Plain(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    STRUCT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    FEDERATED_FIELD_NUMBER: _ClassVar[int]
    ABSTRACT_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    tensor: TypeNode.Tensor
    struct: Names
    sequence: TypeNode.Plain
    function: TypeNode.Function
    federated: TypeNode.Federated
    abstract: str
    placement: TypeNode.Plain
    def __init__(self, tensor: _Optional[_Union[TypeNode.Tensor, _Mapping]] = ..., struct: _Optional[_Union[Names, _Mapping]] = ..., sequence: _Optional[_Union[TypeNode.Plain, _Mapping]] = ..., function: _Optional[_Union[TypeNode.Function, _Mapping]] = ..., federated: _Optional[_Union[TypeNode.Federated, _Mapping]] = ..., abstract: _Optional[str] = ..., placement: _Optional[_Union[TypeNode.Plain, _Mapping]] = ...) -> None: ...

class Names(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("type", "arrays")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    type: Type
    arrays: _containers.RepeatedCompositeFieldContainer[Array]
    def __init__(self, type: _Optional[_Union[Type, _Mapping]] = ..., arrays: _Optional[_Iterable[_Union[Array, _Mapping]]] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("dtype", "buffer", "lengths_buffer")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_BUFFER_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    buffer: int
    lengths_buffer: int
    def __init__(self, dtype: _Optional[str] = ..., buffer: _Optional[int] = ..., lengths_buffer: _Optional[int] = ...) -> None: ...

class ClientState(_message.Message):
    __slots__ = ("default", "clients", "versions", "pin", "database", "numbers_namesakes")
    class VersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class DatabaseVersion(_message.Message):
        __slots__ = ("token", "clients", "is_written")
        TOKEN_FIELD_NUMBER: _ClassVar[int]
        CLIENTS_FIELD_NUMBER: _ClassVar[int]
        IS_WRITTEN_FIELD_NUMBER: _ClassVar[int]
        token: str
        clients: int
        is_written: bool
        def __init__(self, token: _Optional[str] = ..., clients: _Optional[int] = ..., is_written: bool = ...) -> None: ...
    DEFAULT_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    DATABASE_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_NAMESAKES_FIELD_NUMBER: _ClassVar[int]
    default: Value
    clients: Value
    versions: _containers.ScalarMap[str, str]
    pin: str
    database: ClientState.DatabaseVersion
    numbers_namesakes: bool
    def __init__(self, default: _Optional[_Union[Value, _Mapping]] = ..., clients: _Optional[_Union[Value, _Mapping]] = ..., versions: _Optional[_Mapping[str, str]] = ..., pin: _Optional[str] = ..., database: _Optional[_Union[ClientState.DatabaseVersion, _Mapping]] = ..., numbers_namesakes: bool = ...) -> None: ...

class Computation(_message.Message):
    __slots__ = ("definition", "doc", "argument_names", "defaults")
    class Default(_message.Message):
        __slots__ = ("name", "value")
        NAME_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        name: str
        value: Value
        def __init__(self, name: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...
    DEFINITION_FIELD_NUMBER: _ClassVar[int]
    DOC_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_NAMES_FIELD_NUMBER: _ClassVar[int]
    DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    definition: Definition
    doc: str
    argument_names: _containers.RepeatedScalarFieldContainer[str]
    defaults: _containers.RepeatedCompositeFieldContainer[Computation.Default]
    def __init__(self, definition: _Optional[_Union[Definition, _Mapping]] = ..., doc: _Optional[str] = ..., argument_names: _Optional[_Iterable[str]] = ..., defaults: _Optional[_Iterable[_Union[Computation.Default, _Mapping]]] = ...) -> None: ...

class Definition(_message.Message):
    __slots__ = ("functions",)
    FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    functions: _containers.RepeatedCompositeFieldContainer[Function]
    def __init__(self, functions: _Optional[_Iterable[_Union[Function, _Mapping]]] = ...) -> None: ...

class Function(_message.Message):
    __slots__ = ("name", "leaf", "program")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LEAF_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    name: str
    leaf: Leaf
    program: Program
    def __init__(self, name: _Optional[str] = ..., leaf: _Optional[_Union[Leaf, _Mapping]] = ..., program: _Optional[_Union[Program, _Mapping]] = ...) -> None: ...

class Leaf(_message.Message):
    __slots__ = ("type", "format", "payload_buffer")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BUFFER_FIELD_NUMBER: _ClassVar[int]
    type: Type
    format: str
    payload_buffer: int
    def __init__(self, type: _Optional[_Union[Type, _Mapping]] = ..., format: _Optional[str] = ..., payload_buffer: _Optional[int] = ...) -> None: ...

class Program(_message.Message):
    __slots__ = ("equations", "result")
    EQUATIONS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    equations: _containers.RepeatedCompositeFieldContainer[Equation]
    result: int
    def __init__(self, equations: _Optional[_Iterable[_Union[Equation, _Mapping]]] = ..., result: _Optional[int] = ...) -> None: ...

class Equation(_message.Message):
    __slots__ = ("operator", "operands", "type", "value", "function", "names", "index", "placement")
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    operator: str
    operands: _containers.RepeatedScalarFieldContainer[int]
    type: Type
    value: Value
    function: int
    names: Names
    index: int
    placement: Placement
    def __init__(self, operator: _Optional[str] = ..., operands: _Optional[_Iterable[int]] = ..., type: _Optional[_Union[Type, _Mapping]] = ..., value: _Optional[_Union[Value, _Mapping]] = ..., function: _Optional[int] = ..., names: _Optional[_Union[Names, _Mapping]] = ..., index: _Optional[int] = ..., placement: _Optional[_Union[Placement, str]] = ...) -> None: ...
