"""A schema that grows: what stays where it was, and what is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from repository import ROOT
from torch import nn
from wards import schema, write_ward

from bridge_flower import ConfigError, load_model, simulate
from bridge_flower.data.growth import grown, grown_data
from bridge_flower.data.schema import load_schema
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.data import load_data
from bridge_flower.runtime.planning.make import make_plan

KEYS = {"nodes": 3, "topology": "complete", "b": 0, "byzantine": 0, "algorithm": "dgd"}
GAINS = [("", "high"), ("ward", "north"), ("shift", "night")]


@pytest.fixture(autouse=True)
def wards():
    write_ward("old.csv", ["low", "mid"], ["east", "west"])
    write_ward("new.csv", ["low", "mid", "high"], ["east", "west", "north"], rows=300)
    schema("old.csv")
    schema("new.csv", out="new.json")
    assert "gains 'north' in 'ward'" in schema(
        "new.json", "--grow", "schema.json", out="grown.json"
    )


def read(file, by):
    return load_data(make_config({"data-schema": load_schema(by).text()}), file)


def test_what_a_schema_gains_comes_after_all_that_it_had():
    first, larger = load_schema("schema.json"), load_schema("grown.json")
    assert (larger.added, larger.format, first.format) == (GAINS, 3, 2)
    assert larger.first.text() == first.text()
    schema("new.csv", "--grow", "schema.json", out="from-data.json")
    assert load_schema("from-data.json") == larger

    with Path("old.csv").open("a") as file:
        file.write(",1.0,day,low\n" * 5)
    before, after = read("old.csv", "schema.json"), read("old.csv", "grown.json")
    assert after.legend["classes"] == ["low", "mid", "high"]
    assert after.legend["features"] == [*before.legend["features"], "ward=north", "shift=night"]
    np.testing.assert_array_equal(after.train.inputs, np.pad(before.train.inputs, [(0, 0), (0, 2)]))
    np.testing.assert_array_equal(after.train.labels, before.train.labels)
    in_memory = grown_data(before, first, larger)
    assert (in_memory.legend, in_memory.train.digest()) == (after.legend, after.train.digest())

    x = read("new.csv", "grown.json").train.inputs
    north = x[:, -2] == 1
    assert north.any()
    np.testing.assert_array_equal(x[:, :2].sum(axis=1), ~north)


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_a_grown_model_predicts_as_before_and_then_learns_what_is_new(model):
    def module(features, classes):
        if model == "linear":
            return nn.Linear(features, classes)
        return nn.Sequential(nn.Linear(features, 32), nn.ReLU(), nn.Linear(32, classes))

    keys = KEYS | {"model": model}
    simulate(**keys, dataset="old.csv", data_schema="schema.json", rounds=60, out="old")
    keys |= {"dataset": "new.csv", "data_schema": "grown.json", "init_model": "old"}
    w = torch.from_numpy(make_plan(make_config(keys)).initial())
    nn.utils.vector_to_parameters(w, (larger := module(7, 3)).parameters())
    old = load_model("old", module(5, 2))
    # In the old schema, a value that it lacks is a missing cell.
    raw = torch.tensor([[1, 0, -4, 1, 0], [0, 1, 3.5, 0, 1], [np.nan, np.nan, 4, 1, 0]]).float()
    Path("rows.csv").write_text(
        "ward,level,shift,y\neast,-4,day,low\nwest,3.5,late,mid\nnorth,4,day,low\n"
    )
    config = make_config({"data-schema": load_schema("grown.json").text(), "test-share": 0.01})
    scores = larger(torch.from_numpy(load_data(config, "rows.csv").train.inputs))
    torch.testing.assert_close(scores[:, :2], old(raw))
    assert scores.argmax(1).tolist() == old(raw).argmax(1).tolist() == [0, 1, 1]

    simulate(**keys, rounds=600, decay_rounds=0, out="new")
    raw = torch.tensor([[1, 0, 0, 0, 0, 0, 1], [0, 0, 4, 1, 0, 1, 0], [0, 1, 4, 1, 0, 0, 0.0]])
    assert load_model("new", module(7, 3))(raw).argmax(1).tolist() == [2, 0, 1]


def test_a_cnn_gains_the_class_of_a_new_folder_of_images():
    def paint(name, rows):
        Path("images", name).mkdir(parents=True)
        for number in range(20):
            pixels = np.random.default_rng(number).integers(0, 60, (8, 8), np.uint8)
            pixels[rows] = 255
            Image.fromarray(pixels).save(f"images/{name}/{number}.png")

    paint("top", 1)
    paint("middle", 4)
    schema("images", out="images.json")
    keys = KEYS | {"model": "cnn", "dataset": "images", "rounds": 40, "learning_rate": 0.2}
    w = simulate(**keys, data_schema="images.json", out="old").models[0]
    old = make_plan(make_config(keys | {"data_schema": "images.json"})).task
    paint("bottom", 6)
    assert "the class 'bottom'" in schema("images", "--grow", "images.json", out="more.json")
    keys |= {"data_schema": "more.json", "init_model": "old"}
    new = make_plan(make_config(keys)).task
    x, _ = old.data.train.take(np.arange(len(old.data.train)))
    [before], [after] = old.model.scores(w[None], x), new.model.scores(new.initial()[None], x)
    np.testing.assert_allclose(after[:2], before, atol=1e-5)
    np.testing.assert_array_equal(after.argmax(axis=0), before.argmax(axis=0))
    summary = simulate(**keys, out="new").summary
    assert (summary["classes"], summary["accuracy"]["min"]) == (["middle", "top", "bottom"], 1)


def test_a_regression_gains_a_value_and_no_class():
    schema("old.csv", "label=level", out="level.json")
    assert "has no classes" in schema("--grow", "level.json", "--class", "1", out="x.json")
    schema("--grow", "level.json", "--value", "Ward=north", out="x.json")
    keys = KEYS | {"dataset": "old.csv", "rounds": 30}
    w = simulate(**keys, data_schema="level.json", out="old").models[0]
    larger = make_plan(make_config(keys | {"data_schema": "x.json", "init_model": "old"})).initial()
    np.testing.assert_array_equal(np.delete(larger, -2), w)


@pytest.mark.parametrize(
    ("table", "arguments", "cause"),
    [
        ("", ["old.csv", "--class", " LOW "], "nothing new"),
        ("", ["--value", "level=3"], "no column of text called 'level'"),
        ("", ["--value", "ward"], "must be COLUMN=TEXT"),
        ("", ["--class", " "], "cannot be empty"),
        ("", [f"--value=ward={n}" for n in range(99)], "over 100 values in 'ward'"),
        ("", ["--class", "x" * 600_000], "over 600,000 bytes"),
        ("ward,level,y\neast,1,low\n", ["t.json"], "has the column 'shift'"),
        ("ward,level,shift,y\neast,tall,day,low\n", ["t.json"], "numbers in the run's schema"),
        ("ward,level,shift,y\n7,1,day,low\n", ["t.json"], "text in the run's schema"),
        ("ward,level,shift,class\neast,1,day,low\n", ["t.json"], "has label 'y'"),
    ],
    ids=range(10),
)
def test_a_change_that_is_no_growth_is_refused_with_its_cause(table, arguments, cause):
    if table:
        Path("t.csv").write_text(table)
        schema("t.csv", out="t.json")
    assert cause in schema(*arguments, "--grow", "schema.json", out="x.json")
    assert not Path("x.json").exists()


def test_numbers_stay_numbers_and_a_grown_schema_is_not_merged():
    numbers = load_schema("schema.json").model_copy(update={"classes": ["1", "2"]})
    assert grown(numbers, [("", "2.0"), ("", "0.0")]).classes == ["1", "2", "0"]
    with pytest.raises(ConfigError, match="classes are numbers"):
        grown(numbers, [("", "many")])
    assert "Use --grow" in schema("grown.json", "new.json", out="x.json")


@pytest.mark.parametrize(
    "change",
    [{"format": 2}, {"classes": ["high", "low", "mid"]}, {"classes": ["high"]}]
    + [{"growth": {"format": 2, "added": [[c, "east"]]}} for c in ("ward", "level")],
)
def test_a_grown_schema_that_contradicts_itself_is_refused(change):
    Path("x.json").write_text(json.dumps(json.loads(Path("grown.json").read_text()) | change))
    with pytest.raises(ConfigError, match="is not a schema"):
        load_schema("x.json")


def test_a_released_schema_grows_and_is_still_read_by_its_own_format():
    released = load_schema(str(ROOT / "tests/released/d60b4b4/schema.json"))
    for first in (released, released.model_copy(update={"format": 1})):
        larger = grown(first, [("", "77")])
        assert (larger.format, larger.classes) == (3, [*first.classes, "77"])
        assert larger.first.text() == first.text()
