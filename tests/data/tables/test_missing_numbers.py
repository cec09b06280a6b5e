"""A number that stands for a missing value does so however a file writes or stores it."""

import contextlib
import sqlite3

import duckdb
import numpy as np
import pandas as pd
import pytest

import fedra as fd
from fedra.errors import DataError


def present(data):
    return np.concatenate(list(data.drop_missing().select("x"))).tolist()


def test_in_every_format(tmp_path):
    frame = pd.DataFrame({"x": [1.5, 999, 99.9, np.nan], "id": [1, 2, 3, 4]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_csv(tmp_path / "b.csv", index=False, sep=";", decimal=",", float_format="%.2f")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    for type_ in ("DOUBLE", "FLOAT", "DECIMAL(5, 2)", "VARCHAR"):
        rows = duckdb.from_df(frame).project(f"x::{type_} AS x, id")
        rows.write_parquet(str(tmp_path / f"{type_}.parquet"))
    with contextlib.closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        frame.to_sql("data", connection, index=False)
    for path in tmp_path.iterdir():
        for query in (None, "SELECT x FROM data"):
            data = fd.ClientData.from_file(path, missing=["999", "99.9"], query=query)
            assert present(data.declare(x="float64")) == [1.5], path.name


@pytest.mark.parametrize(
    ("word", "cells", "options", "left"),
    [
        ("-9.0", ["-9", "\u22129.00", "9", "-90", "-9.01"], {}, [9, -90, -9.01]),
        ("100000", ["1e+05", "1.0E5", "1e-05"], {}, [1e-5]),
        ("0,5", [".5", "0.50", "10.5"], {}, [10.5]),
        ("999", ["999.000", "999,0"], {"thousands": "."}, [999_000]),
        ("9999", ["9,999", "9.999"], {"thousands": ","}, [9.999]),
        ("999", ["999", "999.0", "0999"], {"types": {"x": "str"}}, [b"999.0", b"0999"]),
    ],
)
def test_in_every_spelling(column, word, cells, options, left):
    assert present(column(cells, missing=word, **options)) == left


def test_an_ambiguous_number_stays_an_error(column):
    with pytest.raises(DataError, match="ambiguous"):
        present(column(["999,000", "7"], missing="999").declare(x="float64"))


def test_stored_integers_are_missing_but_not_as_ids(tmp_path):
    np.savez(tmp_path / "a.npz", id=[1, 99], x=np.array([99, 5], np.int8))
    data = fd.ClientData.from_file(tmp_path / "a.npz", client_column="id", missing=["99", "999"])
    assert (data.ids, present(data)) == ([1, 99], [5])
