"""A file of trusted samples is read as the run's data is, and never holds a test sample."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from wards import schema

from bridge_flower import ConfigError
from bridge_flower.data.datasets import load_dataset
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.data import load_data

DIGITS = load_dataset("digits")
HEADER = "id,age,ward,site,y"


def loaded(**keys):
    return load_data(make_config(keys))


def write(name, *lines):
    Path(name).write_text("\n".join(lines))


def wards(regression=False):
    """Write a table with an id, a number, a text and a site, and return its training ages."""
    Path("wards").mkdir()
    ages = np.random.default_rng(0).uniform(20, 80, 120).round(3)
    labels = 2 * ages if regression else ["home", "moved", "stay"] * 40
    rows = [
        f"{n},{age},{['east', 'north', 'west'][n % 7 % 3]},s{n % 4},{label}"
        for n, (age, label) in enumerate(zip(ages, labels, strict=True))
    ]
    write("wards/train.csv", HEADER, *rows[:100])
    write("wards/test.csv", HEADER, *rows[100:])
    return ages[:100]


@pytest.mark.parametrize("by_schema", [False, True])
def test_a_table_gets_the_columns_scaling_and_classes_of_the_runs(by_schema):
    ages, keys = wards(), {"dataset": "wards", "partition": "column:site", "trusted": "t.csv"}
    write("t.csv", "Y;ward;age", "stay;west;30,5", "stay;north;", "moved;west;61,25")
    if by_schema:
        schema("wards", "partition=column:site")
        keys["data-schema"] = "schema.json"
    data = loaded(**keys)

    assert data.legend["features"] == ["age", "ward=east", "ward=north", "ward=west"]
    first, last = (np.array([30.5, 61.25]) - ages.mean()) / ages.std()
    expected = [[first, 0, 0, 1], [0, 0, 1, 0], [last, 0, 0, 1]]
    np.testing.assert_allclose(data.trusted.inputs, expected, atol=1e-5)
    assert data.trusted.labels.tolist() == [2, 2, 1]


def test_a_regressions_labels_are_scaled_as_the_runs():
    ages = wards(regression=True)
    write("t.csv", HEADER, "1,30,east,s0,60", "2,40,west,s0,80")
    expected = (np.array([[60], [80]]) - 2 * ages.mean()) / (2 * ages.std())
    found = loaded(dataset="wards", trusted="t.csv").trusted
    np.testing.assert_allclose(found.labels, expected, atol=1e-5)


@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: x[:, 0] / 16, lambda x: x.reshape(-1, 64).astype(float)]
)
def test_pixels_may_be_bytes_or_real_numbers_and_a_test_image_is_found_in_each_form(form):
    x, y = DIGITS.train.inputs[:6], np.array([7, 7, 3, 9, 3, 7])
    np.savez("t.npz", x=form(x), y=y)
    found = loaded(trusted="t.npz").trusted
    np.testing.assert_array_equal(found.take(np.arange(6))[0], x / 16)
    assert found.labels.tolist() == y.tolist()

    np.savez("t.npz", x=form(np.insert(x[:5], 3, DIGITS.test.inputs[50], axis=0)), y=y)
    with pytest.raises(ConfigError, match=r"scored on 1 of the 6 samples .* they are 4\."):
        loaded(trusted="t.npz")


def test_images_are_brought_to_the_size_and_the_colours_of_the_runs():
    rng = np.random.default_rng(0)
    for name in ["all/cat/0", "all/cat/1", "all/dog/0", "all/dog/1", "all/eel/0", "mine/eel/0"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        colour = rng.integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(colour).save(f"{name}.png")
    Image.new("L", (20, 12), 51).save("mine/eel/0.png")
    x, y = loaded(dataset="all", trusted="mine", image_size=4).trusted.take(np.arange(1))
    np.testing.assert_allclose(x, np.full((1, 3, 4, 4), 0.2), atol=1e-6)
    assert y.tolist() == [2]


def test_a_row_of_the_test_set_is_refused_however_it_is_written():
    wards()
    _, age, ward, site, _ = Path("wards/test.csv").read_text().splitlines()[3].split(",")
    write("t.csv", "site,ward,age,y", "s0,east,30,home", f"{site},{ward.upper()},{age}00,stay")
    with pytest.raises(ConfigError, match="scored on 1 of the 2 samples"):
        loaded(dataset="wards", trusted="t.csv")


def test_rows_that_recur_by_chance_are_accepted_but_the_test_file_is_not():
    Path("few").mkdir()
    rows = ["0,0,no", "0,1,yes", "1,0,yes", "1,1,no"]
    write("few/train.csv", "a,b,y", *rows * 10)
    write("few/test.csv", "a,b,y", *rows * 3)
    write("t.csv", "a,b,y", *rows[:3] * 2)
    assert len(loaded(dataset="few", trusted="t.csv").trusted) == 6
    with pytest.raises(ConfigError, match="scored on 12 of the 12"):
        loaded(dataset="few", trusted="few/test.csv")


@pytest.mark.parametrize(
    ("x", "y", "words"),
    [
        (np.zeros((2, 7, 7), np.uint8), [0, 1], r"must have \(1, 8, 8\)"),
        (np.full((2, 8, 8), 200, np.uint8), [0, 1], "whole numbers from 0 to 16"),
        (np.full((2, 8, 8), -1.5), [0, 1], "whole numbers from 0 to 16"),
        (np.zeros((2, 8, 8), np.uint8), [0, 10], "has the label '10'"),
    ],
)
def test_arrays_that_are_unlike_the_runs_are_refused(x, y, words):
    np.savez("t.npz", x=x, y=y)
    with pytest.raises(ConfigError, match=words):
        loaded(trusted="t.npz")


def test_a_missing_file_and_one_of_another_kind_are_refused():
    with pytest.raises(ConfigError, match=r"There is no .*t\.csv"):
        loaded(trusted="t.csv")
    write("t.csv", "a,y", "1,0")
    with pytest.raises(ConfigError, match=r"Give an \.npz file"):
        loaded(trusted="t.csv")
