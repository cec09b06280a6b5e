"""Types and arguments are packed as in TFF, apart from the differences that the manual lists."""

import json
from pathlib import Path

import pytest

from fedra.compat import tff
from tests.compat import packing

IN_TFF = json.loads((Path(__file__).parent / "recorded" / "packing.json").read_text())
# For each call that passes one container with names, the call that passes its values by keyword.
BY_KEYWORD = {
    "f(Named(a=1, b=2))": "f(b=2, a=1)",
    "f(Named(b=2, a=1))": "f(b=2, a=1)",
    "f({'a': 1, 'b': 2})": "f(b=2, a=1)",
    "f({'b': 2, 'a': 1})": "f(b=2, a=1)",
    "f(Pair(1, 2))": "f(b=2, a=1)",
    "f(Named(p=1, q=2))": "f(p=1, q=2)",
}
# The fields of these types are in another order than the parameters of the same names.
REORDERED = {"(a, b) with a dict of b, a", "(b, a) with a, b", "(b, a) with a namedtuple"}


@pytest.mark.parametrize("name", IN_TFF)
def test_what_tff_accepts_gives_the_same_or_differs_as_listed(name):
    parameters, kind = name.split(" with ")
    ours = packing.outcome(tff, packing.FUNCTIONS[parameters], packing.TYPES[kind])
    expected = dict(IN_TFF[name])
    if expected["type"] != "None":  # Without types, a container keeps the names that it has.
        for call in BY_KEYWORD.keys() & expected.keys():
            expected[call] = expected.get(BY_KEYWORD[call])
    if name in REORDERED:
        as_in_python = packing.FUNCTIONS[parameters]
        for call in ("f(1, 2)", "f(1, b=2)"):
            result = packing.attempt(packing.CALLS[call], as_in_python)
            expected[call] = None if result is None else str(result)
    assert {call: ours.get(call) for call in expected} == expected
