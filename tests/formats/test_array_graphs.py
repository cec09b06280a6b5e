"""Whatever the payload of an array leaf holds, reading it gives a graph or a `FormatError`."""

import contextlib
import json
import math
import random

import attrs
import numpy as np
import pytest

import fedra as fd
from fedra.arrays import extensions, primitives
from fedra.arrays.printing import formulas
from fedra.backends import Cancellation, NumPy
from fedra.errors import ExecutionError, FormatError
from fedra.formats import array_graphs
from fedra.formats.effects import effects_of

ODD_PARTS = [
    *(None, True, False, 0, 1, 2, -1, 7, 64, 2**31, 2**70, -(2**70), 0.5, float("nan"), "", "\0"),
    *([], [0], [1, 0], [0, 0], [-1], [-1, -1], [2**70], [1] * 70, [[]], [None], {}, {"axis": 0}),
    *("str", "bool", "uint8", "bfloat16", "complex64", "object", "V8", "i4,i4", "(2,)i4"),
    *("int64[...]", "int64[0]", "int32*", "<int32>", "{int32}@CLIENTS", "float32[?,?]", "str[2]"),
    *(f"int8[{2**62},{2**62}]", f"int8[0,{2**70}]", "input", "left", *primitives.RULES),
]


@fd.array_computation("float32[?,3]", "int64[2]")
def varied(rows, picks):
    xp = rows.__array_namespace__()
    scores = xp.sort(xp.tanh(rows @ np.eye(3)), axis=1)[::2]
    counts = extensions.checked(picks // picks[0] << 1, picks >= 0, "A pick is negative.")
    joined = xp.concat([xp.reshape(scores.T, (-1,)), xp.zeros(4), xp.astype(counts, xp.float32)])
    best = xp.take(xp.max(scores, axis=0), picks), xp.argmax(joined)
    return best, xp.cumulative_sum(joined[joined > 0]), xp.searchsorted(joined, 0.5)


LEAF, ARGUMENTS = varied.definition, [np.ones((4, 3), np.float32), np.int64([1, 2])]


def with_other_bytes(chance):
    payload = bytearray(LEAF.payload)
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(payload))
        other = chance.choice([b"", chance.randbytes(1), b"%d" % chance.randrange(10)])
        payload[start : start + chance.choice([0, 1, 1, 1, 9, 1000])] = other
    return bytes(payload)


def places_in(part):
    for key in list(part) if isinstance(part, dict) else range(len(part)):
        yield part, key
        if isinstance(part[key], dict | list):
            yield from places_in(part[key])


def with_another_document(chance):
    text, _, constants = LEAF.payload.partition(b"\0")
    document = json.loads(text)
    container, key = chance.choice(list(places_in(document)))
    if chance.random() < 0.1:
        del container[key]
    else:
        alike = [part for part in ODD_PARTS if type(part) is type(container[key])]
        container[key] = chance.choice(chance.choice([alike, ODD_PARTS]))
    return json.dumps(document).encode() + b"\0" + constants


def read_and_run(payload):
    leaf = attrs.evolve(LEAF, payload=payload)
    effects_of(leaf), list(formulas(array_graphs.read(payload)))
    graph = array_graphs.runnable(leaf)
    if all(math.prod(filter(None, node.type.shape or ())) < 10**6 for node in graph.nodes):
        with contextlib.suppress(ExecutionError):  # It may be a sound graph that these do not suit.
            NumPy().compile(leaf)(ARGUMENTS, Cancellation())


@pytest.mark.parametrize("damaged", [with_other_bytes, with_another_document])
def test_damage_gives_a_graph_or_a_format_error(damaged):
    refused, seeds = 0, range(1000)
    for seed in seeds:
        try:
            read_and_run(damaged(random.Random(seed)))
        except FormatError:
            refused += 1
    assert len(seeds) / 2 < refused < len(seeds)


@pytest.mark.parametrize("payload", [b"", b"\0", b"[]\0", b"{}\0", b"[" * 100_000 + b"\0"], ids=len)
def test_what_is_no_document_is_a_format_error(payload):
    with pytest.raises(FormatError, match="damaged"):
        read_and_run(payload)


def test_an_unknown_primitive_says_to_upgrade():
    with pytest.raises(FormatError, match=r"'erf'.*Upgrade Fedra"):
        read_and_run(LEAF.payload.replace(b'"tanh"', b'"erf"'))
