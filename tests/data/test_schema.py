"""Devices whose files hold different values, and the schema that lines them up."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from wards import schema

from bridge_flower import ConfigError, simulate
from bridge_flower.devices.fleet.federation_file import read_federation
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.flower.bundled.plan_cache import PlanCache, spec_of
from bridge_flower.runtime.results.folder import RunFolder

ANN = "age,dose,ward,y\n10,1,east,home\n20,3,west,stay\n30,5,east,home\n"
BOB = "Y;Ward;Dose;Age\nmoved;north;;50\nHome;East;;90\n"
ADDRESSES = '[addresses]\nann = "127.0.0.1:1"\nbob = "127.0.0.1:2"\n'
ALL = "test-share=0.001"


def federation(keys='data-schema = "schema.json"', path="f.toml"):
    Path(path).write_text(f'algorithm = "dgd"\ntopology = "complete"\n{keys}\n{ADDRESSES}')
    return read_federation(Path(path))


def device(data, keys=""):
    shared = federation(f'data-schema = "schema.json"\n{keys}')
    return DeviceSettings(data=data).own_plan(shared.plan, 0)


@pytest.fixture
def wards():
    for name, text in {"ann": ANN, "bob": BOB}.items():
        Path(f"{name}.csv").write_text(text)
        schema(f"{name}.csv", ALL, out=f"{name}.json")
    assert "5 training samples" in schema("ann.json", "bob.json")


def test_merged_schemas_give_each_device_the_features_of_the_pooled_table(wards):
    ann, bob = (device(name, "test-share = 0.001") for name in ("ann.csv", "bob.csv"))
    ages, doses = np.array([10, 20, 30, 50, 90]), np.array([1, 3, 5, 3, 3])
    expected = np.column_stack(
        [(ages - 40) / ages.std(), (doses - 3) / doses[:3].std(), np.eye(3)[[0, 2, 0, 1, 0]]]
    )
    train = [plan.task.data.train for plan in (ann, bob)]
    assert np.vstack([part.inputs for part in train]) == pytest.approx(expected)
    assert [part.labels.tolist() for part in train] == [[0, 2, 0], [1, 0]]
    assert ann.task.legend == bob.task.legend
    assert bob.task.legend == {
        "classes": ["home", "moved", "stay"],
        "features": ["age", "dose", "ward=east", "ward=north", "ward=west"],
    }
    assert ann.config.learning_rate == bob.config.learning_rate != "auto"
    assert "2 in 'dose'" in bob.warnings[0]


def test_new_rows_change_neither_the_features_nor_the_split(wards):
    rows = "".join(f"{age},1,west,stay\n" for age in range(40))
    Path("ann.csv").write_text(ANN + rows)
    before = device("ann.csv")
    Path("ann.csv").write_text(ANN + rows + "70,9,south,moved\n" * 9)
    after = device("ann.csv")
    assert (after.task.legend, after.config) == (before.task.legend, before.config)
    for name in ("train", "test"):
        old, new = (getattr(plan.task.data, name).inputs for plan in (before, after))
        assert len(new) > len(old)
        np.testing.assert_array_equal(new[: len(old)], old)
    assert "line 45: 'south' in column 'ward' is not in the schema" in after.warnings[0]
    assert after.task.data.train.inputs[-1, 2:] == pytest.approx([0.6, 0.2, 0.2])


def test_the_content_and_not_the_path_names_the_run(wards):
    document, run = json.loads(Path("schema.json").read_text()), federation().run
    Path("far").mkdir()
    ward = document["columns"][2]
    ward["values"] = dict(reversed(ward["values"].items()))
    Path("far/s.json").write_text(json.dumps(document, indent=8), "utf-16")
    assert federation('data-schema = "s.json"', "far/f.toml").run == run
    document["columns"][0]["mean"] += 1
    Path("schema.json").write_text(json.dumps(document))
    assert federation().run != run


def test_a_supernode_needs_no_copy_of_the_schema(wards):
    spec, here = spec_of(federation().plan), device("bob.csv")
    Path("schema.json").unlink()
    there = DeviceSettings.of({"data": "bob.csv"}).own_plan(PlanCache().get(spec), 0)
    assert there.identity == here.identity


@pytest.mark.parametrize(
    ("text", "keys", "words"),
    [
        (ANN.replace("stay", "gone"), "", "has the label 'gone'"),
        (ANN.replace("dose", "doses"), "", "lacks the schema's column 'dose'"),
        ("age,dose,ward,y\n1,low,east,home\n", "", "line 2: 'low' in column 'dose' is not a num"),
        (ANN.replace("west", "south"), 'missing = "refuse"', "'south' .* is not in the schema"),
        (ANN, 'label = "ward"', "label is 'ward', but the schema has 'y'"),
        (ANN, "standardise = false", "but the schema has True"),
    ],
)
def test_what_cannot_line_up_is_refused(wards, text, keys, words):
    Path("new.csv").write_text(text)
    with pytest.raises(ConfigError, match=words):
        device("new.csv", keys)


def test_a_point_for_thousands_is_not_taken_for_a_decimal_point():
    Path("ann.csv").write_text("pay,y\n1200,a\n2500,b\n")
    Path("bob.csv").write_text("pay;y\n1.250;a\n2.400;b\n")
    schema("ann.csv")
    with pytest.raises(ConfigError, match=r"line 2: '1\.250' .* may have a point for thousands"):
        device("bob.csv")


def test_a_device_whose_column_has_another_unit_is_warned(wards):
    Path("new.csv").write_text(ANN.replace("0,", "000,"))
    warnings = " ".join(device("new.csv").warnings)
    assert "Column 'age' of new.csv lies" in warnings
    assert "may diverge" in warnings


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 4, "new": 1}, "reads up to 3. Upgrade bridge-flower"),
        ({"columns": [{"name": "age", "bulk": [2, 1, "clipped"]}]}, "from a low one to a higher"),
        ({"classes": ["a", "A"]}, "twice"),
        ({"columns": [{"name": "age", "deviation": -1}]}, "'deviation': Input should be greater"),
        ({"classes": ["home"]}, "one class"),
    ],
)
def test_a_bad_schema_is_refused(wards, change, words):
    Path("schema.json").write_text(json.dumps(json.loads(Path("schema.json").read_text()) | change))
    with pytest.raises(ConfigError, match=words):
        device("ann.csv")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ANN.replace("dose", "size"), "Only one of ann.json and new.csv has the column 'dose'"),
        (ANN.replace("east", "1").replace("west", "2"), "'ward' holds numbers in new.csv"),
        (ANN.replace("home", "0.5").replace("stay", "2"), "new.csv has 'regression'"),
    ],
)
def test_schemas_that_differ_in_kind_are_not_merged(wards, text, words):
    Path("new.csv").write_text(text)
    assert words in schema("ann.json", "new.csv", out="new.json")
    assert "File exists" in schema("ann.json")


def test_codes_that_are_all_numbers_on_one_device_line_up_as_categorical():
    Path("ann.csv").write_text("drive,y\n4,a\n4,b\n")
    Path("bob.csv").write_text("drive,y\n4,a\n4,b\n4,a\nf,b\n")
    assert "set categorical='drive'" in schema("ann.csv", "bob.csv")
    schema("ann.csv", "bob.csv", "categorical=drive")
    assert device("ann.csv").task.data.train.inputs.tolist() == [[1, 0], [1, 0]]


def test_without_a_schema_only_arrays_are_read_and_a_rate_of_their_own_is_announced(wards):
    with pytest.raises(ConfigError, match=r"ann\.csv needs a schema"):
        DeviceSettings(data="ann.csv").own_plan(federation("").plan, 0)
    np.savez("d.npz", x=np.eye(3), y=[0, 1, 2])
    plan = DeviceSettings(data="d.npz").own_plan(federation('dataset = "ann.csv"').plan, 0)
    assert "may differ on the others" in plan.warnings[0]


def test_a_device_keeps_the_rate_that_its_run_began_with():
    np.savez("d.npz", x=np.eye(10), y=[0, 1] * 5)
    shared, settings = federation('dataset = "d.npz"'), DeviceSettings()
    begun = federation('dataset = "d.npz"\nlearning-rate = 0.123').plan
    RunFolder(settings.folder(shared.run, "ann").path).begin(begun)
    assert settings.own_plan(shared.plan, 0, shared.run).config.learning_rate == 0.123
    assert settings.own_plan(shared.plan, 0, "other").config.learning_rate != 0.123


def test_images_and_arrays_line_up_by_the_names_of_their_classes():
    for folder, mode in {"ann/cat": "L", "ann/owl": "L", "bob/dog": "RGB"}.items():
        Path(folder).mkdir(parents=True)
        Image.new(mode, (5, 5) if mode == "L" else (9, 7)).save(f"{folder}/0.png")
    schema("ann", "bob", "image-size=4")
    found = [device(name).task.data for name in ("ann", "bob")]
    assert [(d.shape, d.train.labels.tolist()) for d in found] == [
        ((3, 4, 4), [0, 2]),
        ((3, 4, 4), [1]),
    ]

    Path("schema.json").unlink()
    np.savez("a.npz", x=np.eye(2), y=[10, 9])
    np.savez("b.npz", x=np.eye(2), y=[2.0, 10.0])
    np.savez("c.npz", x=np.eye(3)[:2], y=[2, 9])
    schema("a.npz", "b.npz")
    assert device("a.npz").task.data.train.labels.tolist() == [2, 1]
    with pytest.raises(ConfigError, match=r"shape \[3\] .* schema has samples of shape \[2\]"):
        device("c.npz")


def test_a_schemas_rate_suits_the_device_with_the_outlier():
    rng = np.random.default_rng(1)
    Path("sites").mkdir()
    for site in range(12):
        x = rng.standard_normal((20, 2))
        x[0, 0] += 40 * (site == 0)
        rows = np.column_stack([x, x.sum(axis=1)])
        np.savetxt(f"sites/{site}.csv", rows, delimiter=",", header="a,b,y", comments="")
    schema(*(f"sites/{site}.csv" for site in range(12)))
    keys = {"nodes": 12, "topology": "complete", "algorithm": "dgd", "byzantine": 0, "rounds": 200}
    run = simulate(dataset="sites", data_schema="schema.json", **keys)
    assert run.summary["accuracy"]["min"] > 0.97


def test_only_a_parquet_file_or_a_workbook_loads_its_library(wards):
    federation()
    code = (
        "import sys, pathlib, bridge_flower.cli\n"
        "from bridge_flower.devices.local.settings import DeviceSettings\n"
        "from bridge_flower.devices.fleet.federation_file import read_federation\n"
        "DeviceSettings(data='ann.csv').own_plan(read_federation(pathlib.Path('f.toml')).plan, 0)\n"
        "assert not {'duckdb', 'openpyxl', 'pandas', 'pyarrow'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
