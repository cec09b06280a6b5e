from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Expression(_message.Message):
    __slots__ = ("type", "graph", "intrinsic", "function", "block", "reference", "call", "struct", "selection", "data", "placement", "hlo", "literal")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    INTRINSIC_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    STRUCT_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    HLO_FIELD_NUMBER: _ClassVar[int]
    LITERAL_FIELD_NUMBER: _ClassVar[int]
    type: bytes
    graph: Graph
    intrinsic: Text
    function: Lambda
    block: Block
    reference: Text
    call: Call
    struct: Fields
    selection: Selection
    data: bytes
    placement: Text
    hlo: Hlo
    literal: Literal
    def __init__(self, type: _Optional[bytes] = ..., graph: _Optional[_Union[Graph, _Mapping]] = ..., intrinsic: _Optional[_Union[Text, _Mapping]] = ..., function: _Optional[_Union[Lambda, _Mapping]] = ..., block: _Optional[_Union[Block, _Mapping]] = ..., reference: _Optional[_Union[Text, _Mapping]] = ..., call: _Optional[_Union[Call, _Mapping]] = ..., struct: _Optional[_Union[Fields, _Mapping]] = ..., selection: _Optional[_Union[Selection, _Mapping]] = ..., data: _Optional[bytes] = ..., placement: _Optional[_Union[Text, _Mapping]] = ..., hlo: _Optional[_Union[Hlo, _Mapping]] = ..., literal: _Optional[_Union[Literal, _Mapping]] = ...) -> None: ...

class Text(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class Field(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: bytes
    def __init__(self, name: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...

class Fields(_message.Message):
    __slots__ = ("fields",)
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    fields: _containers.RepeatedCompositeFieldContainer[Field]
    def __init__(self, fields: _Optional[_Iterable[_Union[Field, _Mapping]]] = ...) -> None: ...

class Lambda(_message.Message):
    __slots__ = ("parameter", "body")
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    parameter: str
    body: bytes
    def __init__(self, parameter: _Optional[str] = ..., body: _Optional[bytes] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("locals", "result")
    LOCALS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    locals: _containers.RepeatedCompositeFieldContainer[Field]
    result: bytes
    def __init__(self, locals: _Optional[_Iterable[_Union[Field, _Mapping]]] = ..., result: _Optional[bytes] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("function", "argument")
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_FIELD_NUMBER: _ClassVar[int]
    function: bytes
    argument: bytes
    def __init__(self, function: _Optional[bytes] = ..., argument: _Optional[bytes] = ...) -> None: ...

class Selection(_message.Message):
    __slots__ = ("source", "index")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    source: bytes
    index: int
    def __init__(self, source: _Optional[bytes] = ..., index: _Optional[int] = ...) -> None: ...

class Type(_message.Message):
    __slots__ = ("function", "struct", "sequence", "tensor", "abstract", "placement", "federated")
    class Function(_message.Message):
        __slots__ = ("parameter", "result")
        PARAMETER_FIELD_NUMBER: _ClassVar[int]
        RESULT_FIELD_NUMBER: _ClassVar[int]
        parameter: bytes
        result: bytes
        def __init__(self, parameter: _Optional[bytes] = ..., result: _Optional[bytes] = ...) -> None: ...
    class Sequence(_message.Message):
        __slots__ = ("element",)
        ELEMENT_FIELD_NUMBER: _ClassVar[int]
        element: bytes
        def __init__(self, element: _Optional[bytes] = ...) -> None: ...
    class Tensor(_message.Message):
        __slots__ = ("dtype", "dims", "unknown_rank")
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        DIMS_FIELD_NUMBER: _ClassVar[int]
        UNKNOWN_RANK_FIELD_NUMBER: _ClassVar[int]
        dtype: int
        dims: _containers.RepeatedScalarFieldContainer[int]
        unknown_rank: bool
        def __init__(self, dtype: _Optional[int] = ..., dims: _Optional[_Iterable[int]] = ..., unknown_rank: bool = ...) -> None: ...
    class Place(_message.Message):
        __slots__ = ("placement",)
        PLACEMENT_FIELD_NUMBER: _ClassVar[int]
        placement: Text
        def __init__(self, placement: _Optional[_Union[Text, _Mapping]] = ...) -> None: ...
    class Federated(_message.Message):
        __slots__ = ("place", "all_equal", "member")
        PLACE_FIELD_NUMBER: _ClassVar[int]
        ALL_EQUAL_FIELD_NUMBER: _ClassVar[int]
        MEMBER_FIELD_NUMBER: _ClassVar[int]
        place: Type.Place
        all_equal: bool
        member: bytes
        def __init__(self, place: _Optional[_Union[Type.Place, _Mapping]] = ..., all_equal: bool = ..., member: _Optional[bytes] = ...) -> None: ...
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    STRUCT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    ABSTRACT_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    FEDERATED_FIELD_NUMBER: _ClassVar[int]
    function: Type.Function
    struct: Fields
    sequence: Type.Sequence
    tensor: Type.Tensor
    abstract: Text
    placement: bytes
    federated: Type.Federated
    def __init__(self, function: _Optional[_Union[Type.Function, _Mapping]] = ..., struct: _Optional[_Union[Fields, _Mapping]] = ..., sequence: _Optional[_Union[Type.Sequence, _Mapping]] = ..., tensor: _Optional[_Union[Type.Tensor, _Mapping]] = ..., abstract: _Optional[_Union[Text, _Mapping]] = ..., placement: _Optional[bytes] = ..., federated: _Optional[_Union[Type.Federated, _Mapping]] = ...) -> None: ...

class Packed(_message.Message):
    __slots__ = ("type_url", "value")
    TYPE_URL_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    type_url: str
    value: bytes
    def __init__(self, type_url: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...

class Bindings(_message.Message):
    __slots__ = ("elements",)
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    elements: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, elements: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ("graph", "parameter", "result", "initializer", "session_token")
    class Dataset(_message.Message):
        __slots__ = ("variant", "serialized")
        VARIANT_FIELD_NUMBER: _ClassVar[int]
        SERIALIZED_FIELD_NUMBER: _ClassVar[int]
        variant: str
        serialized: str
        def __init__(self, variant: _Optional[str] = ..., serialized: _Optional[str] = ...) -> None: ...
    class Binding(_message.Message):
        __slots__ = ("struct", "tensor", "sequence")
        STRUCT_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        SEQUENCE_FIELD_NUMBER: _ClassVar[int]
        struct: Bindings
        tensor: Text
        sequence: Graph.Dataset
        def __init__(self, struct: _Optional[_Union[Bindings, _Mapping]] = ..., tensor: _Optional[_Union[Text, _Mapping]] = ..., sequence: _Optional[_Union[Graph.Dataset, _Mapping]] = ...) -> None: ...
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    INITIALIZER_FIELD_NUMBER: _ClassVar[int]
    SESSION_TOKEN_FIELD_NUMBER: _ClassVar[int]
    graph: Packed
    parameter: bytes
    result: bytes
    initializer: str
    session_token: str
    def __init__(self, graph: _Optional[_Union[Packed, _Mapping]] = ..., parameter: _Optional[bytes] = ..., result: _Optional[bytes] = ..., initializer: _Optional[str] = ..., session_token: _Optional[str] = ...) -> None: ...

class Hlo(_message.Message):
    __slots__ = ("module", "parameter", "result")
    class Position(_message.Message):
        __slots__ = ("index",)
        INDEX_FIELD_NUMBER: _ClassVar[int]
        index: int
        def __init__(self, index: _Optional[int] = ...) -> None: ...
    class Binding(_message.Message):
        __slots__ = ("struct", "tensor")
        STRUCT_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        struct: Bindings
        tensor: Hlo.Position
        def __init__(self, struct: _Optional[_Union[Bindings, _Mapping]] = ..., tensor: _Optional[_Union[Hlo.Position, _Mapping]] = ...) -> None: ...
    MODULE_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    module: Packed
    parameter: bytes
    result: bytes
    def __init__(self, module: _Optional[_Union[Packed, _Mapping]] = ..., parameter: _Optional[bytes] = ..., result: _Optional[bytes] = ...) -> None: ...

class Literal(_message.Message):
    __slots__ = ("array",)
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    array: Array
    def __init__(self, array: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("dtype", "shape", "of_bool", "of_int8", "of_int16", "of_int32", "of_int64", "of_uint8", "of_uint16", "of_uint32", "of_uint64", "of_float16", "of_float32", "of_float64", "of_complex64", "of_complex128", "of_str", "of_bfloat16", "raw")
    class Shape(_message.Message):
        __slots__ = ("dims",)
        DIMS_FIELD_NUMBER: _ClassVar[int]
        dims: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, dims: _Optional[_Iterable[int]] = ...) -> None: ...
    class Signed(_message.Message):
        __slots__ = ("values",)
        VALUES_FIELD_NUMBER: _ClassVar[int]
        values: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, values: _Optional[_Iterable[int]] = ...) -> None: ...
    class Unsigned(_message.Message):
        __slots__ = ("values",)
        VALUES_FIELD_NUMBER: _ClassVar[int]
        values: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, values: _Optional[_Iterable[int]] = ...) -> None: ...
    class Floats(_message.Message):
        __slots__ = ("values",)
        VALUES_FIELD_NUMBER: _ClassVar[int]
        values: _containers.RepeatedScalarFieldContainer[float]
        def __init__(self, values: _Optional[_Iterable[float]] = ...) -> None: ...
    class Doubles(_message.Message):
        __slots__ = ("values",)
        VALUES_FIELD_NUMBER: _ClassVar[int]
        values: _containers.RepeatedScalarFieldContainer[float]
        def __init__(self, values: _Optional[_Iterable[float]] = ...) -> None: ...
    class Strings(_message.Message):
        __slots__ = ("values",)
        VALUES_FIELD_NUMBER: _ClassVar[int]
        values: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, values: _Optional[_Iterable[bytes]] = ...) -> None: ...
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    OF_BOOL_FIELD_NUMBER: _ClassVar[int]
    OF_INT8_FIELD_NUMBER: _ClassVar[int]
    OF_INT16_FIELD_NUMBER: _ClassVar[int]
    OF_INT32_FIELD_NUMBER: _ClassVar[int]
    OF_INT64_FIELD_NUMBER: _ClassVar[int]
    OF_UINT8_FIELD_NUMBER: _ClassVar[int]
    OF_UINT16_FIELD_NUMBER: _ClassVar[int]
    OF_UINT32_FIELD_NUMBER: _ClassVar[int]
    OF_UINT64_FIELD_NUMBER: _ClassVar[int]
    OF_FLOAT16_FIELD_NUMBER: _ClassVar[int]
    OF_FLOAT32_FIELD_NUMBER: _ClassVar[int]
    OF_FLOAT64_FIELD_NUMBER: _ClassVar[int]
    OF_COMPLEX64_FIELD_NUMBER: _ClassVar[int]
    OF_COMPLEX128_FIELD_NUMBER: _ClassVar[int]
    OF_STR_FIELD_NUMBER: _ClassVar[int]
    OF_BFLOAT16_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    dtype: int
    shape: Array.Shape
    of_bool: Array.Unsigned
    of_int8: Array.Signed
    of_int16: Array.Signed
    of_int32: Array.Signed
    of_int64: Array.Signed
    of_uint8: Array.Signed
    of_uint16: Array.Signed
    of_uint32: Array.Unsigned
    of_uint64: Array.Unsigned
    of_float16: Array.Signed
    of_float32: Array.Floats
    of_float64: Array.Doubles
    of_complex64: Array.Floats
    of_complex128: Array.Doubles
    of_str: Array.Strings
    of_bfloat16: Array.Signed
    raw: bytes
    def __init__(self, dtype: _Optional[int] = ..., shape: _Optional[_Union[Array.Shape, _Mapping]] = ..., of_bool: _Optional[_Union[Array.Unsigned, _Mapping]] = ..., of_int8: _Optional[_Union[Array.Signed, _Mapping]] = ..., of_int16: _Optional[_Union[Array.Signed, _Mapping]] = ..., of_int32: _Optional[_Union[Array.Signed, _Mapping]] = ..., of_int64: _Optional[_Union[Array.Signed, _Mapping]] = ..., of_uint8: _Optional[_Union[Array.Signed, _Mapping]] = ..., of_uint16: _Optional[_Union[Array.Signed, _Mapping]] = ..., of_uint32: _Optional[_Union[Array.Unsigned, _Mapping]] = ..., of_uint64: _Optional[_Union[Array.Unsigned, _Mapping]] = ..., of_float16: _Optional[_Union[Array.Signed, _Mapping]] = ..., of_float32: _Optional[_Union[Array.Floats, _Mapping]] = ..., of_float64: _Optional[_Union[Array.Doubles, _Mapping]] = ..., of_complex64: _Optional[_Union[Array.Floats, _Mapping]] = ..., of_complex128: _Optional[_Union[Array.Doubles, _Mapping]] = ..., of_str: _Optional[_Union[Array.Strings, _Mapping]] = ..., of_bfloat16: _Optional[_Union[Array.Signed, _Mapping]] = ..., raw: _Optional[bytes] = ...) -> None: ...
