"""Reads a PyTorch `Dataset` into columns, on the driver. Each example is read once."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedra.errors import DataError
from fedra.types import torch_tensors


def is_dataset(rows: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(rows, data.Dataset | data.DataLoader)


def columns_of(dataset: Any) -> Any:
    """The examples, stacked into an array or a tuple or dict of arrays."""
    torch = sys.modules["torch"]
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset | torch.utils.data.DataLoader)
    if is_stream or not hasattr(dataset, "__len__"):
        raise DataError(
            "A client's data must be a Dataset with a length and indices. For a DataLoader, pass "
            "its .dataset: Fedra shuffles and batches the rows itself."
        )
    if isinstance(dataset, torch.utils.data.TensorDataset):
        return tuple(map(torch_tensors.to_numpy, dataset.tensors))
    if not len(dataset):
        raise DataError("A client's Dataset is empty, so it has no columns. Leave that client out.")
    before = torch.get_rng_state()
    examples = [dataset[index] for index in range(len(dataset))]
    if not torch.equal(before, torch.get_rng_state()):
        warnings.warn(
            "The Dataset draws at random, but each example is read only once. To augment anew in "
            "each epoch, do it in the module or in batch_loss.",
            stacklevel=1,
        )
    return _stacked(examples)


def _stacked(examples: list[Any]) -> Any:
    first = examples[0]
    if isinstance(first, Mapping):
        return {name: _stacked([example[name] for example in examples]) for name in first}
    if isinstance(first, tuple) or (isinstance(first, list) and not all(map(np.isscalar, first))):
        return tuple(_stacked(list(column)) for column in zip(*examples, strict=True))
    return torch_tensors.to_numpy(examples)
