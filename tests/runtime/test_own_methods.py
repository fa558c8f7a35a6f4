"""Rules and algorithms of a user's own, and the command that lists them with ours."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from placements import assert_same, run_on
from typer.testing import CliRunner

from bridge_flower import ConfigError, simulate
from bridge_flower.algorithms.catalogue import ALGORITHMS
from bridge_flower.attacks import ATTACKS
from bridge_flower.cli import app

KEYS = {"nodes": 6, "topology": "complete", "b": 1, "byzantine": 1, "rounds": 3}
MODULE = '''
from dataclasses import dataclass

import numpy as np

from bridge_flower.algorithms import Algorithm, Gossip
from bridge_flower.rules import CustomRule


@dataclass(frozen=True)
class Quantile(CustomRule):
    """A quantile of each coordinate."""

    share: float = 0.25
    with_own: bool = False

    def combine(self, own, neighbours, b):
        return np.quantile([own, *neighbours] if self.with_own else neighbours, self.share, axis=0)

    def least_neighbours(self, b):
        return 4 * b + 1


@dataclass(frozen=True)
class Lazy(Gossip):
    keep: float = 0.5

    def combine(self, w, inbox, turn):
        return self.keep * w + (1 - self.keep) * inbox.mix()


class Counting(Algorithm):
    """Sends a count after its parameters, and becomes the sum of those that it hears."""

    def start(self, w, turn):
        return {"w": w, "count": np.ones(1, w.dtype)}

    def send(self, state, turn):
        return np.concatenate([state["w"], state["count"]])

    def step(self, state, inbox, turn):
        total = inbox.vectors()[:, -1].sum()
        return {"w": np.full_like(state["w"], total), "count": state["count"] + 1}


class Short(CustomRule):
    def combine(self, own, neighbours, b):
        return own[1:]


class Forgetful(CustomRule):
    def combine(self, own, neighbours, b):
        own += 1


class Unfinished(CustomRule):
    pass


class ShortGossip(Gossip):
    def combine(self, w, inbox, turn):
        return w[1:]


instance = Quantile(1)


def function(own, neighbours):
    return own
'''
MEDIAN = {"options": "share=0.5,with-own=true"}


@pytest.fixture(autouse=True)
def _users_module(monkeypatch):
    Path("my_methods.py").write_text(MODULE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_methods", None)


def learnt(algorithm, **keys):
    return np.array(list(simulate(**KEYS | keys, algorithm=algorithm).models.values()))


@pytest.mark.parametrize(
    ("algorithm", "keys", "twin", "same"),
    [
        ("my_methods:Quantile", MEDIAN, "bridge-m", True),
        ("my_methods:Quantile", {}, "bridge-m", False),
        ("nnm+my_methods:Quantile", MEDIAN, "nnm+bridge-m", True),
        ("nnm+my_methods:Quantile", MEDIAN, "bridge-m", False),
    ],
)
def test_an_own_rule_with_the_medians_options_learns_as_the_median(algorithm, keys, twin, same):
    assert np.allclose(learnt(algorithm, **keys), learnt(twin), atol=1e-6) == same


@pytest.mark.parametrize(("keep", "twin"), [(0, "dgd"), (1, "local")])
def test_an_own_gossip_takes_its_options_and_the_runs_momentum(keep, twin):
    own = learnt("my_methods:Lazy", options={"keep": keep}, momentum=0.5)
    np.testing.assert_array_equal(own, learnt(twin, momentum=0.5))


@pytest.mark.filterwarnings("ignore:The loss rose")
def test_an_own_algorithm_keeps_and_sends_its_own_state():
    assert np.unique(learnt("my_methods:Counting", byzantine=0)).tolist() == [5 * 3]


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm": "nnm+my_methods:Quantile"} | MEDIAN,
        {"algorithm": "my_methods:Lazy", "options": "keep=0.9"},
    ],
    ids=["rule", "gossip"],
)
def test_an_own_method_is_the_same_on_two_hosts(keys):
    assert_same(run_on(2, **KEYS | keys)[0], simulate(**KEYS | keys))


@pytest.mark.parametrize(
    ("algorithm", "keys", "words"),
    [
        ("no_module:Quantile", {}, "Cannot load algorithm 'no_module:Quantile'"),
        ("my_methods:Missing", {}, "Cannot load algorithm 'my_methods:Missing'"),
        ("bridge-tt", {}, "Did you mean bridge-t"),
        ("my_methods:function", {}, "neither a rule nor an algorithm"),
        ("my_methods:instance", {}, "neither a rule nor an algorithm"),
        ("my_methods:Unfinished", {}, "Cannot make my_methods:Unfinished: .*combine"),
        ("nnm+my_methods:Lazy", {}, "is no chain"),
        ("my_methods:Quantile+ios", {}, "is no chain"),
        ("my_methods:Short", {}, r"shape \(649,\).* here \(650,\)"),
        ("my_methods:Forgetful", {}, "Return real numbers"),
        ("my_methods:ShortGossip", {}, "649.*650"),
        ("my_methods:Quantile", {"b": 2}, r"needs 9\b"),
        ("my_methods:Quantile", {"options": "shar=1"}, "no option 'shar'. Did you mean share"),
        ("my_methods:Quantile", {"options": "share=half"}, "share=half is not valid.* 0.25"),
        ("my_methods:Quantile", {"options": "with-own=2"}, "with-own=2 is not valid.* false"),
        ("my_methods:Counting", {"options": "keep=1"}, "Leave options out"),
        ("my_methods:Counting", {"momentum": 0.5}, "momentum cannot be honoured"),
        ("resist", {"options": "gossip-steps=1.5"}, "gossip-steps=1.5 is not valid"),
        ("mozi", {"options": "shortlist=2"}, "shortlist must be a number from 0 to 1"),
    ],
)
def test_a_mistake_is_explained(algorithm, keys, words):
    with pytest.raises(ConfigError, match=words):
        learnt(algorithm, **keys)


def listing(*arguments):
    return CliRunner().invoke(app, ["list", *arguments], env={"COLUMNS": "200"})


def test_the_list_has_a_line_for_every_algorithm_and_attack():
    done = listing()
    assert done.exit_code == 0
    assert {line.partition(" ")[0] for line in done.stdout.splitlines()} >= {*ALGORITHMS, *ATTACKS}
    assert "gossip-steps=3" in done.stdout


def test_the_list_as_json_has_the_least_neighbourhoods_for_a_b():
    listed = json.loads(listing("--json", "-b", "3").stdout)
    least = {entry["name"]: entry["min_neighbours"] for entry in listed["algorithms"]}
    assert list(least) == list(ALGORITHMS)
    assert [entry["name"] for entry in listed["attacks"]] == list(ATTACKS)
    expected = {"bridge-t": 7, "bridge-k": 6, "bridge-b": 13, "kuwaranancharoen": 10, "local": 0}
    assert least.items() >= expected.items()
    for entry in listed["algorithms"]:
        assert entry["summary"]
        assert all(option["meaning"] for option in entry["options"].values())


def test_the_list_describes_an_own_method_and_a_chain():
    done = listing("my_methods:Quantile", "bucketing+my_methods:Quantile", "--json")
    own, chain = json.loads(done.stdout)["algorithms"]
    assert (own["summary"], own["min_neighbours"]) == ("A quantile of each coordinate.", 9)
    assert own["options"]["share"]["default"] == 0.25
    assert set(chain["options"]) == {"size", "seed", "share", "with-own"}
    assert chain["min_neighbours"] == 2 * 8 + 1


def test_the_list_explains_a_name_that_it_cannot_find():
    done = listing("my_methods:Missing")
    assert done.exit_code != 0
    assert "Cannot load algorithm" in done.output
