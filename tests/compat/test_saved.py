"""Computations that TensorFlow Federated saved give the outputs that it gave."""

import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from tests.support.comparing import assert_same
from tests.support.recorded import read_type, read_value

SAVED = Path(__file__).with_name("saved")
FOLDERS = [Path(name) for name in os.environ.get("FEDRA_SAVED_TFF", "").split(os.pathsep) if name]
FILES = {file.stem: file for folder in [*FOLDERS, SAVED] for file in sorted(folder.glob("*.pb"))}
FIELD_ORDERS = {"alike_fields": "sorted", "alike_namedtuple_fields": "declared"}


def recorded(name):
    row = json.loads(FILES[name].with_suffix(".json").read_text())
    signature = read_type(row["type"])
    arguments = [read_value(row["input"], signature.parameter)] if signature.parameter else []
    return row, arguments, read_value(row["output"], signature.result)


def load(name):
    if name.startswith("jax"):
        pytest.importorskip("jax")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The graph does not show")
        warnings.filterwarnings("ignore", "federated_secure_select")
        return fd.load_tff(FILES[name], field_order=FIELD_ORDERS.get(name))


@pytest.mark.parametrize("name", FILES)
def test_outputs_are_as_recorded(name, remote):
    row, arguments, expected = recorded(name)
    computation = load(name)
    assert str(computation.type_signature) == row["signature"]
    runtimes = [fd.local(), fd.local(backends=[fd.backends.TensorFlow(fuse=False), "xla"])]
    for runtime in [*runtimes, remote]:
        with runtime, runtime.with_options(num_clients=row["num_clients"]):
            for _ in range(2):  # Variables, tables and iterators start afresh.
                assert_same(computation(*arguments), expected, tolerance=1e-6)


@pytest.mark.parametrize("name", ["closures", "nested_variables", "all_equal"])
def test_it_can_be_saved_in_fedras_format(name):
    row, arguments, expected = recorded(name)
    with fd.local(num_clients=row["num_clients"]):
        assert_same(fd.loads(fd.dumps(load(name)))(*arguments), expected, tolerance=1e-6)


def test_a_path_and_its_bytes_give_the_same_program():
    path = SAVED / "nested_lambda.pb"
    sources = [path, str(path), path.read_bytes(), bytearray(path.read_bytes())]
    assert len({fd.load_tff(source).definition.digest for source in sources}) == 1


def test_arguments_go_by_position_by_name_or_together():
    computation = load("named_struct")
    for result in (
        computation(2.0, [1.0, 3.0]),
        computation(values=[1.0, 3.0], scale=2.0),
        computation({"values": [1.0, 3.0], "scale": 2.0}),
    ):
        assert result["scaled"].tolist() == [2.0, 6.0]


def test_it_composes_with_other_computations():
    add_one, steps = load("add_one"), load("control_flow")
    doubled = fd.tf_computation(lambda x: 2 * add_one(x), "int32")

    @fd.federated_computation("{int32}@CLIENTS")
    def total(x):
        return fd.federated_sum(fd.federated_map(steps, fd.federated_map(doubled, x)))

    assert total([2, 3]) == 8 + 3  # The Collatz steps of 6 and of 8.


def test_it_takes_client_data_and_datasets():
    assert load("nested_lambda")(fd.ClientData([np.arange(3), np.arange(5)]))["total"] == 13
    rows = tf.data.Dataset.from_tensor_slices({"x": [0.5, 2.0], "k": [4, 3]})
    assert load("dataset_reduce")(rows) == 8.0


def test_an_order_of_fields_that_the_graph_does_not_show_is_assumed_with_a_warning():
    _, arguments, expected = recorded("alike_fields")
    with pytest.warns(UserWarning, match=r"<y=float32,x=float32>\*. Pass field_order"):
        assert fd.load_tff(SAVED / "alike_fields.pb")(*arguments) == expected


def test_the_graph_overrules_the_order_that_is_given():
    _, arguments, expected = recorded("namedtuple_elements")
    computation = fd.load_tff(SAVED / "namedtuple_elements.pb", field_order="sorted")
    assert computation(*arguments) == expected


def test_a_secure_select_says_that_it_is_not_secure():
    with pytest.warns(UserWarning, match="the server sees each client's keys"):
        fd.load_tff(SAVED / "secure_select.pb")
