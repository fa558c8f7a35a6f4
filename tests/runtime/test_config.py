"""Keys, as Python, a TOML file and a command line give them."""

from pathlib import Path

import numpy as np
import pytest
import tomli_w

from bridge_flower import ConfigError, simulate
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.config.reading import parse_assignments, read_keys
from bridge_flower.runtime.planning.make import make_plan, plan_without_data


def refusal(function, *arguments):
    with pytest.raises(ConfigError) as error:
        function(*arguments)
    [line] = str(error.value).splitlines()
    return line


def plan(keys):
    return make_plan(make_config(keys))


def test_the_defaults_are_the_promised_ones():
    promised = {
        "algorithm": "robust",
        "b": 2,
        "nodes": 50,
        "topology": "erdos-renyi",
        "edge-probability": 0.5,
        "byzantine": 0,
        "attack": "gaussian",
        "attack-scale": 1,
        "dataset": "digits",
        "partition": "iid",
        "model": "linear",
        "rounds": 100,
        "batch-size": 32,
        "learning-rate": 0.05,
        "decay-rounds": 500,
        "weight-decay": 1e-4,
        "seed": 0,
        "hosts": 0,
        "overlay": "relay",
        "faulty-links": 0,
        "attack-start": 0,
        "detect": "off",
        "edge-uptime": 1,
        "message-loss": 0,
        "max-delay": 0,
        "momentum": 0,
        "local-steps": 1,
        "l1": 0,
    }
    default = plan({})
    assert promised.items() <= default.config.keys().items()
    assert default.warnings == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"round": 5}, "There is no key 'round'."),
        ({"learning-rat": 1}, "Did you mean learning-rate?"),
        ({"zzz": 1}, "Choose from algorithm, options, b"),
        ({"run": {"b": 1}}, "Remove the line [run]"),
        ({"batch_size": 1, "batch-size": 2}, "batch-size is given twice"),
        ({"algorithm": "dgdd"}, "algorithm='dgdd' is not valid. Did you mean dgd?"),
        ({"algorithm": "bridge"}, "bridge-t, bridge-m, bridge-k"),
        ({"attack": "sign\nflip"}, "Did you mean sign-flip?"),
        ({"topology": "ring"}, "Did you mean ring-lattice?"),
        ({"dataset": "cifar"}, "Did you mean cifar10?"),
        ({"b": -1}, "b=-1 is not valid. It must be greater than or equal to 0; the default is 2."),
        ({"b": 1.5}, "It must be a whole number"),
        ({"b": "2"}, "It must be a whole number"),
        ({"b": True}, "It must be a whole number"),
        ({"download": "yes"}, "It must be true or false"),
        ({"rounds": 0}, "greater than or equal to 1"),
        ({"rounds": 2**40}, "less than or equal to"),
        ({"seed": 2**32}, "less than 4294967296"),
        ({"edge_probability": 1.5}, "less than or equal to 1"),
        ({"learning_rate": 0}, "greater than 0"),
        ({"learning_rate": float("nan")}, "finite"),
        ({"learning_rate": "fast"}, "It must be a number; the default is 'auto'"),
        ({"byzantine": -1}, "byzantine=-1 is not valid"),
        ({"format": 99}, "Upgrade bridge-flower"),
        ({"byzantine": 50}, "leaves none of the 50 nodes honest"),
        ({"byzantine": "3,50"}, "names node '50', which the graph lacks"),
        ({"hosts": 51}, "Use hosts=50 or fewer"),
        ({"dataset": "mnist"}, "Set data-dir to the folder that holds"),
        ({"topology": "absent.graphml"}, "absent.graphml as GraphML"),
        ({"algorithm": "nnm+iso"}, "algorithm='nnm+iso' is not valid."),
        ({"algorithm": "nnm+dgd"}, "nnm+dgd is no chain. Put arc, nnm or bucketing before one"),
        ({"algorithm": "step-first+next"}, "is no chain. Put step-first before one of"),
        ({"algorithm": "step-first+local"}, "is no chain. Put step-first before one of"),
        ({"algorithm": "step-first+nnm+dgd"}, "is no chain. Put arc, nnm or bucketing"),
        ({"algorithm": "nnm+step-first+ios"}, "Put step-first once, at the start."),
        ({"algorithm": "math:pi"}, "neither a rule nor an algorithm"),
        ({"options": "radius"}, "Write each option once, as NAME=VALUE"),
        ({"options": "tau=1,Tau=2"}, "Write each option once"),
        ({"options": "tau=1 period=2"}, "with commas between"),
        ({"options": 3}, "options=3 is not valid"),
        ({"algorithm": "dgd", "options": "tau=1"}, "dgd has no option 'tau'. Leave options out."),
        ({"algorithm": "resist", "options": "gossip-step=1"}, "Did you mean gossip-steps?"),
        ({"algorithm": "resist", "options": "gossip-steps=1.5"}, "Its default is 3."),
        ({"algorithm": "resist", "options": "gossip-steps=0"}, "a whole number from 1 to 1000"),
        ({"algorithm": "next", "options": "tau=nan"}, "tau must be a number from"),
        ({"algorithm": "kuwaranancharoen", "options": "whole-vectors=yes"}, "default is false"),
        ({"attack": "alie,gausian"}, "Did you mean gaussian?"),
        ({"attack": ""}, "Choose from none, gaussian"),
        ({"attack": []}, "Choose from none, gaussian"),
        ({"attack": "alie+ipm"}, "alie+ipm is no attack"),
        ({"attack": "alie,ipm,pull"}, "attack names 3 attacks, for 2 to run. Raise byzantine."),
        ({"attack": "alie", "attack_scale": "1,2"}, "attack-scale has 2 values, and attack has 1."),
        ({"attack": "alie,ipm", "attack_start": [1, 2, 3]}, "attack-start has 3 values"),
        ({"attack_scale": -1}, "greater than or equal to 0"),
        ({"attack_scale": "big"}, "It must be a number from 0 up, auto or worst"),
        ({"attack_scale": "1,nan"}, "It must be a number from 0 up, auto or worst"),
        ({"attack_scale": ""}, "It must be a number from 0 up, auto or worst"),
        ({"attack_start": 1.5}, "It must be a whole number"),
        ({"attack_start": [1, -1]}, "It must be a whole number from 0 up"),
        ({"attack": "backdoor", "faulty_links": 1}, "a link has none"),
        ({"faulty_links": -1}, "greater than or equal to 0"),
        ({"detect": "exlude"}, "Did you mean exclude?"),
        ({"detect_window": 0}, "greater than or equal to 1"),
        ({"detect_threshold": 0.5}, "greater than or equal to 1"),
        ({"edge_uptime": 0}, "greater than 0"),
        ({"message_loss": 10}, "less than or equal to 1"),
        ({"max_delay": 101}, "less than or equal to 100"),
        (
            {"schedule": "cosine"},
            "Choose from auto, constant, inverse, inverse-floor, inverse-sqrt.",
        ),
        ({"momentum": 1}, "less than 1"),
        ({"nesterov": 1}, "It must be true or false"),
        ({"local_steps": 0}, "greater than or equal to 1"),
        ({"l1": -0.1}, "greater than or equal to 0"),
    ],
    ids=str,
)
def test_a_wrong_key_gets_one_line_with_the_mend(keys, message):
    assert message in refusal(plan, keys)


@pytest.mark.parametrize(
    ("keys", "name", "expected"),
    [
        ({"Batch_Size": 8}, "batch-size", 8),
        ({"algorithm": " BRIDGE_M "}, "algorithm", "bridge-m"),
        ({"attack": "My_Module:Lie"}, "attack", "My_Module:Lie"),
        ({"b": np.int64(3)}, "b", 3),
        ({"learning_rate": 1}, "learning-rate", 1.0),
        ({"learning_rate": "Auto"}, "learning-rate", "auto"),
        ({"algorithm": "UBAR"}, "algorithm", "mozi"),
        ({"algorithm": "NNM + Bridge_M"}, "algorithm", "nnm+bridge-m"),
        ({"algorithm": "nnm + My_Module:Rule"}, "algorithm", "nnm+My_Module:Rule"),
        ({"options": " Warm_Up = 5 ; tau=0.1, "}, "options", "tau=0.1,warm-up=5"),
        ({"options": {"Warm_Up": 5, "tau": 0.1}}, "options", "tau=0.1,warm-up=5"),
        ({"options": {}}, "options", ""),
        ({"attack": "ALIE; Sign_Flip"}, "attack", "alie,sign-flip"),
        ({"attack": "[alie, ipm]"}, "attack", "alie,ipm"),
        ({"attack": ("Alie", "Adaptive + Pull")}, "attack", "alie,adaptive+pull"),
        ({"attack_scale": "2; AUTO"}, "attack-scale", "2.0,auto"),
        ({"attack_scale": np.array([2, 0.5])}, "attack-scale", "2.0,0.5"),
        ({"attack_scale": [2]}, "attack-scale", 2.0),
        ({"attack_start": "[0, 20]"}, "attack-start", "0,20"),
        ({"attack_start": [20]}, "attack-start", 20),
        ({"detect": True}, "detect", "rank"),
        ({"detect": False}, "detect", "off"),
        ({"Detect": "Exclude"}, "detect", "exclude"),
        ({"schedule": "1/T"}, "schedule", "inverse"),
        ({"schedule": "1/sqrt(t)"}, "schedule", "inverse-sqrt"),
        ({"schedule": "Inverse_Sqrt"}, "schedule", "inverse-sqrt"),
    ],
    ids=str,
)
def test_other_spellings_are_understood(keys, name, expected):
    assert make_config({"attack": "alie"}, keys).keys()[name] == expected


def test_a_later_source_wins_however_it_spells_the_key():
    config = make_config({"batch-size": 1, "b": 3}, {"batch_size": 2})
    assert (config.batch_size, config.b) == (2, 3)


def test_paths_are_fixed_to_where_the_user_stands(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd() / "home"))
    config = make_config({"out": Path("Out"), "data_dir": "~/data", "topology": "G.graphml"})
    expected = [str(Path.cwd() / name) for name in ("Out", "home/data", "G.graphml")]
    assert [config.out, config.data_dir, config.topology] == expected


@pytest.mark.parametrize(
    ("byzantine", "faulty"),
    [
        ("3,17", {3, 17}),
        ("[3, 17]", {3, 17}),
        ([17, 3], {3, 17}),
        (np.array([3, 17]), {3, 17}),
        ([3], {3}),
        ("3,", {3}),
        ("3; 17", {3, 17}),
        ([], set()),
        (0, set()),
    ],
    ids=str,
)
def test_faulty_nodes_may_be_listed(byzantine, faulty):
    assert plan({"byzantine": byzantine}).adversary.faulty == faulty


def test_a_count_of_faulty_nodes_is_drawn_by_the_seed():
    first, again, other = (plan({"byzantine": 5, "seed": s}).adversary.faulty for s in (0, 0, 1))
    assert len(first) == len(other) == 5
    assert first == again != other


@pytest.mark.parametrize(
    ("decay", "expected"), [(100, [0.3, 0.15, 0.1]), (0, [0.3, 0.3, 0.3])], ids=["decay", "none"]
)
def test_the_step_halves_after_the_decay_rounds(decay, expected):
    rate = plan({"learning_rate": 0.3, "decay_rounds": decay}).rate
    assert [rate(0), rate(100), rate(200)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"degree": 4}, "degree has no effect with this topology"),
        ({"attack": "nan", "attack_scale": 2}, "attack-scale has no effect with attack=nan"),
        ({"dirichlet_alpha": 2}, "dirichlet-alpha has no effect with partition=iid"),
        ({"data_dir": "data"}, "data-dir has no effect with dataset=digits"),
        ({"algorithm": "bridge-b", "topology": "complete", "nodes": 10}, "learns alone"),
        (
            {"byzantine": 2, "faulty_links": 1},
            "2 nodes and 1 of each node's links are faulty, but b=2",
        ),
    ],
    ids=str,
)
def test_a_doubtful_key_gets_a_warning(keys, message):
    [warning] = plan(keys).warnings
    assert message in warning


@pytest.mark.parametrize(
    "content",
    [
        b'b = 3\nattack = "sign-flip"\n',
        b'\xef\xbb\xbfb = 3\r\nattack = "sign-flip"\r\n',
        b"# a comment\nB = 3\nAttack = 'SIGN_FLIP'",
    ],
    ids=["plain", "BOM and CRLF", "case"],
)
def test_toml_is_read_as_editors_save_it(content):
    Path("run.toml").write_bytes(content)
    assert make_config(read_keys(Path("run.toml"))) == make_config({"b": 3, "attack": "sign-flip"})


def test_toml_may_hold_lists_and_a_table_of_options():
    Path("run.toml").write_text(
        'algorithm = "kuwaranancharoen"\nattack = ["alie", "ipm"]\nattack_scale = [2, "auto"]\n'
        "[options]\nWarm_Up = 7\nwhole-vectors = false\n"
    )
    found = plan(read_keys(Path("run.toml")))
    assert (found.algorithm.warm_up, found.algorithm.whole_vectors) == (7, False)
    assert [attack.scale for attack in found.adversary.attacks] == [2, 0.1]


@pytest.mark.parametrize(
    "assignment",
    [
        "attack=alie,ipm",
        "attack=[alie,ipm]",
        'attack=["alie","ipm"]',
        "attack=['alie', 'ipm']",
    ],
)
def test_a_command_line_may_list_attacks_as_toml_or_python_would(assignment):
    assert make_config(parse_assignments([assignment])).attack == "alie,ipm"


def test_a_saved_config_with_lists_and_options_repeats_the_run():
    keys = {"nodes": 10, "topology": "complete", "rounds": 4, "eval_every": 4, "b": 4}
    keys |= {"algorithm": "resist", "options": {"gossip_steps": 2}, "schedule": "1/sqrt(t)"}
    keys |= {"byzantine": [7, 2, 5], "attack": ["adaptive+pull", "mimic", "uniform"]}
    keys |= {"attack_scale": [1 / 3, "auto", "auto"], "attack_start": [0, 1, 2], "faulty_links": 1}
    keys |= {"momentum": 0.5, "nesterov": True, "local_steps": 2, "l1": 1e-3, "detect": True}
    first = simulate(**keys, max_delay=1)
    saved = read_keys(first.out / "config.toml")
    assert not [value for value in saved.values() if isinstance(value, list | dict)]
    again = simulate(**saved)
    np.testing.assert_equal(again.models, first.models)
    assert again.summary | {"seconds": 0} == first.summary | {"seconds": 0}


def test_a_config_survives_toml():
    config = make_config({"byzantine": [3], "learning_rate": 1e-7, "out": 'a "b" ç'})
    Path("run.toml").write_bytes(tomli_w.dumps(config.keys()).encode())
    assert make_config(read_keys(Path("run.toml"))) == config


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read run.toml"),
        (b"attack = alie", "line 1"),
        (b"b = 1\nb = 2\n", "not valid TOML"),
        (b"b = " + b"[" * 5000, "not valid TOML"),
        (b"b = " + b"1" * 5000, "not valid TOML"),
        ("b = 1".encode("utf-16"), "Save it as UTF-8"),
        (b"#" * 2_000_000, "too large"),
    ],
    ids=["absent", "unquoted", "twice", "nested", "endless number", "utf-16", "huge"],
)
def test_an_unreadable_file_gets_one_line(content, message):
    if content is not None:
        Path("run.toml").write_bytes(content)
    assert message in refusal(read_keys, Path("run.toml"))


@pytest.mark.parametrize(
    ("assignment", "key", "value"),
    [
        ("b=3", "b", 3),
        ("Learning_Rate=1e-2", "learning-rate", 0.01),
        ("learning-rate=auto", "learning-rate", "auto"),
        ("download=True", "download", True),
        ("attack=nan", "attack", "nan"),
        ('attack="alie"', "attack", "alie"),
        ("out=2024", "out", "2024"),
        ("out=b=2", "out", "b=2"),
        ("out=", "out", ""),
        ("byzantine=3", "byzantine", 3),
        ("byzantine='3'", "byzantine", "3"),
        ("byzantine=3,17", "byzantine", "3,17"),
        ("options=radius=0.1,iterations=5", "options", "radius=0.1,iterations=5"),
        ("attack-scale=2", "attack-scale", 2),
        ("attack-scale=2,auto", "attack-scale", "2,auto"),
        ("attack-start=0,20", "attack-start", "0,20"),
        ("schedule=1/t", "schedule", "1/t"),
        ("nesterov=TRUE", "nesterov", True),
    ],
)
def test_an_assignment_takes_the_type_of_its_key(assignment, key, value):
    keys = parse_assignments([assignment])
    assert keys == {key: value}
    assert type(keys[key]) is type(value)


@pytest.mark.parametrize(("text", "expected"), [("true", "rank"), ("False", "off")])
def test_a_command_line_may_switch_the_detector_as_toml_does(text, expected):
    assert make_config(parse_assignments([f"detect={text}"])).detect == expected


def test_the_last_assignment_of_a_key_wins():
    assert parse_assignments(["batch_size=1", "batch-size=2"]) == {"batch-size": 2}


def test_an_argument_without_an_equals_sign_is_refused():
    assert "'rounds' is not KEY=VALUE" in refusal(parse_assignments, ["rounds", "=", "5"])


@pytest.mark.parametrize(
    ("keys", "rate"),
    [
        ({"nodes": 1875}, 0.02),
        ({"nodes": 7500}, 0.01),
        ({"nodes": 7500, "algorithm": "centralized"}, 0.02),
    ],
)
def test_the_automatic_rate_falls_once_a_node_has_less_than_a_batch(keys, rate):
    config = make_config({"dataset": "mnist", "topology": "ring-lattice"}, keys)
    assert plan_without_data(config).config.learning_rate == rate
