"""Reads TFF's SQLite files of datasets, in which each row has one serialized `tf.train.Example`."""

import contextlib
import sqlite3
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from fedra.compat.tff.simulation.datasets.client_data import ClientData, FromFunction
from fedra.errors import DataError, TypeCheckError
from fedra.paths import FilePath


class SqlClientData(FromFunction):
    """The clients of a file, or of one split in it. Each element is a serialized example."""

    def __init__(self, database_filepath: FilePath, split_name: str | None = None) -> None:
        self._path, self._split = Path(database_filepath).expanduser().absolute(), split_name
        super().__init__(_ids_in(self._path, split_name), self._examples_of)

    def _examples_of(self, client_id: Any) -> tf.data.Dataset:
        query = ["SELECT serialized_example_proto FROM examples WHERE client_id = "]
        query.append(_quoted(client_id))
        if self._split is not None:
            query += [" AND split_name = ", _quoted(self._split)]
        path = str(self._path)
        return tf.data.experimental.SqlDataset("sqlite", path, tf.strings.join(query), tf.string)


def load_and_parse_sql_client_data(
    database_filepath: FilePath,
    element_spec: Mapping[str, tf.TensorSpec],
    split_name: str | None = None,
) -> ClientData:
    """The clients of a file, with each example parsed into the tensors of `element_spec`."""
    if not isinstance(element_spec, Mapping):
        raise TypeCheckError("element_spec must be a dict from each feature to its tf.TensorSpec.")
    features = {name: _feature_for(name, spec) for name, spec in element_spec.items()}

    def parse(example: tf.Tensor) -> Any:
        stored = tf.io.parse_example(example, features)
        return OrderedDict([(k, tf.cast(stored[k], x.dtype)) for k, x in element_spec.items()])

    return SqlClientData(database_filepath, split_name).preprocess(lambda rows: rows.map(parse))


def load_downloaded(
    name: str, cache_dir: FilePath | None, element_spec: Mapping[str, Any], split_prefix: str = ""
) -> tuple[ClientData, ClientData]:
    """The training and the test clients of one of TFF's datasets, from where TFF caches it."""
    path = Path(cache_dir or "~/.tff").expanduser() / f"{name}.sqlite"
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is missing, and Fedra downloads no datasets. Get "
            f"https://storage.googleapis.com/tff-datasets-public/{path.name}.lzma, unpack it with "
            "`xz --decompress`, and put it there."
        )
    return (
        load_and_parse_sql_client_data(path, element_spec, f"{split_prefix}train"),
        load_and_parse_sql_client_data(path, element_spec, f"{split_prefix}test"),
    )


def _ids_in(path: Path, split: str | None) -> list[str]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            database.execute(
                "SELECT split_name, client_id, serialized_example_proto FROM examples LIMIT 0"
            )
            rows = database.execute("SELECT split_name, client_id FROM client_metadata").fetchall()
    except sqlite3.DatabaseError as error:
        raise DataError(
            f"{path} is not one of TFF's SQLite datasets: {error}. If it is compressed, unpack it."
        ) from None
    splits = sorted({name for name, _ in rows})
    if split is not None and split not in splits:
        raise DataError(f"{path} has no split {split!r}. Its splits are {', '.join(splits)}.")
    return sorted({client for name, client in rows if split in (None, name)})


def _quoted(text: Any) -> tf.Tensor:
    """A string as an SQL literal, since `SqlDataset` takes no parameters."""
    return tf.strings.join(["'", tf.strings.regex_replace(text, "'", "''"), "'"])


def _feature_for(name: str, spec: tf.TensorSpec) -> tf.io.FixedLenFeature:
    """An example stores all floats as float32, and all integers as int64."""
    if spec.dtype == tf.string:
        return tf.io.FixedLenFeature(spec.shape, tf.string)
    if not (spec.dtype.is_floating or spec.dtype.is_integer):
        raise TypeCheckError(
            f"The feature {name!r} is {spec.dtype.name}, but an example has only floats, integers "
            "and strings."
        )
    return tf.io.FixedLenFeature(spec.shape, tf.float32 if spec.dtype.is_floating else tf.int64)
