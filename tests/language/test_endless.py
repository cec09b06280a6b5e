"""Sequences that never end, as results and as arguments."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.errors import ExecutionError, TypeCheckError
from fedra.values import lengths

Dataset = tf.data.Dataset


def of_unknown_length(dataset):
    return dataset.filter(lambda *_: True)


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(lengths, "MAX_UNKNOWN_LENGTH", 50)
    monkeypatch.setattr(lengths, "MAX_UNKNOWN_BYTES", 4000)
    with fd.local():
        yield


def test_a_result_that_is_known_to_be_endless_is_an_error(anywhere):
    repeated = fd.tf_computation(lambda numbers: numbers.repeat(), "int64*")
    each = fd.federated_computation(lambda x: fd.federated_map(repeated, x), "{int64*}@CLIENTS")
    with pytest.raises(ExecutionError, match=r"endless.*take\(\)"):
        each([[1, 2]])


@pytest.mark.parametrize(("size", "most"), [(1, 50), (100, 10)], ids=["elements", "bytes"])
def test_a_sequence_of_unknown_length_is_read_up_to_the_limits(low_limits, size, most):
    def rows(count):
        return of_unknown_length(Dataset.from_tensors(np.zeros(size, np.float32)).repeat(count))

    give = fd.tf_computation(rows, "int64")
    take = fd.federated_computation(lambda x: x, f"float32[{size}]*")
    assert len(give(most)) == len(take(rows(most))) == most
    with pytest.raises(ExecutionError, match="may be endless"):
        give(-1)
    for endless in (rows(-1), itertools.repeat(np.zeros(size, np.float32))):
        with pytest.raises(TypeCheckError, match="may be endless"):
            take(endless)


def test_the_limits_spare_what_is_known_to_end(low_limits):
    numbers = list(range(200))
    assert fd.tf_computation(lambda: Dataset.range(200))() == numbers
    keep = fd.tf_computation(of_unknown_length, "int64*")
    assert keep(numbers) == keep(Dataset.range(200)) == numbers
    stated = tf.data.experimental.assert_cardinality(200)
    assert fd.tf_computation(lambda: keep(Dataset.range(200)).apply(stated))() == numbers
