"""What one cell's comma or point says about other cells, and what it does not."""

from fractions import Fraction

import numpy as np
import openpyxl
import pytest

import fedra as fd
from fedra.data.tables import file_shares
from fedra.errors import DataError


def numbers(data):
    return np.concatenate(list(data.select("x").declare("float64"))).tolist()


def workbook(path, *rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "text",
    [
        'a,x\n"1,3","1,250"\n',
        "a\tx\n1,3\t1,250\n",
        "a;x\n1,3;1,250\nnone;7\nall;8\n",
        "a;b;x\n1,3;2.5;1,250\n",
    ],
)
def test_a_comma_in_another_column_does_not_make_thousands_a_fraction(read, text):
    with pytest.raises(DataError, match=r"'x' has numbers of the form 1,234.*--thousands"):
        numbers(read(text))
    assert numbers(read(text, thousands=","))[0] == 1250


@pytest.mark.parametrize(
    "text",
    ['a,x\n"1,3",1.250\n2,7\n', "a;x\n1,3;1.250\nnone;7\n", "a;x\n1,3;1,250\n2;7\n"],
)
def test_a_fraction_with_three_decimals_needs_no_option_if_it_is_clear(read, text):
    assert numbers(read(text)) == [1.25, 7]


def test_grouped_numbers_in_another_column_make_a_point_ambiguous(read):
    with pytest.raises(DataError, match=r"form 1\.234"):
        numbers(read("a;x\n1.234,5;1.250\n"))


def test_a_stored_number_says_nothing_about_the_text_beside_it(tmp_path):
    cells = [2.5, "1.234", 1.234, 7, None, "1,5"]
    path = workbook(tmp_path / "a.xlsx", ["x", "n"], *([x, n] for n, x in enumerate(cells)))
    with pytest.raises(DataError, match=r"form 1\.234"):
        numbers(fd.ClientData.from_file(path).drop_missing())
    for options in ({}, {"client_column": "n"}, {"query": "FROM data"}):
        data = fd.ClientData.from_file(path, thousands=".", **options)
        assert numbers(data.drop_missing()) == [2.5, 1234, 1.234, 7, 1.5]


def test_a_share_of_a_file_reads_its_numbers_as_the_whole_file_does(tmp_path):
    cells = ["1,5", 2.5, "1,250", 1.234]
    path = workbook(tmp_path / "a.xlsx", ["x", "n"], *([x, n] for n, x in enumerate(cells)))
    share = file_shares.FileShare(path, "n", Fraction(1, 4), Fraction(1))
    column = file_shares.read_shares([share]).columns["x"]
    assert column.read("x", "float64").tolist() == [2.5, 1.25, 1.234]


@pytest.mark.parametrize("query", [None, "FROM data", "FROM one UNION ALL FROM two"])
@pytest.mark.parametrize("first", ["1,5;1", "1;1,5"])
def test_one_file_makes_the_points_of_another_ambiguous(tmp_path, query, first):
    (tmp_path / "one.csv").write_text(f"a;x\n{first}\n")
    (tmp_path / "two.csv").write_text("a;x\n2;1.234\n")
    with pytest.raises(DataError, match=r"form 1\.234"):
        numbers(fd.ClientData.from_file(tmp_path / "*", query=query))
    assert numbers(fd.ClientData.from_file(tmp_path / "*", query=query, thousands="."))[1] == 1234
    (tmp_path / "two.csv").write_text("a,x\n2,1.234\n")
    assert numbers(fd.ClientData.from_file(tmp_path / "*", query=query))[1] == 1.234


@pytest.mark.parametrize("types", [{}, {"y": "float64"}])
def test_text_stays_ambiguous_through_a_query(read, types):
    text, query = "a;b\n1,5;1.234\n2;none\n", "SELECT b AS x, b AS y FROM data WHERE b != 'none'"
    with pytest.raises(DataError, match=r"form 1\.234"):
        numbers(read(text, query=query, types=types))
    assert numbers(read(text, query=query, types=types, thousands=".")) == [1234]
