"""Tables as they come: with several sites, ids and sentinels, in workbooks, with no label."""

import csv
import json
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from typer.testing import CliRunner

from bridge_flower import ConfigError, simulate
from bridge_flower.cli import app
from bridge_flower.lab.sweep.users_files import users_names
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.data import load_data
from bridge_flower.runtime.planning.make import make_plan

COUNT = 200
RNG = np.random.default_rng(0)
CLEAN = {
    "level": RNG.uniform(1, 12, COUNT).round(1).tolist(),
    "heat": RNG.normal(15, 9, COUNT).round(1).tolist(),
    "y": RNG.choice(["ill", "well"], COUNT).tolist(),
}
SITES = RNG.choice(["site10", "Site2", "site2", "test", "train"], COUNT).tolist()
BY_SITE = {"partition": "column:Site", "algorithm": "dgd", "byzantine": 0, "topology": "complete"}


def lines(columns):
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def save(columns, path="t.csv"):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows(lines(columns))
    return path


def load(dataset, **keys):
    return load_data(make_config({"dataset": dataset, **keys}))


def content(data):
    return data.train.digest(), data.test.digest(), data.legend["features"]


def schema(*arguments, out="schema.json"):
    return CliRunner().invoke(app, ["schema", *arguments, "--out", out]).output


def with_cells(name, value, columns=CLEAN):
    return columns | {name: [cell if row % 9 else value for row, cell in enumerate(columns[name])]}


@pytest.mark.filterwarnings("ignore:The loss rose")  # the labels are noise
def test_a_column_divides_a_table_as_a_file_for_each_of_its_values_does():
    Path("sites").mkdir()
    for site, file in {"site2": "a", "site10": "b", "test": "c", "train": "d"}.items():
        rows = [row for row, name in enumerate(SITES) if name.lower() == site]
        save({k: [cells[row] for row in rows] for k, cells in CLEAN.items()}, f"sites/{file}.csv")
    pooled = save({"row id": range(COUNT), "site": SITES} | CLEAN)
    with pytest.warns(UserWarning, match="'row id' .* is left out"):
        run = simulate(dataset=pooled, rounds=5, **BY_SITE)
    apart = simulate(dataset="sites", rounds=5, **BY_SITE | {"partition": "iid"})
    assert run.summary["sites"] == ["Site2", "site10", "test", "train"]
    assert (run.summary["nodes"], run.summary["features"]) == (4, ["level", "heat"])
    np.testing.assert_array_equal(list(run.models.values()), list(apart.models.values()))


def test_sites_go_to_the_nodes_of_their_names_and_a_test_file_stays_whole():
    Path("d").mkdir()
    save(CLEAN | {"site": ["ash"] * 20 + ["elm"] * 30 + ["yew"] * 150}, "d/train.csv")
    save(CLEAN, "d/test.csv")
    Path("edges.csv").write_text("source,target\nYew,Ash\nAsh,Elm\n")
    plan = make_plan(make_config(BY_SITE, {"dataset": "d", "topology": "edges.csv"}))
    sizes = dict(zip(plan.topology.names, map(len, plan.task.shards), strict=True))
    assert (sizes, len(plan.task.data.test)) == ({"Ash": 20, "Elm": 30, "Yew": 150}, COUNT)


@pytest.mark.parametrize(
    ("sites", "keys", "words"),
    [
        (SITES, {"nodes": 6}, "'Site' values for 4 nodes.* Set nodes=4"),
        (SITES, {"partition": "column:sites"}, "no column 'sites'. Did you mean site"),
        (SITES, {"partition": "column:y"}, "is the label"),
        (SITES, {"dataset": "digits"}, "needs a table"),
        (["", *SITES[1:]], {}, "line 2: the cell in column 'site' names no node"),
        (["trian", "trains", *SITES[2:]], {}, "'tr.*' .* looks like a slip for 'train'"),
        (range(COUNT), {}, "200 values in 200 rows"),
    ],
)
def test_a_column_that_cannot_divide_the_table_is_refused(sites, keys, words):
    with pytest.raises(ConfigError, match=words):
        make_plan(make_config(BY_SITE, {"dataset": save(CLEAN | {"site": sites})}, keys))


def test_a_few_sites_need_no_keys_for_their_graph():
    keys = {"dataset": save(CLEAN | {"site": list("abcdefgh") * 25}), "partition": "column:site"}
    config = make_plan(make_config(keys)).config
    assert (config.nodes, config.topology) == (8, "complete")
    with pytest.raises(ConfigError, match="denser graph"):
        make_plan(make_config(keys, {"topology": "erdos-renyi"}))


def test_a_site_with_one_row_is_announced():
    data = load(save(CLEAN | {"site": ["site3", *SITES[1:]]}), **BY_SITE)
    assert "line 2: 'site3' in column 'site' gets a node with one row" in data.warnings[0]


def test_a_schema_leaves_out_the_site_and_the_id():
    pooled = save({"id": range(COUNT), "site": SITES} | CLEAN)
    schema(pooled, "partition=column:site")
    plan = make_plan(make_config(BY_SITE, {"dataset": pooled, "data-schema": "schema.json"}))
    assert (plan.config.nodes, plan.task.legend["features"], plan.warnings) == (
        4,
        ["level", "heat"],
        [],
    )
    schema(pooled, out="with-site.json")
    with pytest.raises(ConfigError, match="has 'Site' as a feature"):
        load(pooled, data_schema="with-site.json", **BY_SITE)
    assert not users_names([BY_SITE])


@pytest.mark.parametrize(
    ("name", "cells", "is_id"),
    [
        ("ID", RNG.integers(10**9, size=COUNT), True),
        ("patientId", np.arange(COUNT) // 2 * 7 + np.arange(COUNT) % 20 // 19, True),
        ("Unnamed: 0", np.arange(COUNT), True),
        ("record", RNG.choice(10**6, COUNT, replace=False), True),
        ("k", 1001 + RNG.permutation(COUNT), True),
        ("n", np.arange(COUNT) % 50, True),
        ("year", 1800 + np.arange(COUNT), False),
        ("income", RNG.choice(10**6, COUNT, replace=False), False),
        ("NO", RNG.integers(300, size=COUNT), False),
        ("ward_id", RNG.integers(4, size=COUNT), False),
        ("humid", RNG.choice(10**4, COUNT, replace=False), False),
    ],
)
def test_an_id_is_no_feature_unless_it_is_asked_for(name, cells, is_id):
    data = load(path := save({name: cells} | CLEAN))
    assert (name not in data.legend["features"], bool(data.warnings)) == (is_id, is_id)
    assert name in load(path, as_is=name).legend["features"]
    assert name in load(path, data_format=1).legend["features"]


@pytest.mark.parametrize("column", ["level", "y"])
@pytest.mark.parametrize(
    ("cell", "key"),
    [(-200, -200), ("-200.0", "-999, -200"), ("−200", [-200]), ("No Data", "{}:no data")],
)
def test_a_named_sentinel_reads_as_an_empty_cell_does(column, cell, key):
    table = CLEAN | {"y": CLEAN["level"][::-1]}
    key = key.format(column) if isinstance(key, str) else key
    empty = load(save(with_cells(column, "", table), "e.csv"))
    data = load(save(with_cells(column, cell, table)), missing_values=key)
    assert content(data) == content(empty)


def test_a_question_mark_is_no_class():
    empty = content(load(save(with_cells("y", ""))))
    assert content(load(path := save(with_cells("y", "?")))) == empty
    assert "?" in load(path, categorical="y").legend["classes"]


def test_a_sentinel_may_have_a_decimal_comma_or_hold_for_one_column_only():
    text = Path(save(with_cells("level", -200.0))).read_text()
    Path("eu.csv").write_text(text.translate({44: 59, 46: 44}))
    empty = load(save(with_cells("level", "")))
    assert content(load("eu.csv", missing_values=-200)) == content(empty)
    zeros = with_cells("heat", 0)
    data = load(save(with_cells("level", 0, zeros)), missing_values="Level:0")
    assert content(data) == content(load(save(with_cells("level", "", zeros))))
    assert "No cell" in load(save(CLEAN), missing_values=-220).warnings[0]


@pytest.mark.parametrize("column", ["level", "heat", "y"])
@pytest.mark.parametrize("sentinel", [-200, 999, -9999.9])
def test_a_clear_sentinel_is_refused_by_name(column, sentinel):
    path = save(with_cells(column, sentinel, CLEAN | {"y": CLEAN["level"][::-1]}))
    words = f"line 2: .* '{column}' looks like a sentinel.* missing-values={sentinel},"
    with pytest.raises(ConfigError, match=words):
        load(path)
    assert not load(path, as_is=column).warnings
    assert "sentinel" in load(path, data_format=1).warnings[0]


def test_several_sentinels_are_named_together_and_a_doubtful_one_gets_a_warning():
    with pytest.raises(ConfigError, match="missing-values=-9,-8,"):
        load(save(with_cells("level", -9, CLEAN | {"level": [-8] * 5 + CLEAN["level"][5:]})))
    assert "may be a sentinel" in load(save(with_cells("level", -1))).warnings[0]
    for cells in RNG.integers(-3, 60, COUNT), RNG.integers(90, 100, COUNT), [0, 0, 0, 999] * 50:
        assert not load(save(CLEAN | {"level": cells})).warnings


def test_a_schema_carries_the_sentinels_to_every_device():
    ann, bob = save(with_cells("level", -200), "ann.csv"), save(CLEAN, "bob.csv")
    assert "missing-values=-200" in schema(ann)
    schema(ann, "missing-values=-200", out="ann.json")
    schema("ann.json", bob, out="both.json")
    assert 1 < json.loads(Path("both.json").read_text())["columns"][0]["mean"] < 12
    empty = load(save(with_cells("heat", "")), data_schema="both.json")
    assert content(load(save(with_cells("heat", -200)), data_schema="both.json")) == content(empty)
    with pytest.raises(ConfigError, match="Make the schema with missing-values=999"):
        load(save(with_cells("heat", 999)), data_schema="both.json")


def workbook(path="t.xlsx", **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_reads_as_the_same_table_in_csv_does():
    table = with_cells("heat", None) | {"dose": [1.234, 2] * 100, "price": ["0,5", "2"] * 100}
    indented = [[None, None, *row] for row in [["Ward 3"], [], *lines(table)]]
    path = workbook(notes=[["Columns"], ["heat", "in °C"]], data=indented)
    table |= {"price": [0.5, 2] * 100}
    assert content(load(path)) == content(load(save(table)))
    with pytest.raises(ConfigError, match="row 4: the cell in column 'heat' is missing"):
        load(path, missing="refuse")


def test_a_folder_may_have_a_workbook_for_each_node_and_loses_none():
    Path("sites").mkdir()
    for name in "ab":
        workbook(f"sites/{name}.xlsx", data=lines(CLEAN))
    Path("sites/~$a.xlsx").write_text("Excel's lock")
    assert list(load("sites").owners) == ["a", "b"]
    save(CLEAN, "sites/c.csv")
    with pytest.raises(ConfigError, match=r"a\.xlsx is not read"):
        load("sites")


@pytest.mark.parametrize(
    ("sheets", "words"),
    [
        ({"a": lines(CLEAN), "b": lines(CLEAN)}, r"each of the sheets \['a', 'b'\]"),
        ({"a": lines(with_cells("heat", "=A2*2"))}, "formula in B2 has no saved value"),
        ({"a": lines(with_cells("heat", "#DIV/0!"))}, "row 2: '#DIV/0!' in column 'heat'"),
        ({"a": [["p", "q"], [1, 2]]}, "needs label"),
        ({"a": []}, "is empty"),
        ({"a": [{16_000: 1}] + [[1]] * 400}, "over 5,000,000 cells"),
    ],
)
def test_a_doubtful_workbook_is_refused_with_the_cause(sheets, words):
    with pytest.raises(ConfigError, match=words):
        load(workbook(**sheets))


def test_other_workbooks_and_bombs_are_told_what_they_are(monkeypatch):
    Path("old.xls").write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(99))
    Path("cut.xlsx").write_bytes(Path(workbook("named.csv", a=lines(CLEAN))).read_bytes()[:999])
    with zipfile.ZipFile("bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(10**6))
    monkeypatch.setattr("bridge_flower.data.tables.workbook.MAX_UNPACKED", 10**5)
    for name, words in {
        "old.xls": "is a workbook. Save it as .xlsx",
        "named.csv": "is a workbook or an archive",
        "cut.xlsx": "as a workbook",
        "bomb.xlsx": "unpacks to over",
    }.items():
        with pytest.raises(ConfigError, match=words):
            load(name)


@pytest.mark.parametrize("keys", [{}, {"header": True}])
@pytest.mark.parametrize(
    "rows",
    [
        "20,no,y\n21,no,n\n22,yes,y\n",
        "20,no,n\n21,no,n\n22,no,Y\n",
        "ann,rome,y\nbob,oslo,n\ncy,bern,y\n",
        "20,class,y\n21,tour,n\n22,tour,n\n",
        "20,no,n\nold,no,y\n22,yes,y\n23,no,n\n",
    ],
)
def test_a_cell_is_not_taken_for_the_header(rows, keys):
    Path("t.csv").write_text("age,loan,deposit\n" + rows)
    with pytest.raises(ConfigError, match="needs label=COLUMN, with line 1 as its header"):
        load("t.csv", **keys)
    with pytest.raises(ConfigError, match="has no column 'y', with line 1"):
        load("t.csv", label="y", **keys)


def test_a_header_is_still_found_under_a_title_as_wide_as_the_table():
    Path("t.csv").write_text("Ward 3,May,draft\nage,dose,y\n20,1,y\n25,0,n\n31,1,y\n")
    assert load("t.csv").legend["features"] == ["age", "dose"]
