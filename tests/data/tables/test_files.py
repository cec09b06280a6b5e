import gzip
import json

import duckdb
import numpy as np
import pytest

import fedra as fd
from fedra.errors import DataError

CLEAN = "ward,age,bmi,smoker\nnorth,30,20.5,yes\nsouth,40,21.5,no\nnorth,50,22.5,no\n"
EXPECTED = {"north": [[30, 20.5, 1], [50, 22.5, 0]], "south": [[40, 21.5, 0]]}


def read(path, **options):
    data = fd.ClientData.from_file(path, client_column="ward", **options)
    view = data.select(["age", "bmi", "smoker"]).encode("smoker", ["no", "yes"])
    return {id_: rows.tolist() for id_, rows in zip(view.ids, view, strict=True)}


def saved(tmp_path, content, name="site.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("south", ",,,\nsouth") + ",,,\n",
        CLEAN.replace("ward,age", "Ward,AGE ").replace("yes", "Yes"),
        CLEAN.replace("north,50", "north ,50"),
        "\ufeff" + CLEAN,
        "Patients, spring\n\n" + CLEAN,
        "\n".join(",".join(f'"{field}"' for field in line.split(",")) for line in CLEAN.split()),
        "Patients,,,\n" + CLEAN,
        "Exported:,2024-01-02,,\n,,,\n" + CLEAN,
        "Site,East\nExported,2024-01-02\n\n" + CLEAN,
        "Patients, spring\n" + CLEAN.replace(",", ";").replace(".", ","),
        "sep=|\n" + CLEAN.replace(",", "|"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("20.5", '"20,5"').replace("21.5", '"21,5"').replace("22.5", '"22,5"'),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n", 2),
        CLEAN.replace("south", "  \nsouth"),
        CLEAN.replace("south", "ward,age,bmi,smoker\nsouth"),
        CLEAN.replace("north", '"north" '),
        CLEAN.replace("yes\n", "yes,\n").replace("no\n", "no,\n"),
        CLEAN.replace("30", "30.0").replace("40", "4e1").replace("50", "+50"),
        '"ward","age","bmi","smoker"\n'
        + "".join(f'"{n}",{line}\n' for n, line in enumerate(CLEAN.split()[1:], 1)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(the header|titles)")
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, content):
    assert read(saved(tmp_path, content)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "complaint", "options"),
    [
        (CLEAN.replace(",", ";").replace(".5", ",500"), "'bmi'.*decimal", {"decimal": ","}),
        (CLEAN.replace(",", "::"), "no column 'ward'.*delimiter", {"delimiter": "::"}),
        (CLEAN.encode("utf-16"), "UTF-8", {"encoding": "utf-16"}),
        ("Patients,of,this,spring\n" + CLEAN, "no column 'ward'.*title", {"skip_rows": 1}),
    ],
)
def test_what_is_ambiguous_is_an_error_until_an_option_settles_it(
    tmp_path, content, complaint, options
):
    with pytest.raises((DataError, TypeError), match=complaint):
        read(saved(tmp_path, content))
    assert read(saved(tmp_path, content), **options) == EXPECTED


def test_every_format_gives_the_same(tmp_path):
    rows = duckdb.read_csv(
        saved(tmp_path, CLEAN), dtype={"smoker": "VARCHAR", "bmi": "DECIMAL(4,1)"}
    )
    rows.write_parquet(str(tmp_path / "site.parquet"))
    duckdb.sql(f"COPY (FROM rows) TO '{tmp_path / 'site.jsonl'}'")
    columns = rows.fetchnumpy()
    np.savez(
        tmp_path / "site.npz",
        **{name: np.array(column.tolist()) for name, column in columns.items()},
    )
    saved(tmp_path, gzip.compress(CLEAN.encode()), "site.csv.gz")
    saved(tmp_path, CLEAN, "o'brien [1]*.CSV")
    assert [read(path) for path in tmp_path.iterdir()] == [EXPECTED] * 6


def test_missing_values_in_each_spelling(tmp_path):
    path = saved(tmp_path, "a,b\n1,\n2,NA\n3,NaN\n4,1.5\n")
    data = fd.ClientData.from_file(path, missing="NA").select("b")
    assert data.ids == ["site"]
    assert next(iter(data.fill_missing(0))).tolist() == [0, 0, 0, 1.5]


def test_a_row_of_nothing_but_missing_words_is_left_out_with_a_warning(tmp_path):
    path = saved(tmp_path, CLEAN.replace("south", "NA,NA,,NA\nsouth"))
    with pytest.warns(UserWarning, match="no value at all are left out: 1"):
        assert read(path, missing="NA") == EXPECTED


@pytest.mark.parametrize("title", ["Export; March", "Export;", "Export, March; 2020"])
def test_a_title_with_a_semicolon_does_not_choose_the_delimiter(tmp_path, title):
    with pytest.warns(UserWarning, match="line 2 is taken for the header"):
        data = fd.ClientData.from_file(saved(tmp_path, f"{title}\na,b,c\nx;y,2,3\nz;w,3,4\n"))
    assert next(iter(data.select("a"))).tolist() == [b"x;y", b"z;w"]


def test_a_gap_in_a_lone_column_is_a_missing_value(tmp_path):
    data = fd.ClientData.from_file(saved(tmp_path, "a\n1\n\n3\n\n\n")).select("a")
    assert next(iter(data.fill_missing(0))).tolist() == [1, 0, 3]


def test_lists_truths_dates_and_large_integers(tmp_path):
    lines = '{"v": [1.5, 2], "day": "2024-01-02", "n": 9007199254740993}\n'
    lines += '{"v": null, "day": null, "n": 1}\n'
    (row,) = fd.ClientData.from_file(saved(tmp_path, lines, "site.jsonl")).drop_missing()
    assert [column.tolist() for column in row.values()] == [
        [[1.5, 2]],
        [b"2024-01-02"],
        [2**53 + 1],
    ]
    truths = fd.ClientData.from_file(saved(tmp_path, "ok\nTRUE\nfalse\n"))
    assert fd.federated_computation(lambda x: x, "{bool[?]}@CLIENTS")(truths)[0].tolist() == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("site.csv", "", "no rows"),
        ("site.csv", "ward,age\n", "no rows"),
        ("site.csv", "ward,age\nnorth,1\n,2\n", "one value in every row"),
        ("site.csv", "ward,age\nnorth,1\nNorth,2\n", "differ only in case"),
        ("site.csv", "ward,age,age\nnorth,1,2\n", "same name twice"),
        ("site.csv", "Patients\n\nward;age;Age \nnorth;1;2\n", "same name twice"),
        ("site.csv", 'ward,age\n"north,1\nsouth,2\n', "line 2 has a quote"),
        ("site.csv", "ward,age\nnorth,1\nsouth,2,5\n", "Line 3 has 3 fields"),
        ("site.csv", "ward,age\nnorth,1\n".encode("utf-16-le"), "NUL"),
        ("site.csv.gz", CLEAN, "intact gzip"),
        ("site.sav", CLEAN, "should end in one of"),
        ("site.sqlite", CLEAN, "SQLite cannot open"),
        ("site.xlsx", "PK", "save it as CSV"),
        ("site.parquet", CLEAN, "not a PARQUET table"),
        ("site.jsonl", '{"ward": 1}\n{"ward": ', "not a JSON table"),
        ("site.npz", CLEAN, "not an intact NPZ"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*titles")
def test_unreadable_files_are_named_with_the_cause(tmp_path, name, content, complaint):
    with pytest.raises(DataError, match=f"{name}.*{complaint}"):
        read(saved(tmp_path, content, name))


def test_numbered_names_are_not_taken_for_repeats(tmp_path):
    data = fd.ClientData.from_file(saved(tmp_path, "x,x_1,,\n1,2,,\n"))
    assert next(iter(data.select(["x_1", "x"]))).tolist() == [[2, 1]]


def test_pickled_arrays_are_never_loaded(tmp_path):
    np.savez(tmp_path / "site.npz", ward=np.array([{}], object))
    with pytest.raises(DataError, match="astype"):
        read(tmp_path / "site.npz")


@pytest.mark.parametrize("odd", [("#N/A", "#15"), ("'s-Hertogenbosch", "Cowes'")])
def test_no_row_is_taken_for_a_comment_or_a_quotation(tmp_path, odd):
    towns = ["Ely"] * 1000
    towns[100], towns[600] = odd
    path = saved(tmp_path, "town,n\n" + "".join(f"{town},1\n" for town in towns))
    assert next(iter(fd.ClientData.from_file(path).select("town"))).tolist() == [
        town.encode() for town in towns
    ]


@pytest.mark.parametrize("content", ["t;b\n" + "30,1;20,5\n" * 1000, "t\n" + "30,1\n" * 1000])
def test_decimal_commas_are_not_delimiters(tmp_path, content):
    data = fd.ClientData.from_file(saved(tmp_path, content), decimal=",")
    assert next(iter(data.select("t"))).tolist() == [30.1] * 1000


@pytest.mark.parametrize("content", ["t\n" + "30,1\n" * 1000, CLEAN + "east,1\n" + CLEAN])
def test_rows_that_do_not_fit_the_header_are_refused(tmp_path, content):
    with pytest.raises(DataError, match=r"same number of fields"):
        fd.ClientData.from_file(saved(tmp_path, content))


def test_the_encoding_of_excel_on_windows(tmp_path):
    path = saved(tmp_path, "ward\nSt Mary\u2019s\n".encode("cp1252"))
    data = fd.ClientData.from_file(path, client_column="ward", encoding="cp1252")
    assert data.ids == ["St Mary\u2019s"]
    for wrong in ("ascii", "no such"):
        with pytest.raises(DataError, match="not text in the encoding"):
            fd.ClientData.from_file(path, encoding=wrong)


@pytest.mark.parametrize(
    ("content", "warning", "rows"),
    [
        ("63,1.5\n67,2.5\n", "line 1 is taken for the header, but looks like data", 1),
        ("Ann,2020-01-02\nBo,2020-01-03\n", "looks like data", 1),
        ("Visits\n\na,b\n1,2\n", "line 3 is taken for the header.*skip_rows=2", 1),
        ("a,b\n1,2\na,b\n3,4\n", r"lines \[3\] repeat the header", 2),
        ("Visits, March\na,b\n1,2\n", "line 2 is read as data.*skip_rows=1", 2),
        ("a,b\nx,2\nTotal,2\n", "looks like a total", 2),
        ('a,b\nx,"\ny,2\nz,"\n', "lines 2 to 4 are read as one row", 1),
    ],
)
def test_no_row_is_lost_or_gained_in_silence(tmp_path, content, warning, rows):
    with pytest.warns(UserWarning, match=warning):
        data = fd.ClientData.from_file(saved(tmp_path, content))
    assert fd.learning.analytics.count(data)["rows"] == rows


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("content", "options"),
    [("0,1\n5,6\n", {}), ("id,2019,2020\n1,5,6\n", {}), ("Title\n1.5,7\n5,6\n", {"skip_rows": 1})],
)
def test_a_header_may_be_numbers(tmp_path, content, options):
    (columns,) = fd.ClientData.from_file(saved(tmp_path, content), **options)
    assert [column.tolist() for column in columns.values()][-2:] == [[5], [6]]


@pytest.mark.parametrize("first", ["age,bmi\n30,22.5\n", "age,bmi\n" + "30,22.5\n" * 30])
def test_an_export_above_a_wider_one_is_not_taken_for_titles(tmp_path, first):
    with pytest.raises(DataError, match=f"Line {len(first.split()) + 1} has 3 fields"):
        fd.ClientData.from_file(saved(tmp_path, first + "age,bmi,smoker\n" + "40,25,no\n" * 40))


def test_any_heading_can_be_used(tmp_path):
    content = 'Height (cm),"dose; daily","a,b","two\nlines",Height_cm,<?>\n170,1,2,3,4,5\n'
    data = fd.ClientData.from_file(saved(tmp_path, content))
    assert list(next(iter(data))) == [
        "Height_cm_",
        "dose; daily",
        "a_b",
        "two_lines",
        "Height_cm",
        "column",
    ]
    view = data.filter("<?>", "==", 5).select(["height (CM)", "a,b", "two lines", "Height_cm"])
    assert next(iter(view)).tolist() == [[170, 2, 3, 4]]


def test_quotes_may_be_escaped_with_a_backslash(tmp_path):
    data = fd.ClientData.from_file(saved(tmp_path, 'note,n\n"a \\"b\\", c",1\n'))
    assert next(iter(data.select("note"))).tolist() == [b'a "b", c']


def test_json_lines_keep_their_text_their_digits_and_all_their_keys(tmp_path):
    wide = {f"gene{n}": n for n in range(300)}
    rows = [
        {"code": "10-11-12", "id": 10**22 + 1, "dose": 5, "at": "2020-01-02T03:04:05Z", **wide},
        {"code": "13-11-12", "id": 10**22 + 2, "dose": "n/a", "at": "2020-01-02T03:04:06Z", **wide},
    ]
    path = saved(tmp_path, "".join(f"{json.dumps(row)}\n" for row in rows), "site.jsonl")
    data = fd.ClientData.from_file(path, client_column="id", missing="n/a")
    assert data.ids == [str(10**22 + 1), str(10**22 + 2)]
    first, _ = data.select("code", "at", "gene299")
    assert [x.tolist() for x in first] == [[b"10-11-12"], [b"2020-01-02T03:04:05Z"], [299]]
    doses = data.drop_missing().select("dose").declare("int64")
    assert [own.tolist() for own in doses] == [[5], []]


def test_decimals_in_parquet_are_exact_as_ids_and_numbers_as_values(tmp_path):
    query = (
        "SELECT (10 ** 17)::DECIMAL(18, 0) + range AS id, 1.250 AS x, 'NA' AS note FROM range(2)"
    )
    duckdb.sql(query).write_parquet(str(tmp_path / "site.parquet"))
    data = fd.ClientData.from_file(
        tmp_path / "site.parquet", client_column="id", missing="NA", decimal=","
    )
    assert data.ids == [10**17, 10**17 + 1]
    assert [own.tolist() for own in data.select("x")] == [[1.25], [1.25]]
    assert data.schema()["here"] == {"id": "int64", "x": "float64", "note": "empty"}
    assert fd.learning.analytics.count(data.drop_missing("note").select("x"))["rows"] == 0
