"""The attacks that know the model's layers, and those that also take its gradients."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from hosts import advance, final_accuracy, trained
from users_apps import HOOK, NUMPY, changed

from bridge_flower import ConfigError, attack_mod, simulate
from bridge_flower.attacks import find_attack
from bridge_flower.attacks.adversary import Adversary, Victim
from bridge_flower.attacks.base import Query
from bridge_flower.common import Clock
from bridge_flower.devices.local.settings import check_fit_for_devices
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.snapshot import Snapshot
from bridge_flower.tasks.models.catalogue import MODELS

SHAPES = [(4, 6), (4,), (3, 4), (3,)]
ARRAYS = [slice(0, 24), slice(24, 28), slice(28, 40), slice(40, 43)]
RNG = np.random.default_rng(0)
# The arrays' spreads differ, and the honest nodes agree on the first layer's last three inputs.
WIDTHS = np.concatenate([np.tile([1, 1, 1, 0, 0, 0], 4), [0.1] * 4, [0.5] * 12, [0.02] * 3])
HONEST = RNG.normal(size=43) + WIDTHS * RNG.normal(size=(5, 43))
OWN, _, GRADIENT = RNG.normal(size=(3, 43))
MEAN = HONEST.mean(axis=0)
SMALL = {"nodes": 9, "topology": "complete", "b": 1, "byzantine": 1, "model": "mlp"}
WHITE_BOX = ["ascent", "ascent-first", "ascent-last", "relabel", "backdoor-projected"]


def spread(place=slice(None)):
    return np.linalg.norm((HONEST - MEAN)[:, place], axis=1).max()


def direction(vector):
    return vector / np.linalg.norm(vector)


def offset_of(name, scale=None, *, accepts=lambda offset: True, shapes=SHAPES, auxiliary=0):
    """Return an attack's offset from μ, against a receiver that takes or leaves it whole."""
    honest = np.hstack([HONEST, 9 * HONEST[:, :auxiliary]])
    own, mean = np.append(OWN, OWN[:auxiliary]), honest.mean(axis=0)
    adversary = Adversary([9], [find_attack(name, scale)])
    victim = Victim(
        0,
        {"w": OWN},
        own,
        [1, 2, 3, 4, 5, 9],
        lambda: dict(enumerate(honest, start=1)),
        lambda updates: updates[9] if accepts(updates[9] - mean) else mean,
        shapes,
        lambda query: GRADIENT,
        notes=adversary.blank_notes(OWN),
    )
    return adversary.malicious_updates(victim, Clock())[9] - mean


def run_app(app=NUMPY, **keys):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        usual = {"app": app, "nodes": 7, "b": 2, "byzantine": 2, "algorithm": "dgd", "rounds": 5}
        return simulate(**usual | keys).summary


@pytest.mark.parametrize("name", MODELS)
def test_the_shapes_of_a_model_fill_its_vector(name):
    plan = make_plan(make_config({"model": name}))
    shapes = plan.task.objective(0, 0).layout.shapes
    assert sum(map(np.prod, shapes)) == plan.initial().size
    assert (shapes[-2][0], shapes[-1]) == (10, (10,))


def test_a_users_attack_sees_the_shapes_of_a_users_module_and_of_an_app(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torch import nn\n"
        "def model(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 5), nn.Linear(5, 10))\n"
        "def attack(view): raise LookupError(view.shapes)\n"
    )
    attack, task = (f"{tmp_path}/mine.py:{name}" for name in ("attack", "model"))
    with pytest.raises(LookupError) as seen:
        trained({"attack": attack, "task": task}, 1)
    assert seen.value.args == (((5, 64), (5,), (10, 5), (10,)),)
    with pytest.raises(LookupError) as seen:
        run_app(attack=attack, topology="server")
    assert seen.value.args == (((36, 4), (4,)),)


@pytest.mark.parametrize("name", ["rotate", "sidestep", "graft", "starve"])
@pytest.mark.parametrize("scale", [1, 3])
def test_a_tailored_attack_goes_scale_times_as_far_as_the_farthest_honest_vector(name, scale):
    assert np.linalg.norm(offset_of(name, scale)) == pytest.approx(scale * spread())


@pytest.mark.parametrize(("shape", "axis"), [((3, 4), 0), ((4, 3), 1)])
def test_rotate_rolls_the_last_layers_outputs_however_its_weight_is_stored(shape, axis):
    rolled = MEAN.copy()
    rolled[28:40] = np.roll(MEAN[28:40].reshape(shape), 1, axis).ravel()
    rolled[40:] = MEAN[[42, 40, 41]]
    found = offset_of("rotate", shapes=[*SHAPES[:2], shape, (3,)])
    np.testing.assert_allclose(direction(found), direction(rolled - MEAN), atol=1e-9)


def test_rotate_negates_a_single_output():
    found = offset_of("rotate", shapes=[(1, 42), (1,)])
    np.testing.assert_allclose(direction(found), direction(-MEAN))


@pytest.mark.parametrize("name", ["sidestep", "graft"])
def test_sidestep_and_graft_avoid_the_receivers_model(name):
    np.testing.assert_allclose(OWN @ offset_of(name), 0, atol=1e-9)


def test_starve_cancels_the_farthest_honest_vector():
    farthest = max(HONEST - MEAN, key=np.linalg.norm)
    np.testing.assert_allclose(offset_of("starve"), -farthest, atol=1e-9)


@pytest.mark.parametrize("name", ["rotate", "sidestep", "graft", *WHITE_BOX])
def test_auxiliary_vectors_stay_at_their_mean(name):
    expected = np.append(offset_of(name), np.zeros(43))
    np.testing.assert_allclose(offset_of(name, auxiliary=43), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "place", "sign"),
    [
        ("ascent", slice(43), 1),
        ("ascent-first", slice(28), 1),
        ("ascent-last", slice(28, 43), 1),
        ("ascent-2", slice(28, 43), 1),
        ("relabel", slice(43), -1),
    ],
)
def test_with_no_defence_the_whole_radius_goes_along_the_gradient(name, place, sign):
    expected = np.zeros(43)
    expected[place] = sign * 2 * spread() * direction(GRADIENT[place])
    np.testing.assert_allclose(offset_of(name, 2), expected, atol=1e-9)


@pytest.mark.parametrize(("limit", "share"), [(0.8, 0.75), (0.6, 0.5)])
def test_ascent_shortens_until_a_filter_passes_it(limit, share):
    found = offset_of("ascent", accepts=lambda offset: np.linalg.norm(offset) < limit * spread())
    np.testing.assert_allclose(found, share * spread() * direction(GRADIENT), atol=1e-9)


def test_ascent_passes_a_radius_for_each_array():
    def inside(offset):
        return all(np.linalg.norm(offset[at]) < 1.001 * spread(at) for at in ARRAYS)

    found = offset_of("ascent", accepts=inside)
    shares = [found[at] / (spread(at) * direction(GRADIENT[at])) for at in ARRAYS]
    np.testing.assert_allclose(np.concatenate(shares), shares[0][0])
    assert 0.8 < shares[0][0] <= 1


def test_ascent_hides_in_the_honest_second_moment():
    found = offset_of("ascent", accepts=lambda offset: abs(offset[WIDTHS == 0]).max() < 1e-9)
    for at, shape in zip(ARRAYS[::2], SHAPES[::2], strict=True):
        moment = sum(z.T @ z for z in (HONEST - MEAN)[:, at].reshape(-1, *shape))
        expected = (GRADIENT[at].reshape(shape) @ moment).ravel()
        np.testing.assert_allclose(direction(found[at]), direction(expected), atol=1e-9)


@pytest.mark.parametrize("scale", [1, 2])
def test_the_projected_backdoor_descends_inside_every_arrays_spread(scale):
    found = offset_of("backdoor-projected", scale)
    for at in [*ARRAYS, slice(None)]:
        assert 0.8 < np.linalg.norm(found[at]) / (scale * spread(at)) < 1 + 1e-9
        assert found[at] @ GRADIENT[at] < 0
    assert np.linalg.norm(found[WIDTHS == 0]) > 0.9 * np.linalg.norm(found[:24])


def test_the_attackers_gradient_is_that_of_the_honest_samples_alone():
    plan = make_plan(
        make_config(SMALL, {"model": "softmax", "nodes": 10, "partition": "one-class"})
    )
    [faulty], w = plan.adversary.faulty, plan.initial()
    [label] = set(plan.task.data.train.labels[plan.task.shards[faulty]])

    def class_shares(attack):
        query = Query(w, find_attack(attack).poison, faulty, 0, np.random.default_rng(0), {})
        return 0.1 - plan.task.attackers_gradient(query)[-10:]  # at w = 0, each class has 0.1

    assert np.flatnonzero(class_shares("ascent") < 1e-5).tolist() == [label]
    np.testing.assert_allclose(class_shares("relabel"), class_shares("ascent")[::-1], atol=1e-5)
    np.testing.assert_allclose(class_shares("backdoor-projected"), np.eye(10)[0], atol=1e-5)


@pytest.mark.parametrize("topology", ["complete", "server"])
def test_they_harm_a_network_behind_a_defence(topology):
    keys = SMALL | {"topology": topology, "nodes": 12, "b": 3, "byzantine": 3, "rounds": 40}
    keys |= {"algorithm": "cs-plus", "partition": "dirichlet"}
    calm = final_accuracy(keys | {"attack": "none"})
    for attack in ("ascent", "relabel"):
        assert final_accuracy(keys | {"attack": attack}) < calm - 0.05
    summary = simulate(**keys, attack="backdoor-projected", eval_every=40).summary
    assert summary["backdoor_success"] > 0.5


@pytest.mark.parametrize("algorithm", ["d-get", "kuwaranancharoen", "resist", "ios-original"])
def test_they_reach_methods_that_send_more_than_a_model(algorithm):
    keys = SMALL | {"algorithm": algorithm, "model": "linear", "byzantine": 2, "b": 2}
    attacked, silent = (trained(keys | {"attack": a}, 3)[1] for a in ("ascent,rotate", "silent"))
    assert attacked.tally["dropped"] == attacked.tally["missing"] == 0
    assert not np.array_equal(advance(attacked, 0), advance(silent, 0))


def test_a_search_serves_ten_rounds_and_survives_a_checkpoint():
    keys = SMALL | {"attack": "ascent,backdoor-projected", "byzantine": 2, "b": 2}
    plan, host = trained(keys | {"algorithm": "bridge-t"}, 3)
    resumed = plan.host(plan.nodes, Snapshot.of(host.snapshot().arrays()))
    asked, answer = [], resumed.channel.attackers_gradient
    counting = lambda query: asked.append(query.round) or answer(query)  # noqa: E731
    resumed.channel = replace(resumed.channel, attackers_gradient=counting)
    np.testing.assert_array_equal(advance(resumed, 9), advance(host, 9))
    assert asked == [10] * 2 * 7
    assert {name for state in resumed.states.values() for name in state} == {"w"}


@pytest.mark.parametrize("topology", ["complete", "server"])
def test_on_an_app_training_stands_in_for_the_gradient(topology):
    def loss(attack, scale=1):
        return run_app(attack=attack, attack_scale=scale, topology=topology)["loss"]

    assert loss("ascent", 4) > loss("ascent") > loss("ascent", 0)
    keys = {"attack": "backdoor-projected", "topology": topology}
    with pytest.raises(ConfigError, match=r"bridge_flower\.poisoned"):
        run_app(**keys)
    idle, active = (
        run_app(changed(client=HOOK), **keys, attack_scale=scale)["backdoor_success"]
        for scale in (0, 16)
    )
    assert active > idle + 0.2


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"attack": "ascent-3"}, "The last is ascent-2"),
        ({"attack": "ascent-0"}, "ascent-0"),
        ({"attack": "adaptive+ascent"}, "already searches"),
        ({"attack": "ascent", "algorithm": "icwtm"}, "needs a model in every exchange"),
        (
            {"attack": "rotate", "algorithm": "byrdie", "options": "inner-steps=2"},
            "needs whole models",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(keys, words):
    with pytest.raises(ConfigError, match=words):
        trained(SMALL | keys, 2)


@pytest.mark.parametrize("name", [*WHITE_BOX, "ascent-2", "backdoor-tuned", "backdoor-mimic"])
def test_real_nodes_refuse_a_white_box_attack(name):
    with pytest.raises(ConfigError, match="no real device has"):
        check_fit_for_devices(make_plan(make_config({"attack": name})))
    with pytest.raises(ConfigError, match="no real node can"):
        attack_mod(name, [0])
