"""Checks each call in a graph against its op's signature, before a driver or a worker runs any.

PyTorch's bindings take a number for a dtype, a tensor for a list, and None for a tensor, and its
kernels then trust what they get. After this check, each argument is of the kind that its parameter
declares and is where a guard looks for it. The check costs nothing while the graph runs.
"""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fedra.backends.torch.own_ops import GATES, LARGEST_SIZE
from fedra.errors import BackendError
from fedra.formats import payloads
from fedra.formats.aten.graphs import Graph, Node, Reference, require_allowed

_MOST_AXES = 64
# Kernels multiply the settings of a pooling window as 32-bit integers.
_LARGEST_WINDOW = 2**15


class _Kind(enum.Enum):
    """What a value of a graph is. An output that was not asked for is absent."""

    TENSOR = enum.auto()
    SIZE = enum.auto()
    ABSENT = enum.auto()


# Whether a parameter takes an argument, in which each reference has been replaced by its kind.
_Test = Callable[[Any], bool]


class _Signature(NamedTuple):
    """The parameters of an op.

    Attributes:
        outputs: A function from the positional arguments to the kinds of the outputs.
        optional: How many of the last positional parameters have a default.
    """

    positional: Sequence[_Test]
    outputs: Callable[..., Sequence[Any]]
    keywords: Mapping[str, _Test] = {}
    optional: int = 0


class _Pullback(NamedTuple):
    """The kind of a pullback, with the kinds of the gradients that it gives."""

    gradients: Sequence[_Kind]


def check(graph: Graph) -> None:
    """Raises a `FormatError` unless each call has the arguments and outputs that its op has."""
    kinds: list[Any] = [_Kind.TENSOR] * (graph.inputs + len(graph.constants))
    require_allowed({node.op for node in graph.nodes})
    with payloads.reading("a PyTorch graph"):
        for node in graph.nodes:
            kinds += _outputs_of(node, kinds)
        if any(kinds[result.number] is _Kind.ABSENT for result in graph.results):
            raise ValueError("a result is an output that no op works out")


def overload_of(op: str) -> Any:
    name, _, overload = op.partition(".")
    try:
        return getattr(getattr(torch.ops.aten, name), overload)
    except AttributeError:
        raise BackendError(f"this version of PyTorch lacks the op {op}") from None


def _outputs_of(node: Node, kinds: Sequence[Any]) -> Sequence[Any]:
    def described(argument: Any) -> Any:
        if isinstance(argument, Reference):
            return kinds[argument.number]
        return list(map(described, argument)) if isinstance(argument, tuple) else argument

    signature, arguments = _signature_of(node.op), described(node.arguments)
    if not 0 <= len(signature.positional) - len(arguments) <= signature.optional:
        raise ValueError(f"{node.op} does not take {len(arguments)} positional arguments")
    for number, (test, argument) in enumerate(zip(signature.positional, arguments, strict=False)):
        if not test(argument):
            raise ValueError(f"{node.op} does not take what it is given as argument {number}")
    for name, argument in node.keywords.items():
        if name not in signature.keywords or not signature.keywords[name](described(argument)):
            raise ValueError(f"{node.op} does not take what it is given as {name!r:.40}")
    outputs = signature.outputs(*arguments)
    if len(outputs) != node.outputs:
        raise ValueError(f"{node.op} does not have {node.outputs} outputs")
    return outputs


def _is_tensor(x: Any) -> bool:
    return x is _Kind.TENSOR


def _is_number(x: Any) -> bool:
    return x is _Kind.SIZE or isinstance(x, int | float)


def _is_flag(x: Any) -> bool:
    return isinstance(x, bool)


def _is_text(x: Any) -> bool:
    return isinstance(x, str)


def _is_dtype(x: Any) -> bool:
    return isinstance(x, np.dtype)


def _integer(least: int, most: int) -> _Test:
    return lambda x: type(x) is int and least <= x <= most


def _size(limit: int) -> _Test:
    return lambda x: x is _Kind.SIZE or (type(x) is int and abs(x) <= limit)


def _optional(test: _Test) -> _Test:
    return lambda x: x is None or test(x)


def _list(test: _Test, least: int = 0, most: int = _MOST_AXES) -> _Test:
    return lambda x: isinstance(x, list) and least <= len(x) <= most and all(map(test, x))


def _giving(*kinds: _Kind) -> Callable[..., Sequence[_Kind]]:
    return lambda *_: kinds


def _wanted(flags: Sequence[bool]) -> list[_Kind]:
    return [_Kind.TENSOR if flag else _Kind.ABSENT for flag in flags]


def _with_pullback(count: int, inputs: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
    if len(needed) != len(inputs):
        raise ValueError("an op does not say of each input whether it needs a gradient")
    return [*[_Kind.TENSOR] * count, _Pullback(_wanted(needed)) if any(needed) else _Kind.ABSENT]


_OWN = {
    "size.of": _Signature([_is_tensor, _integer(-_MOST_AXES, _MOST_AXES)], _giving(_Kind.SIZE)),
    "fedra.attention": _Signature(
        [
            _list(_is_tensor, 3, 3),
            _optional(_is_tensor),
            _is_flag,
            _optional(_is_number),
            _list(_is_flag),
        ],
        lambda inputs, *rest: _with_pullback(1, inputs, rest[-1]),
    ),
    "fedra.batch_norm": _Signature(
        [_is_tensor, *[_optional(_is_tensor)] * 4, _is_flag, _is_number, _is_number],
        lambda *given: _wanted([True] * 3 + [x is not None for x in given[3:5]]),
    ),
    "fedra.check": _Signature([_is_tensor, _is_text], _giving(_Kind.ABSENT)),
    "fedra.fresh_key": _Signature([], _giving(_Kind.TENSOR)),
    "fedra.pull_back": _Signature(
        [lambda x: isinstance(x, _Pullback), _list(_is_tensor)],
        lambda pullback, _: pullback.gradients,
    ),
    "fedra.recurrent_layer": _Signature(
        [lambda x: _is_text(x) and x in GATES, _list(_is_tensor, 4), _is_flag, _list(_is_flag)],
        lambda kind, inputs, _, needed: _with_pullback(2 + (kind == "lstm"), inputs, needed),
    ),
    "fedra.require": _Signature([_is_number, _is_text], _giving(_Kind.ABSENT)),
}
_BY_TYPE: dict[str, _Test] = {
    "BoolType": _is_flag,
    "FloatType": _is_number,
    "IntType": _integer(1 - 2**31, 2**31 - 1),
    "NumberType": _is_number,
    "ScalarTypeType": _is_dtype,
    "StringType": _is_text,
    "SymIntType": _size(LARGEST_SIZE),
    "TensorType": _is_tensor,
}
_BY_NAME: dict[str, _Test] = {
    "reduction": _integer(0, 2),
    "divisor_override": _optional(_integer(1, 2**31 - 1)),
    "ignore_index": _size(2**63),
    "sorter": lambda x: x is None,  # Its indices would be trusted.
}
_BY_OP_AND_NAME: dict[tuple[str, str], _Test] = {
    # Other bytes are not valid booleans, and may not be aligned as complex numbers must be.
    ("view.dtype", "dtype"): lambda x: _is_dtype(x) and x.kind not in "bc",
    ("_to_copy.default", "self"): _is_tensor,
    # The greatest integer stands for the end of an axis.
    **{
        (op, name): _optional(_size(2**63))
        for op in ("slice.Tensor", "slice_backward.default", "slice_scatter.default")
        for name in ("start", "end")
    },
}


@functools.cache
def _signature_of(op: str) -> _Signature:
    if op in _OWN:
        return _OWN[op]
    if op.startswith("size."):
        return _Signature([_is_number] * 2, _giving(_Kind.SIZE), optional=1)
    schema = overload_of(op)._schema
    positional = [x for x in schema.arguments if not x.kwarg_only]
    outputs = _giving(*[_Kind.TENSOR] * len(schema.returns))
    return _Signature(
        [_test_of(op, parameter) for parameter in positional],
        (lambda *given: _wanted(given[-1])) if positional[-1].name == "output_mask" else outputs,
        {x.name: _test_of(op, x) for x in schema.arguments if x.kwarg_only},
        sum(parameter.has_default_value() for parameter in positional),
    )


def _test_of(op: str, parameter: Any) -> _Test:
    def of_type(type_: Any) -> _Test:
        kind = type_.kind()
        if kind == "OptionalType":
            return _optional(of_type(type_.getElementType()))
        if kind == "ListType":
            element = type_.getElementType()
            return _list(of_type(element), *_lengths(element.kind(), parameter.N))
        if kind == "IntType" and "pool" in op:
            return _integer(0, _LARGEST_WINDOW)
        if kind == "TensorType" and torch._C._should_allow_numbers_as_tensors(op.partition(".")[0]):
            return lambda x: _is_tensor(x) or _is_number(x)
        return _BY_TYPE.get(kind, lambda _: False)

    special = _BY_OP_AND_NAME.get((op, parameter.name)) or _BY_NAME.get(parameter.name)
    return special or of_type(parameter.real_type)


def _lengths(kind: str, declared: int | None) -> tuple[int, int]:
    """The least and greatest length of a list. A schema declares 1 for a list of any axes."""
    if kind == "TensorType":
        return 1, 2**31
    if declared in (None, 1):
        return 0, _MOST_AXES
    return 0 if kind == "IntType" else declared, declared
