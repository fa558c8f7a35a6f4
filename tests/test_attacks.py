"""What each attack sends, and that BRIDGE-T withstands it."""

import sys

import numpy as np
import pytest

from bridge_flower import ConfigError
from bridge_flower.algorithms.base import Clock
from bridge_flower.attacks import ATTACKS, find_attack
from bridge_flower.attacks.adversary import Adversary
from bridge_flower.runtime.config import make_config
from bridge_flower.runtime.plan import make_plan

LIKE = np.ones(20_000, np.float32)
ROUNDS = 40
HONEST_NODES = [0, 1, 2, 4, 5, 6, 8, 9]


def sent(name, scale=None, *, seed=0, node=0, clock=None):
    adversary = Adversary(frozenset({0, 1}), find_attack(name, scale), seed)
    return adversary.packet(node, LIKE, clock or Clock())


def told(name, scale=None, *, heard=True):
    """Return what nodes 3 and 4 tell node 0, whose other neighbours have μ (2, 6) and σ (1, 4)."""
    valid = {1: np.float32([1, 2]), 2: np.float32([3, 10]), 9: np.float32([99, 99])}
    adversary = Adversary(frozenset({3, 4, 5}), find_attack(name, scale))
    own, senders = np.float32([7, 8]), np.array([1, 2, 3, 4])
    lies = adversary.tailor(0, own, senders, valid if heard else {}, Clock(5))
    assert list(lies) == [3, 4]
    assert own.tolist() == [7, 8]
    assert all(lie.dtype == np.float32 for lie in lies.values())
    return [lie.tolist() for lie in lies.values()]


def train(rounds=ROUNDS, **keys):
    defaults = {"nodes": 10, "topology": "complete", "byzantine": "3,7", "b": 2, "batch_size": 0}
    plan = make_plan(make_config(defaults, keys))
    host = plan.host(plan.nodes)
    for _ in range(rounds):
        host.step({})
    _, accuracies = plan.task.evaluate(list(host.honest_models().values()))
    return host, accuracies


@pytest.fixture
def my_attack(tmp_path, monkeypatch):
    """Write a module whose `attack(view)` has the given body, and return its name."""

    def write(body):
        source = f"import numpy\nseen = []\ndef attack(view):\n    {body}\n"
        (tmp_path / "my_module.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return "my_module:attack"

    yield write
    sys.modules.pop("my_module", None)


@pytest.mark.parametrize(("scale", "deviation"), [(None, 1), (10, 10), (0, 0)])
def test_gaussian_is_centred_noise_of_the_given_scale(scale, deviation):
    noise = sent("gaussian", scale)
    quantiles = np.quantile(noise, [0.0228, 0.1587, 0.5, 0.8413, 0.9772])
    np.testing.assert_allclose(quantiles, deviation * np.arange(-2, 3), atol=0.06 * deviation)


@pytest.mark.parametrize(("scale", "width"), [(None, 1), (10, 10)])
def test_uniform_fills_the_interval_below_zero(scale, width):
    noise = sent("uniform", scale)
    assert -width <= noise.min() <= noise.max() <= 0
    shares = np.linspace(0, 1, 5)
    np.testing.assert_allclose(np.quantile(noise, shares), width * (shares - 1), atol=0.02 * width)


def test_nan_sends_every_kind_of_value_that_is_not_finite():
    assert set(map(str, sent("nan"))) == {"nan", "inf", "-inf"}


def test_huge_sends_finite_values_of_both_signs():
    assert set(sent("huge")) == {np.float32(3e38), np.float32(-3e38)}


@pytest.mark.parametrize("name", ["gaussian", "uniform", "nan", "huge"])
def test_noise_has_the_form_of_an_honest_vector(name):
    assert (sent(name).shape, sent(name).dtype) == (LIKE.shape, LIKE.dtype)


def test_malformed_sends_junk_bytes_or_a_wrong_size():
    packets = [sent("malformed", clock=Clock(round)) for round in range(20)]
    assert {type(packet) for packet in packets} == {bytes, np.ndarray}
    assert all(np.shape(packet) != LIKE.shape for packet in packets)


def test_silent_sends_nothing():
    assert sent("silent") is None


@pytest.mark.parametrize("name", ATTACKS)
def test_an_honest_node_sends_its_own_vector(name):
    assert sent(name, node=2) is LIKE


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"node": 1}, {"clock": Clock(1)}, {"clock": Clock(0, 1)}], ids=str
)
def test_noise_repeats_unless_the_seed_node_or_clock_changes(change):
    np.testing.assert_array_equal(sent("gaussian", **change), sent("gaussian", **change))
    assert not np.array_equal(sent("gaussian", **change), sent("gaussian"))


@pytest.mark.parametrize(
    ("name", "scale", "expected"),
    [
        ("sign-flip", None, [-2, -6]),
        ("sign-flip", 3, [-6, -18]),
        ("alie", None, [0.5, 0]),
        ("alie", 2, [0, -2]),
        ("alie", 0, [2, 6]),
    ],
)
def test_omniscient_lies_come_from_the_receivers_honest_neighbours(name, scale, expected):
    assert told(name, scale) == [expected, expected]


def test_with_no_honest_neighbour_a_lie_comes_from_the_receiver_itself():
    assert told("sign-flip", heard=False) == [[-7, -8], [-7, -8]]


def test_a_users_attack_sees_the_view_and_may_tell_each_lie_apart(my_attack):
    name = my_attack("seen.append(view); return numpy.outer(range(view.count), view.own)")
    assert told(name, 2.5) == [[0, 0], [7, 8]]
    [view] = sys.modules["my_module"].seen
    assert view.honest.tolist() == [[1, 2], [3, 10]]
    assert (view.count, view.round, view.scale) == (2, 5, 2.5)


def test_a_users_attack_draws_repeatable_random_numbers(my_attack):
    name = my_attack("return view.rng.random((view.count, 2))")
    assert told(name) == told(name)


def test_a_users_attack_cannot_write_to_the_nodes(my_attack):
    name = my_attack("view.own[:] = view.honest[:] = numpy.nan; return view.own")
    host, _ = train(3, attack=name)
    dropping, _ = train(3, attack="nan")
    np.testing.assert_equal(host.honest_models(), dropping.honest_models())
    assert host.tally == dropping.tally


def test_a_users_attack_reaches_the_nodes(my_attack):
    name = my_attack("return numpy.tile(-10 * view.own - 1, (view.count, 1))")
    assert train(attack=name)[1].min() > 0.88
    assert train(attack=name, b=0)[1].max() < 0.5


@pytest.mark.parametrize("result", ["None", "1.0", "'lie'", "numpy.zeros((3, 2))"])
def test_a_users_attack_is_told_what_to_return(my_attack, result):
    with pytest.raises(ConfigError, match=r"The attack returned .* here \(2, 2\)"):
        told(my_attack(f"return {result}"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gausian", "Did you mean gaussian?"),
        ("no_such_module:attack", "ModuleNotFoundError"),
        ("math:no_such_function", "module:callable"),
        ("math:pi", "not callable"),
    ],
)
def test_an_attack_that_cannot_be_found_is_explained(name, message):
    with pytest.raises(ConfigError) as error:
        find_attack(name)
    assert message in str(error.value)


@pytest.mark.parametrize("name", ATTACKS)
def test_bridge_t_learns_under_every_attack_and_counts_what_it_lost(name):
    host, accuracies = train(attack=name)
    assert list(host.honest_models()) == HONEST_NODES
    assert accuracies.min() > 0.88
    lies = 2 * len(HONEST_NODES) * ROUNDS
    assert host.tally == {
        "bytes_sent": 9 * len(HONEST_NODES) * ROUNDS * 650 * 4,
        "dropped": lies if name in ("nan", "malformed") else 0,
        "missing": lies if name == "silent" else 0,
        "unscreened": 0,
    }


@pytest.mark.parametrize("name", ["gaussian", "uniform", "huge", "sign-flip", "alie"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the ruined models overflow
def test_a_strong_attack_ruins_a_plain_mean_but_not_a_trimmed_one(name):
    assert train(attack=name, attack_scale=100, b=2)[1].min() > 0.88
    assert train(attack=name, attack_scale=100, b=0)[1].mean() < 0.6


def test_under_none_the_faulty_nodes_behave():
    behaving, _ = train(3, attack="none")
    faultless, _ = train(3, byzantine=0)
    np.testing.assert_equal(behaving.states, faultless.states)
