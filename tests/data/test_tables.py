"""Tables, as people and spreadsheets save them."""

import csv
import io
import itertools
from pathlib import Path

import pytest

from bridge_flower import ConfigError
from bridge_flower.common.text import number_in, read_text, split_table

FILE = Path("table.csv")
ROWS = [["site", "note", "load"], ["São Paulo", 'a "b", c; d', "1,5"], ["Zürich", "", "2,25"]]


def table(text, encoding="utf-8"):
    FILE.write_bytes(text.encode(encoding))
    return [line.trimmed() for line in split_table(read_text(FILE, 10**7), FILE)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_what_a_spreadsheet_writes_is_read_back(separator, ending, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=ending).writerows(ROWS)
    assert table(text.getvalue(), encoding) == list(enumerate(ROWS, 1))


@pytest.mark.parametrize("text", ["é", "Ω,→\n", "Łódź,東京\n", "ñ;€\n", "°±,×÷\n", "ÄÖ,üß\n", ""])
def test_utf_8_is_never_taken_for_another_encoding(text):
    FILE.write_bytes(text.encode())
    assert read_text(FILE, 100) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_few_accented_names_keep_their_letters(encoding):
    names = "é Zoë José Müller Øystein Åsa Ñuño Çelik Þórður Groß Œuvre Šárka Žofie João d’Été €"  # noqa: RUF001
    for pair in itertools.product(names.split(), repeat=2):
        FILE.write_bytes((text := ",".join(pair)).encode(encoding))
        assert read_text(FILE, 100) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("rows", [0, 6_000_000])
def test_one_accent_decides_however_late_it_comes(encoding, rows):
    FILE.write_bytes((text := "1\n" * rows + "coding: latin-2,São €\n").encode(encoding))
    same = read_text(FILE, 10**8) == text  # pytest would take minutes to show a difference
    assert same


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("1,5;2,5\n3,5;4\n", [["1,5", "2,5"], ["3,5", "4"]]),
        ("a b 0,5\nb c 1,5\n", [["a", "b", "0,5"], ["b", "c", "1,5"]]),
        ("site 1,site 2\nsite 2,site 3\n", [["site 1", "site 2"], ["site 2", "site 3"]]),
        ("  1   2 \n 10\t20\n3\t4\n", [["1", "2"], ["10", "20"], ["3", "4"]]),
        ("a,\tb\nc,\td\n", [["a", "b"], ["c", "d"]]),
        ("a , b,,\n,c\n", [["a", "b"], ["", "c"]]),
        ('"New York" Oslo\n', [["New York", "Oslo"]]),
        ("New York\tSan José\n", [["New York", "San José"]]),
        ("sep=,\na;b,c;d\n", [["a;b", "c;d"]]),
        ("#a,b\n#c,d\n1 2\n", [["#a,b"], ["#c,d"], ["1", "2"]]),
        ("1\n2\n", [["1"], ["2"]]),
    ],
)
def test_the_separator_is_the_one_that_fits(text, cells):
    assert [line.cells for line in table(text)] == cells


def test_a_byte_order_mark_never_becomes_part_of_a_name():
    FILE.write_bytes("ann,bob\n".encode("utf-8-sig") + "bob,Zoë\n".encode("cp1252"))
    assert read_text(FILE, 100) == "ann,bob\nbob,Zoë\n"


def test_a_line_may_be_longer_than_the_largest_cell():
    row = ["0.123456789"] * 15_000
    assert table(",".join(row)) == [(1, row)]


def test_lines_are_numbered_as_in_an_editor():
    assert [line.number for line in table('sep=;\n\na;"b\nc"\n;;\nd;e')] == [3, 6]


def test_an_open_quote_does_not_swallow_the_rest():
    with pytest.raises(ConfigError, match="line 3: a quote is never closed"):
        table('a,b\nc,d\ne,"f\ng,h\n')


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "Cannot read"),
        (b"PK\3\4\0\0", "not a text file"),
        ("東京、大阪".encode("shift-jis"), "in UTF-8"),
        (b"1" * 11, "limit of 10 bytes"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(data, message):
    if data:
        FILE.write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_text(FILE, 10)


def test_numbers_are_read_with_either_decimal_mark():
    cells = ["1.5", "1,5", "−2", ",5", "-1,5E+2", "+3"]
    assert list(map(number_in, cells)) == [1.5, 1.5, -2, 0.5, -150, 3]


@pytest.mark.parametrize("cell", ["", "1_2", "1,2,3", "1.234,5", "1 2", "one"])
def test_anything_else_is_no_number(cell):
    with pytest.raises(ValueError, match=r"number|float"):
        number_in(cell)
