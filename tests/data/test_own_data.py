"""The user's own files: what is read from them, and what is refused with its line."""

from pathlib import Path

import duckdb
import numpy as np
import pytest
from PIL import Image
from sklearn.linear_model import LinearRegression

from bridge_flower import ConfigError, load_model, simulate
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.data import load_data
from bridge_flower.runtime.planning.make import make_plan

TABLE = """width,depth,colour,kind
1.5,1200,red,fir
2.25,-3,blue,oak
0.5,40,red,oak
4,7,blue,fir
3.5,0,red,fir
"""
ROWS = [
    [0.5, 40, 0, 1, 1],
    [1.5, 1200, 0, 1, 0],
    [2.25, -3, 1, 0, 1],
    [3.5, 0, 0, 1, 0],
    [4, 7, 1, 0, 0],
]
NUMBERS = "6,2,9,0,1\n5,1,8,1,0\n7,3,9,4,1\n5,2,8,0,0\n6,1,9,1,1\n"
STRICT = {"missing": "refuse"}
SMALL = {"nodes": 6, "topology": "complete", "algorithm": "bridge-t", "b": 1, "byzantine": 1}


def load(dataset, **keys):
    return load_data(make_config({"dataset": dataset, **keys}))


def table(text, encoding="utf-8", **keys):
    Path("t.csv").write_bytes(text.encode(encoding))
    return load("t.csv", **{"label": "kind", "standardise": False} | keys)


def rows(data):
    parts = [np.column_stack([part.inputs, part.labels]) for part in (data.train, data.test)]
    return sorted(np.concatenate(parts).tolist())


def save_table(path, x, y):
    header = ",".join([*(f"x{column}" for column in range(x.shape[1])), "label"])
    np.savetxt(path, np.column_stack([x, y]), delimiter=",", header=header, comments="")


def blobs(count, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=count)
    return 5 * np.eye(3)[y] + rng.standard_normal((count, 3)), y


def test_a_table_gives_its_numbers_a_feature_for_each_text_and_named_classes():
    data = table(TABLE)
    assert rows(data) == ROWS
    assert data.legend == {
        "classes": ["fir", "oak"],
        "features": ["width", "depth", "colour=blue", "colour=red"],
    }
    assert (len(data.train), len(data.test)) == (4, 1)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE, "utf-8-sig"),
        (TABLE.replace(",", "\t"), "utf-16"),
        (TABLE.replace(",", ";").replace(".", ",").replace("\n", "\r\n"), "cp1252"),
        ("Trees, autumn\n\n" + TABLE + ",,,\n\n", "utf-8"),
        (TABLE.upper(), "utf-8"),
        (TABLE.replace("oak", "oak.", 1), "utf-8"),
        (TABLE.replace("oak", "\xf6ak", 1).replace("oak", "o\u0308ak"), "utf-8"),
        (TABLE.replace("oak", "Oak", 1).replace(",", " , "), "utf-8"),
        (TABLE.replace("1200", '"1,200"').replace("-3", "−3"), "utf-8"),
        ("".join(f"{n or ''},{line}\n" for n, line in enumerate(TABLE.split())), "utf-8"),
    ],
    ids=[
        "bom",
        "tabs",
        "european",
        "title",
        "capitals",
        "stop",
        "accents",
        "spaces",
        "thousands",
        "row-numbers",
    ],
)
def test_a_table_as_people_save_it_reads_the_same(text, encoding):
    assert rows(table(text, encoding)) == ROWS


@pytest.mark.parametrize(
    ("text", "keys", "words"),
    [
        (TABLE.replace("-3", ""), STRICT, "line 3: the cell in column 'depth' is missing"),
        (TABLE.replace("40", "n/a"), STRICT, "line 4: 'n/a' in column 'depth' is missing"),
        (TABLE.replace("oak", "", 1), STRICT, "line 3: the cell in column 'kind' is missing"),
        (TABLE.replace("40", "deep"), {}, "line 4: 'deep' in column 'depth' is not a number"),
        (TABLE.replace("40,", ""), {}, "line 4: only 3 of 4 cells"),
        (NUMBERS, {"label": 2}, "line 1: '6,2,9,0,1' looks like data.* header=false"),
        (NUMBERS, {"label": 4}, "line 3: .* looks like data"),
        (NUMBERS, {"label": ""}, "line 1: .* looks like data"),
        (TABLE.split("\n", 1)[1], {"label": "fir"}, "line 1: .* looks like data"),
        (NUMBERS, {"label": 5, "header": False}, "from 0 to 4, or -1"),
        (TABLE, {"label": -1, "header": False}, "line 1: 'width' in column '0' is not a number"),
        (TABLE.replace("40", "1e99"), {}, "line 4: '1e99' in column 'depth' is too large"),
        (TABLE.replace("4,7", "4,7,7"), {}, "line 5: 5 cells"),
        (TABLE.replace("depth", "Width"), {}, "line 1: 'width' names 2 columns"),
        ("a;kind\n1,200;fir\n3,400;oak\n", {}, "line 2: .* may have a decimal comma"),
        (TABLE, {"label": "kinds"}, "no column 'kinds'.* Did you mean kind"),
        (TABLE, {"label": ""}, "needs label=COLUMN"),
        (TABLE, {"ignore": "color"}, "Did you mean colour"),
        (TABLE, {"problem": "regression"}, "are text"),
        (TABLE.replace("oak", "fir"), {}, "have 1 value,"),
        (TABLE.split()[0], {}, "no rows under its header"),
        ("", {}, "is empty"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(text, keys, words):
    with pytest.raises(ConfigError, match=words):
        table(text, **keys)


def test_without_a_header_columns_go_by_position_and_the_first_row_counts():
    data = table(NUMBERS, header=False, label=2, ignore=[1, -1])
    assert rows(data) == [[5, 0, 0], [5, 1, 0], [6, 0, 1], [6, 1, 1], [7, 4, 1]]
    assert data.legend == {"classes": ["8", "9"], "features": ["0", "3"]}


def test_numbers_may_name_the_columns():
    body = TABLE.split("\n", 1)[1]
    assert rows(table("2019,2020,colour,kind\n" + body)) == ROWS
    assert rows(table("7,3,5,1\n" + body, label=1, header=True)) == ROWS
    by_pandas = table("0,1,2,3\n" + body, label=3)
    assert (rows(by_pandas), "taken for its header" in by_pandas.warnings[0]) == (ROWS, True)


@pytest.mark.parametrize("gap", ["", " ", "NA", "?", "nan"])
@pytest.mark.parametrize("european", [False, True])
def test_missing_cells_get_the_training_mean_and_rows_without_a_label_go(gap, european):
    Path("d").mkdir()
    files = {
        "train": f"1.5,red,a\n{gap},red,b\n4.5,{gap},a\n6,blue,b\n9,red,b\n90,blue,{gap}\n",
        "test": f"{gap},red,b\n70,blue,a\n",
    }
    for name, text in files.items():
        text = "age,colour,y\n" + text
        Path(f"d/{name}.csv").write_text(text.translate({44: 59, 46: 44}) if european else text)
    data = load("d", standardise=False)
    assert data.train.inputs.tolist() == [
        [1.5, 0, 1],
        [5.25, 0, 1],
        [4.5, 0.25, 0.75],
        [6, 1, 0],
        [9, 0, 1],
    ]
    assert data.test.inputs.tolist() == [[5.25, 0, 1], [70, 1, 0]]
    assert data.legend["classes"] == ["a", "b"]
    assert data.warnings[0].endswith("left out: 1.")
    assert data.warnings[1].endswith("3 in all: 2 in 'age', 1 in 'colour'.")


def test_a_word_for_a_gap_is_a_value_where_no_number_is_missing():
    data = table(TABLE.replace("blue", "None").replace("oak", "NA"))
    assert data.legend["features"][2:] == ["colour=None", "colour=red"]
    assert "'NA' in" in data.warnings[0]


@pytest.mark.parametrize("standardise", [True, False])
def test_a_loaded_model_imputes_as_the_run_did(standardise):
    import torch

    Path("d").mkdir()
    Path("d/train.csv").write_text("a,b,y\n" + "1,,0.5\n2,4,1.5\n3,8,2.5\n" * 2)
    Path("d/test.csv").write_text("a,b,y\n1,5,0.5\n3,9,2.5\n")
    with pytest.warns(UserWarning, match="2 in all: 2 in 'b'"):
        run = simulate(dataset="d", standardise=standardise, rounds=3, **SMALL)
    model = load_model(run.out, torch.nn.Linear(2, 1))
    gap, mean, other = model(torch.tensor([[1, np.nan], [1, 6], [1, 0]])).ravel().tolist()
    assert gap == mean != other


def test_parquet_reads_as_the_same_table_in_csv_does():
    text = TABLE.replace("-3", "").replace("1.5", "1.234").replace("2.25", "2")
    text = text.replace("0.5", "5").replace("3.5", "3")
    expected = table(text)
    columns = "*, 7 as __index_level_0__"
    duckdb.sql(f"copy (select {columns} from 't.csv') to 't[1].parquet'")
    data = load("t[1].parquet", label="kind", standardise=False)
    assert (rows(data), data.legend) == (rows(expected), expected.legend)

    # A decimal comma in a column of text says nothing about a column of real numbers.
    duckdb.sql("copy (select *, '0,5' as price from 't.csv') to 'u.parquet'")
    assert rows(load("u.parquet", label="kind", standardise=False))[0][0] == pytest.approx(1.234)
    with pytest.raises(ConfigError, match="row 2: the cell in column 'depth' is missing"):
        load("u.parquet", label="kind", **STRICT)


def test_parquet_columns_go_by_any_name_or_by_position():
    Path("t.csv").write_text(TABLE)
    duckdb.sql("""copy (select width "a ""b"".*", * exclude width from 't.csv') to 't.parquet'""")
    for keys in {"label": "kind"}, {"label": -1, "header": False}:
        assert rows(load("t.parquet", standardise=False, **keys)) == ROWS
    with pytest.raises(ConfigError, match=r"has no column 'kinds'\. Did you mean kind"):
        load("t.parquet", label="kinds")


def test_bad_parquet_is_refused():
    Path("t.parquet").write_text(TABLE)
    with pytest.raises(ConfigError, match="as Parquet"):
        load("t.parquet")
    duckdb.sql(f"copy (select {'1,' * 200} 1 as y from range(250000)) to 'big.parquet'")
    with pytest.raises(ConfigError, match="over 50,000,000 cells"):
        load("big.parquet")


def test_auto_converges_where_one_node_holds_an_outlier():
    rng = np.random.default_rng(1)
    x = rng.standard_normal((500, 3))
    x[:, 0] = np.exp(1.5 * x[:, 0])
    save_table("t.csv", x, x @ [0.2, 1, -1] + 0.5 * rng.standard_normal(500))
    data = load("t.csv")
    best = LinearRegression().fit(data.train.inputs, data.train.labels)
    r2 = simulate(dataset="t.csv", algorithm="bridge-t", byzantine=2).summary["accuracy"]["min"]
    assert r2 > best.score(data.test.inputs, data.test.labels) - 0.03


def test_a_column_of_names_is_refused_until_it_is_ignored():
    named = "".join(f"{f'n{n}' if n else 'id'},{line}\n" for n, line in enumerate(TABLE.split()))
    with pytest.raises(ConfigError, match="Set ignore='id'"):
        table(named)
    assert rows(table(named, ignore="ID")) == ROWS


def test_standardising_goes_by_the_training_rows_and_spares_text():
    raw, data = table(TABLE), table(TABLE, standardise=True)
    numbers = raw.train.inputs[:, :2]
    expected = (raw.test.inputs[:, :2] - numbers.mean(axis=0)) / numbers.std(axis=0)
    assert data.test.inputs[:, :2] == pytest.approx(expected, rel=1e-5)
    assert (data.train.inputs[:, 2:] == raw.train.inputs[:, 2:]).all()


def test_a_table_is_learnt_under_attack_and_only_by_screening():
    x, y = blobs(600)
    save_table("t.csv", x * [1e4, 1, 1e-3], y)
    keys = {"dataset": "t.csv", "attack_scale": 100, **SMALL}
    screened = simulate(**keys).summary
    assert screened["accuracy"]["mean"] > 0.97
    assert (screened["metric"], screened["classes"]) == ("accuracy", ["0", "1", "2"])
    with pytest.warns(UserWarning, match="The loss rose"):
        assert simulate(**keys | {"algorithm": "dgd"}).summary["accuracy"]["mean"] < 0.8


def test_a_regression_reaches_the_least_squares_fit():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((900, 3))
    y = x @ [2, -1, 0.5] + 7 + rng.standard_normal(900)
    np.savez("r.npz", x=x[:600], y=y[:600], x_test=x[600:], y_test=y[600:])
    result = simulate(dataset="r.npz", algorithm="centralized", byzantine=0, batch_size=0, nodes=6)

    design = np.column_stack([x, np.ones(900)])
    best = np.linalg.lstsq(design[:600], y[:600])[0]
    r2 = 1 - np.square(design[600:] @ best - y[600:]).mean() / y[600:].var()
    assert result.models[0] == pytest.approx(best, abs=2e-3)
    assert result.summary["metric"] == "r2"
    assert result.summary["accuracy"]["mean"] == pytest.approx(r2, abs=1e-3)


@pytest.mark.parametrize(
    ("labels", "problem", "classes"),
    [
        ([-1, 1], "auto", 2),
        ([0.5, 1], "auto", 0),
        (range(100, 200), "auto", 0),
        ([1, 2, 3], "regression", 0),
        ([0.5, 1], "classification", 2),
        (["b", "a"], "auto", 2),
    ],
)
def test_the_labels_decide_the_problem_unless_it_is_given(labels, problem, classes):
    np.savez("d.npz", x=np.ones((100, 2)), y=np.resize(list(labels), 100))
    assert load("d.npz", problem=problem).classes == classes


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"data": np.ones((4, 2))}, "there must be arrays x and y"),
        ({"x": np.ones((4, 2)), "y": [0, 1]}, "a row or an image for each label"),
        ({"x": [[1], [np.nan]], "y": [0, 1]}, "NaN or infinity, in row 1"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "Cannot read"),
        ({"x": [[1], [2]], "y": [0, 1], "x_test": [[1, 2]], "y_test": [0]}, "another shape"),
    ],
)
def test_bad_arrays_are_refused(arrays, words):
    np.savez("d.npz", **arrays)
    with pytest.raises(ConfigError, match=words):
        load("d.npz")


def save_images(root, size=(6, 4)):
    for name, colour in {"red": (255, 0, 0), "blue": (0, 0, 255)}.items():
        Path(root, name).mkdir(parents=True)
        Path(root, name, ".DS_Store").write_text("")
        for number in range(5):
            Image.new("RGB", size, colour).save(Path(root, name, f"{number}.PNG"))


def test_class_folders_give_images_with_their_folders_names():
    save_images("pictures")
    data = load("pictures")
    x, y = data.train.take(np.arange(8))
    assert (data.shape, data.legend["classes"]) == ((3, 4, 6), ["blue", "red"])
    assert x[:, 0, 0, 0].tolist() == y.tolist()


def test_images_of_several_sizes_need_image_size():
    save_images("pictures/train")
    save_images("pictures/test", size=(9, 9))
    with pytest.raises(ConfigError, match="Set image-size"):
        load("pictures")
    data = load("pictures", image_size=4)
    assert (data.shape, len(data.train), len(data.test)) == ((3, 4, 4), 10, 10)


def test_a_damaged_image_is_named():
    save_images("pictures")
    Path("pictures/red/3.PNG").write_text("no picture")
    with pytest.raises(ConfigError, match=r"Cannot read the image .*3\.PNG"):
        load("pictures")


def node_files(sizes):
    Path("sites").mkdir()
    for name, size in sizes.items():
        save_table(f"sites/{name}.csv", *blobs(size, size))
    return {"dataset": "sites", "algorithm": "dgd", "byzantine": 0}


def test_files_go_to_numbered_nodes_in_natural_order():
    keys = node_files({"site1": 10, "site2": 20, "site10": 30, "Test": 40})
    task = make_plan(make_config(keys, {"nodes": 3, "topology": "complete"})).task
    assert ([len(shard) for shard in task.shards], len(task.data.test)) == ([10, 20, 30], 40)
    with pytest.raises(ConfigError, match="Set nodes=3"):
        simulate(**keys, nodes=4)
    assert simulate(**keys, rounds=1).summary["nodes"] == 3


def test_files_go_to_named_nodes_by_name():
    keys = node_files({"ash": 10, "elm": 20, "yew": 30, "test": 40})
    Path("edges.csv").write_text("source,target\nYew,Ash\nAsh,Elm\n")
    plan = make_plan(make_config(keys, {"topology": "edges.csv"}))
    sizes = dict(zip(plan.topology.names, map(len, plan.task.shards), strict=True))
    assert sizes == {"Ash": 10, "Elm": 20, "Yew": 30}


def test_local_samples_cuts_each_share():
    whole, cut = (make_plan(make_config({"local_samples": n})).task.shards for n in (0, 5))
    assert all(len(few) == 5 and set(few) < set(rest) for few, rest in zip(cut, whole, strict=True))
    with pytest.raises(ConfigError, match="a node has only 28"):
        simulate(local_samples=29)


def test_a_flower_datasets_partitioner_shares_out_the_rows():
    Path("my_split.py").write_text(
        "from flwr_datasets.partitioner import PathologicalPartitioner as P\n"
        "def pairs(nodes): return P(nodes, 'label', 2, 'deterministic')\n"
        "fixed = pairs(10)\n"
    )
    task = make_plan(make_config({"partition": "my_split:pairs"})).task
    assert {len(set(task.data.train.labels[shard])) for shard in task.shards} == {2}
    assert sorted(np.concatenate(task.shards)) == list(range(len(task.data.train)))
    with pytest.raises(ConfigError, match="10 partitions, for 50 nodes"):
        simulate(partition="my_split:fixed")


def test_a_run_is_not_resumed_on_changed_data():
    save_table("t.csv", *blobs(100))
    simulate(dataset="t.csv", rounds=4, checkpoint_every=2, out="run", **SMALL)
    summary = Path("run/summary.json")
    summary.write_text(summary.read_text().replace("completed", "interrupted"))
    save_table("t.csv", *blobs(100, seed=1))
    with pytest.raises(ConfigError, match="data"):
        simulate(resume="run")
