"""Seeded changes to the bytes of a payload, to its JSON, and to one op's call."""

import json
import math

import attrs
import numpy as np
import torch

from fedra.formats.aten import graphs
from fedra.types import dtypes
from tests.formats.aten_fuzzing.cases import Made, made

_DTYPES = [dtypes.to_dtype(name) for name in dtypes.NAMES if name != "str"]
_SMALL = [0, 0, 1, 1, 2, 3, 4, 5, 7, 13, 64, 300, -1, -1, -2, -3, -7, -300]
_HUGE = [2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**39, 2**62, 2**63 - 1]
_HUGE += [-(2**31) + 1, -(2**31), -(2**32), -(2**39), -(2**63)]
_FLOATS = [0.0, 0.5, -0.5, 1.5, 3.0, -2.0, 1e-3, 1e-30, 1e30, -1e30, math.inf, -math.inf, math.nan]
_TEXTS = ["", "x", "floor", "trunc", "tanh", "amax", "prod", "right", "gru", "load", "__class__"]
_KEYWORDS = ["out", "device", "dtype", "dim", "index", "self", "run", "op", "sorter", "out_dtype"]


def of_bytes(random, payload):
    data = bytearray(payload)
    for _ in range(random.randint(1, 3)):
        at, other = (random.randrange(len(data) + 1) for _ in range(2))
        piece = random.choice(
            [random.randbytes(1), b"%d" % random.randrange(10), data[other:][:20]]
        )
        data[at : at + random.choice([0, 1, 1, 1, 5, len(data)])] = piece
    return bytes(data)


def of_document(random, payload):
    text, _, constants = payload.partition(b"\0")
    document, places = json.loads(text), []

    def visit(part):
        if isinstance(part, dict | list):
            for key in part if isinstance(part, dict) else range(len(part)):
                places.append((part, key))
                visit(part[key])

    visit(document)
    (parent, key), (other, other_key) = random.choices(places, k=2)
    choices = [
        None,
        True,
        [],
        {},
        [[[]]],
        {"value": random.randrange(40)},
        {"dtype": "bool"},
        2**70,
    ]
    choices += [_integer(random), random.choice(_FLOATS), random.choice(_TEXTS), "int8[9999999999]"]
    choices += [
        json.loads(json.dumps(other[other_key])),
        random.choice([*graphs.allowed_ops()]),
    ] * 3
    if random.random() < 0.1:
        del parent[key]
    elif type(parent[key]) is int and random.random() < 0.7:
        parent[key] = random.randrange(parent[key] + 2) if parent[key] > 0 else _integer(random)
    else:
        parent[key] = random.choice(choices)
    return json.dumps(document).encode() + b"\0" + constants


def of_call(random, call):
    call = _with_defaults(call) if random.random() < 0.7 else call
    changes = [_one_argument] * 10 + [_all_sizes, _all_dtypes, _all_layouts, _all_ranks] * 2
    for _ in range(random.choice([1, 1, 1, 2, 2, 3])):
        call = random.choice([*changes, _form])(random, call)
    return call


def _parameters_of(op):
    name, _, overload = op.partition(".")
    if name in ("size", "fedra"):
        return []
    return getattr(getattr(torch.ops.aten, name), overload)._schema.arguments


def _with_defaults(call):
    """The same call with its optional arguments written out, so that they get mutated too."""
    arguments, keywords = list(call.arguments), dict(call.keywords)
    for parameter in _parameters_of(call.op)[len(arguments) :]:
        value = parameter.default_value
        value = tuple(value) if isinstance(value, list) else value
        if not parameter.kwarg_only:
            arguments.append(value)
        elif parameter.name not in ("layout", "device", "pin_memory", "memory_format"):
            keywords.setdefault(parameter.name, value)
    return attrs.evolve(call, arguments=tuple(arguments), keywords=keywords)


def _one_argument(random, call):
    given = [*call.arguments, *call.keywords.values()] or [None]
    at, count = random.randrange(len(given)), len(call.arguments)
    given[at] = _changed(random, given[at])
    keywords = dict(zip(call.keywords, given[count:], strict=False))
    return attrs.evolve(call, arguments=tuple(given[:count]), keywords=keywords)


def _form(random, call):
    """Changes which arguments there are, how they are passed, or the number of outputs."""
    arguments, keywords, outputs = list(call.arguments), dict(call.keywords), call.outputs
    names = [parameter.name for parameter in _parameters_of(call.op)]
    match random.randrange(6):
        case 0 if len(arguments) > 1:
            a, b = random.sample(range(len(arguments)), 2)
            arguments[a], arguments[b] = arguments[b], arguments[a]
        case 1 if arguments:
            del arguments[random.randrange(len(arguments))]
        case 2:
            arguments.append(_anything(random))
        case 3:
            at = random.randint(0, len(arguments))
            keywords.update(zip(names[at:], arguments[at:], strict=False))
            del arguments[at:]
        case 4:
            keywords[random.choice(_KEYWORDS + names)] = _anything(random)
        case _:
            outputs = random.randrange(6)
    return attrs.evolve(call, arguments=tuple(arguments), keywords=keywords, outputs=outputs)


def _everywhere(call, change):
    def visit(x):
        return tuple(map(visit, x)) if isinstance(x, tuple) else change(x)

    return attrs.evolve(call, arguments=visit(call.arguments))


def _all_sizes(random, call):
    """Changes a size wherever it occurs, which gets past the checks that shapes agree."""
    sizes = [size for x in call.as_graph()[1] for size in x.shape] or [2]
    old, new = random.choice(sizes), random.choice([0, 0, 0, 1, 1, 2, 5, 17])
    also_numbers = random.random() < 0.5

    def change(x):
        if isinstance(x, np.ndarray):
            return _resized(x, [new if size == old else size for size in x.shape])
        return new if also_numbers and type(x) is int and x == old else x

    return _everywhere(call, change)


def _all_dtypes(random, call):
    dtype = random.choice(_DTYPES)
    kinds = random.choice(["f", "f", "fi"])

    def change(x):
        return x.astype(dtype) if isinstance(x, np.ndarray) and x.dtype.kind in kinds else x

    return _everywhere(call, change)


def _all_layouts(random, call):
    return _everywhere(call, lambda x: _laid_out(random, x) if isinstance(x, np.ndarray) else x)


def _all_ranks(random, call):
    part = random.choice([slice(1, None), slice(-1), slice(0), slice(1)])
    more = random.choice([(), (), (1,), (2,)])
    return _everywhere(
        call, lambda x: _resized(x, more + x.shape[part]) if isinstance(x, np.ndarray) else x
    )


def _changed(random, x):
    if random.random() < 0.08:
        return _anything(random)
    match x:
        case np.ndarray():
            return _changed_tensor(random, x)
        case Made():
            return attrs.evolve(x, call=_one_argument(random, x.call))
        case tuple() if x and random.random() < 0.7:
            at = random.randrange(len(x))
            part = _changed(random, x[at])
            return (part,) * len(x) if random.random() < 0.2 else (*x[:at], part, *x[at + 1 :])
        case tuple():
            return random.choice([(), x[:1], x[1:], x + x[:1], x * 2, (_integer(random),)])
        case bool():
            return not x
        case int():
            return _integer(random) if random.random() < 0.9 else random.choice(_FLOATS)
        case float():
            return random.choice(_FLOATS) if random.random() < 0.8 else _integer(random)
        case str():
            return random.choice(_TEXTS)
        case np.dtype():
            return random.choice(_DTYPES)
    return _anything(random)


def _changed_tensor(random, x):
    shape = list(x.shape)
    match random.randrange(8):
        case 7 if shape and random.random() < 0.7:  # It has no entries, and one huge axis.
            shape[random.randrange(len(shape))] = random.choice([2**31, 2**39])
            shape[random.randrange(len(shape))] = 0
            return made("zeros.default", tuple(shape), dtype=x.dtype)
        case 7:  # It has more axes than many kernels have room for.
            wide = made("reshape.default", x, (1,) * (64 - x.ndim) + x.shape)
            return made("unsqueeze.default", wide, 0)
        case 0:
            return x.astype(random.choice(_DTYPES))
        case 1:
            return _laid_out(random, x)
        case 2 if x.size:
            is_whole = x.dtype.kind in "iu"
            value = np.array(_integer(random) if is_whole else random.choice(_FLOATS))
            x = x.copy()
            x.flat[random.choice([random.randrange(x.size), slice(None)])] = value.astype(x.dtype)
            return x
        case 3:
            shape = random.choice(
                [[], shape[1:], shape[:-1], [1, *shape], [*shape, 2], shape[::-1]]
            )
        case _ if shape:
            at = random.randrange(len(shape))
            shape[at] = random.choice([0, 1, max(shape[at] - 1, 0), shape[at] + 1, 3 * shape[at]])
        case _:
            shape = [random.choice([0, 1, 3])]
    return _resized(x, shape)


def _resized(x, shape):
    return np.resize(x, shape) if x.size else np.zeros(shape, x.dtype)


def _laid_out(random, x):
    """A view of the same shape that is broadcast, strided or transposed."""
    if not x.ndim:
        return x
    axis = random.randrange(x.ndim)
    match random.randrange(4):
        case 0:
            least = [1 if random.random() < 0.6 else size for size in x.shape]
            return made("expand.default", _resized(x, least), x.shape)
        case 1:
            return made("slice.Tensor", x.repeat(2, axis), axis, 1, None, 2)
        case 2:
            order = (0, *range(2, x.ndim), 1)[: x.ndim]  # The channels come last.
        case _:
            order = random.sample(range(x.ndim), x.ndim)
    return made("permute.default", x.transpose(order).copy(), tuple(np.argsort(order).tolist()))


def _integer(random):
    return random.choice(_SMALL if random.random() < 0.7 else _HUGE)


def _anything(random):
    tensor = np.ones(random.choice([(), (0,), (1,), (4,), (3, 4)]), random.choice(_DTYPES))
    others = [None, None, True, (), (_integer(random),), (tensor,), random.choice(_DTYPES)]
    others += [made("size.mul", _integer(random), 1), random.choice(_TEXTS)]
    return random.choice(
        [tensor, _integer(random), _integer(random), random.choice(_FLOATS), *others]
    )
