"""Tables in memory, from lists and from pandas, have missing values as files do."""

import numpy as np
import pandas as pd
import pytest

import fedra as fd

FRAME = pd.DataFrame(
    {
        "ward": [1, 1, 2],
        "age": pd.array([30, None, 50], "Int64"),
        "bmi": [20.5, 21.5, 22.5],
        "note": ["a", None, "c"],
        "seen": pd.to_datetime(["2024-01-02", None, "2024-03-04"]),
    }
)


def listed(data):
    return [rows.tolist() for rows in data]


@pytest.mark.parametrize("ages", [[30, np.nan, 50], [30, None, 50], FRAME["age"]])
def test_a_gap_is_dropped_filled_or_an_error(ages):
    data = fd.ClientData.from_columns({"w": [1, 1, 2], "age": ages}, client_column="w").select(
        "age"
    )
    assert listed(data.drop_missing()) == [[30], [50]]
    assert listed(data.fill_missing(0)) == [[30, 0], [50]]
    with pytest.raises(fd.errors.DataError, match="missing values"):
        listed(data)


def test_a_nan_in_a_clients_own_array_stays_unless_asked():
    data = fd.ClientData([np.array([1, np.nan], np.float32)])
    assert (listed(data.drop_missing()), listed(data.fill_missing(0.5))) == ([[1]], [[1, 0.5]])
    assert data.fill_missing(0.5).type_signature == data.type_signature
    assert np.isnan(listed(data)[0][1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: fd.ClientData.from_columns(FRAME, client_column="ward"),
        lambda: fd.ClientData(dict(list(FRAME.groupby("ward")))),
    ],
)
def test_a_frame_is_named_columns(make):
    assert listed(make().select("bmi")) == [[20.5, 21.5], [22.5]]
    assert listed(make().select("note").fill_missing("?")) == [[b"a", b"?"], [b"c"]]
    assert listed(make().select("seen").drop_missing()) == [[b"2024-01-02"], [b"2024-03-04"]]


def test_a_frame_in_a_tuple_is_a_matrix():
    pair = FRAME[["ward", "bmi"]], FRAME["ward"]
    for data in (fd.ClientData([pair]), fd.learning.partitions.iid(pair, 1)):
        assert str(data.type_signature) == "{<float64[?,2],int64[?]>}@CLIENTS"
