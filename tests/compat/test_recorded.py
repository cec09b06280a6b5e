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
# Tracing takes seconds for each of these, and the other cases go through most of their code.
SLOW = {
    "a_composed_process_with_a_users_parts",
    "a_functional_model_by_hand_with_variables",
    "a_keras_model_with_a_tf_function",
    "a_stateful_layer",
    "a_users_algorithm_on_the_federated_core",
    "a_users_factory_in_fed_avg",
    "an_unused_weight_does_not_decay",
    "fed_avg_with_a_seeded_shuffle_and_a_new_rate",
    "masked_tokens_and_saturated_probabilities",
    "regularizers_constraints_frozen_layers_and_batch_normalization",
    "several_outputs",
    "unweighted_fed_prox_of_a_functional_model",
}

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


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in cases.CASES]
)
def test_in_this_process(name):
    assert_as_in_tff(name)


def test_a_users_factory_on_workers(remote):
    assert_as_in_tff("a_users_factory_in_fed_avg")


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
