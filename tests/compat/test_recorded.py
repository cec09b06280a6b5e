"""Programs on `tff.learning`, `tff.aggregators` and `tff.simulation` give what they gave in TFF."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from fedra.compat import tff
from tests.compat import cases
from tests.docs.test_examples import EXAMPLES, FASHION_MNIST

RECORDED = Path(__file__).parent / "recorded"

pytestmark = [
    pytest.mark.usefixtures("tffs_type_methods"),
    pytest.mark.filterwarnings("ignore:Fedra's FedProx", "ignore:As in TFF"),
]


def assert_same(actual, expected, path="result"):
    """Containers, names, dtypes and integers must be equal, and floats equal to rounding."""
    if isinstance(expected, dict):
        assert isinstance(actual, dict), path
        assert list(actual) == list(expected), path
        for key, part in expected.items():
            if key.startswith("float"):
                np.testing.assert_allclose(actual[key], part, 2e-5, 2e-6, err_msg=path, strict=True)
            else:
                assert_same(actual[key], part, path)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, (own, part) in enumerate(zip(actual, expected, strict=True)):
            assert_same(
                own, part, f"{path}/{expected[0] if isinstance(expected[0], str) else index!s:.30}"
            )
    else:
        assert actual == expected, path


def assert_as_in_tff(name):
    expected = json.loads((RECORDED / f"{name}.json").read_text())
    assert_same(cases.plain(cases.CASES[name](tff)), expected)


@pytest.mark.parametrize("name", cases.CASES)
def test_in_this_process(name):
    assert_as_in_tff(name)


@pytest.mark.parametrize("name", ["a_users_factory_in_fed_avg", "a_stateful_layer"])
def test_on_workers(name, remote):
    assert_as_in_tff(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.CASES)
def test_all_on_workers(name, remote):
    assert_as_in_tff(name)


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_image_classification_example_learns_tffs_weights(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    network = runpy.run_path(str(EXAMPLES / "tff_image_classification.py"))["main"]()
    assert capsys.readouterr().out == (RECORDED / "example.txt").read_text()
    with np.load(RECORDED / "example.npz") as recorded:
        for learned, expected in zip(network.get_weights(), recorded.values(), strict=True):
            np.testing.assert_allclose(learned, expected, rtol=0, atol=1e-6)
