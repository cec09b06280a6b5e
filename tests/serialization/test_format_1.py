"""Files that were written in format 1. They must open for good, so never write them again."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fedra as fd
from tests.support.comparing import assert_same

FOLDER = Path(__file__).with_name("format_1")


def test_type():
    assert str(fd.load(FOLDER / "type.fedra")) == (
        "(<a={<x=float32[?,3],str[...]>*}@CLIENTS,int8@CLIENTS,T,placement> -> ( -> bool@SERVER))"
    )


def test_value():
    rows = [{"x": np.float32([1.5]), "s": b"a\0"}, {"x": np.float32([]), "s": "é".encode()}]
    server = (
        np.int8([[1, 2]]),
        np.uint64(2**64 - 1),
        np.complex64(1j),
        ml_dtypes.bfloat16(0.5),
        np.True_,
    )
    assert_same(fd.load(FOLDER / "value.fedra"), {"clients": [rows, []], "server": server})


def test_leaf():
    score = fd.load(FOLDER / "leaf.fedra")
    assert (score.__name__, score.__doc__) == ("score", "Adds the even numbers to the key's worth.")
    assert (score([1, 2, 4]), score(key="a", numbers=[6])) == (206, 106)


def test_program_with_every_operator():
    assert fd.load(FOLDER / "program.fedra")([[1, 2], [5]], [[2], [0]], [4, 0, 20]) == {
        "gaps": [4, 0],
        "least": 5,
        "mean": (10 * 6 + 2 * 10) / 16,
        "zipped": (2, 7),
        "secure": (16, 17),
        "product": 61,
    }


def test_client_state():
    state = fd.load(FOLDER / "client_state.fedra")
    assert (state["ann"], state["bo"], state["new"]) == (4, 7, -1)


@pytest.mark.parametrize("file", sorted(FOLDER.glob("[tlpc]*.fedra")), ids=lambda file: file.stem)
def test_saving_again_gives_the_same_bytes(file):
    assert fd.dumps(fd.load(file)) == file.read_bytes()
