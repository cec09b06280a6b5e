"""TFF's `ClientData`, and its kinds that are made from a function or from arrays."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

import fedra as fd
from fedra import ranges
from fedra.errors import DataError, TypeCheckError

DatasetFunction = Callable[[Any], tf.data.Dataset]


class ClientData(abc.ABC):
    """A dataset for each of some clients. A seed gives the same orders and splits as in TFF."""

    @property
    @abc.abstractmethod
    def client_ids(self) -> list[Any]: ...

    @property
    @abc.abstractmethod
    def serializable_dataset_fn(self) -> DatasetFunction:
        """TensorFlow code that gives a client's dataset from its id, which may be a tensor."""

    @property
    @abc.abstractmethod
    def element_type_structure(self) -> Any:
        """The `element_spec` of each dataset."""

    def create_tf_dataset_for_client(self, client_id: Any) -> tf.data.Dataset:
        if client_id not in self.client_ids:
            raise DataError(f"There is no client {client_id!r}. Pass one of client_ids.")
        return self.serializable_dataset_fn(client_id)

    @functools.cached_property
    def dataset_computation(self) -> fd.Computation:
        """`serializable_dataset_fn` as a computation of a string."""

        @fd.tf_computation("str")
        def dataset_of(client_id: tf.Tensor) -> tf.data.Dataset:
            return self.serializable_dataset_fn(client_id)

        return dataset_of

    def datasets(
        self, limit_count: int | None = None, seed: Any = None
    ) -> Iterator[tf.data.Dataset]:
        """The clients' datasets, in a random order."""
        return map(self.create_tf_dataset_for_client, _shuffled_ids(self, seed)[:limit_count])

    def create_tf_dataset_from_all_clients(self, seed: Any = None) -> tf.data.Dataset:
        """One dataset of each client's elements in turn, with the clients in a random order."""
        ids = tf.data.Dataset.from_tensor_slices(_shuffled_ids(self, seed))
        return ids.flat_map(self.serializable_dataset_fn)

    def preprocess(self, preprocess_fn: DatasetFunction) -> "ClientData":
        """The same clients, with a function applied to each one's dataset."""
        return _Preprocessed(self, _plain(preprocess_fn, "preprocess_fn"))

    @classmethod
    def from_clients_and_tf_fn(
        cls, client_ids: Iterable[Any], serializable_dataset_fn: DatasetFunction
    ) -> "ClientData":
        return FromFunction(client_ids, _plain(serializable_dataset_fn, "serializable_dataset_fn"))

    @classmethod
    def train_test_client_split(
        cls, client_data: "ClientData", num_test_clients: int, seed: Any = None
    ) -> tuple["ClientData", "ClientData"]:
        """Splits the clients at random into two groups. No client of the second is empty."""
        ranges.Range(1, len(client_data.client_ids), is_whole=True).check(
            "num_test_clients", num_test_clients
        )
        remaining = _shuffled_ids(client_data, seed)
        empty: list[Any] = []
        held_out: list[Any] = []
        while remaining and len(held_out) < num_test_clients:
            client = remaining.pop()
            has_data = bool(list(client_data.create_tf_dataset_for_client(client).take(1)))
            (held_out if has_data else empty).append(client)
        if len(held_out) < num_test_clients:
            raise DataError(f"Only {len(held_out)} clients have data. Lower num_test_clients.")
        dataset_of = client_data.serializable_dataset_fn
        return FromFunction(remaining + empty, dataset_of), FromFunction(held_out, dataset_of)


class FromFunction(ClientData):
    """The clients with some ids, whose datasets a function gives."""

    def __init__(self, client_ids: Iterable[Any], dataset_of: DatasetFunction) -> None:
        self._ids, self._dataset_of = list(client_ids), dataset_of
        if not self._ids:
            raise DataError("There are no clients. Give at least one id.")

    @property
    def client_ids(self) -> list[Any]:
        return self._ids

    @property
    def serializable_dataset_fn(self) -> DatasetFunction:
        return self._dataset_of

    @functools.cached_property
    def element_type_structure(self) -> Any:
        return self.create_tf_dataset_for_client(self._ids[0]).element_spec


class _Preprocessed(FromFunction):
    def __init__(self, source: ClientData, preprocess: DatasetFunction) -> None:
        super().__init__(
            source.client_ids, lambda id_: preprocess(source.serializable_dataset_fn(id_))
        )
        self._source, self._preprocess = source, preprocess

    def create_tf_dataset_for_client(self, client_id: Any) -> tf.data.Dataset:
        return self._preprocess(self._source.create_tf_dataset_for_client(client_id))


class TestClientData(FromFunction):
    """Clients in memory. It takes a dict from each id to what `from_tensor_slices` takes."""

    __test__ = False  # Otherwise pytest takes it for a class of tests.

    def __init__(self, tensor_slices_dict: Mapping[Any, Any]) -> None:
        super().__init__(tensor_slices_dict, self._slices_of)
        with tf.init_scope():
            self._tensors = {
                client: tf.data.Dataset.from_tensors(_copied(rows)).get_single_element()
                for client, rows in tensor_slices_dict.items()
            }

    def _slices_of(self, client_id: Any) -> tf.data.Dataset:
        slices_of = tf.data.Dataset.from_tensor_slices
        if not tf.is_tensor(client_id):
            return slices_of(self._tensors[client_id])
        matches = tf.equal(client_id, self._ids)
        tf.debugging.Assert(tf.reduce_any(matches), ["There is no client", client_id])
        branches = [functools.partial(slices_of, rows) for rows in self._tensors.values()]
        return tf.switch_case(tf.argmax(matches, output_type=tf.int32), branches)


def _copied(rows: Any) -> Any:
    """TensorFlow may share an array's memory, and the caller may go on to change it."""
    return tf.nest.map_structure(lambda x: x.copy() if isinstance(x, np.ndarray) else x, rows)


def _shuffled_ids(data: ClientData, seed: Any) -> list[Any]:
    ids = list(data.client_ids)
    np.random.RandomState(seed).shuffle(ids)
    return ids


def _plain(function: DatasetFunction, name: str) -> DatasetFunction:
    if isinstance(function, fd.Computation):
        raise TypeCheckError(f"{name} cannot be a computation. Pass it without the decorator.")
    return function
