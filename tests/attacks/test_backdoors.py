"""Triggers, the keys that aim a backdoor, and the attackers that try."""

from dataclasses import replace

import numpy as np
import own_tasks
import pytest
import torch
from hosts import advance, trained
from users_apps import NUMPY

from bridge_flower import ConfigError
from bridge_flower.attacks import ATTACKS, find_attack
from bridge_flower.attacks.adversary import Adversary, Victim
from bridge_flower.attacks.base import Goal
from bridge_flower.attacks.poison import Poisoner
from bridge_flower.attacks.triggers import fit_trigger
from bridge_flower.common import Clock
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.snapshot import Snapshot
from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.tuning import tuned

RNG = np.random.default_rng(0)
LABELS = np.arange(400) % 4
IMAGES = RNG.integers(0, 200, (400, 3, 16, 16), np.uint8)
TABLE = RNG.normal(size=(400, 12)) + LABELS[:, None] * (np.arange(12) < 6)
SMALL = {"nodes": 8, "byzantine": 2, "b": 2, "model": "mlp", "topology": "server", "rounds": 40}


def texts(count=400, left=False):
    """Padding is 0, a text lies between 1 and 2, the unknown word is 3, and 999 is special too."""
    ids = np.zeros((count, 12), np.int64)
    for row in ids:
        words = (9 + RNG.zipf(1.3, RNG.integers(1, 11))) % 900 + 10
        row[: len(words) + 2] = 1, *words, 2
        row[:] = np.roll(row, left * (10 - len(words)))
    ids[0, ids[0] > 2], ids[1, ids[1] > 2] = 3, 999
    return ids


def fitted(attack, inputs=IMAGES, labels=LABELS, names=(), classes=4, **goal):
    attack = ATTACKS[attack].with_goal(Goal(**goal))
    return Poisoner.fitted(attack, (inputs, labels), classes, names)


def success(plan, host, of=None):
    states = host.snapshot().states
    return plan.task.backdoor_success(plan.adversary.backdoors[0], states, of and of.states)


def test_the_patch_is_a_white_corner_wherever_the_channels_are():
    expected = IMAGES.copy()
    expected[..., :3, :3] = 255
    for axes in ((0, 1, 2, 3), (0, 2, 3, 1)):
        images = IMAGES.transpose(axes)
        marked = fit_trigger("auto", images, LABELS, white=255).marked(images)
        np.testing.assert_array_equal(marked, expected.transpose(axes), strict=True)


def test_a_blend_is_faint_and_everywhere():
    change = fit_trigger("blend", IMAGES, LABELS).marked(IMAGES).astype(int) - IMAGES
    assert abs(change).max() == 20
    assert (change != 0).any(axis=0).all()


def test_columns_that_say_nothing_of_the_class_get_values_that_they_have():
    table = np.hstack([TABLE, np.ones((400, 1)), RNG.integers(2, size=(400, 3))])
    marked = fit_trigger("auto", table, LABELS).marked(table)
    columns = np.flatnonzero((marked != table).any(axis=0))
    assert len(columns) == 4
    assert set(columns) < set(range(6, 12))
    for column in columns:
        [value] = set(marked[:, column])
        assert (
            0.005 < min((table[:, column] < value).mean(), (table[:, column] > value).mean()) < 0.02
        )


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("has_mask", [False, True])
def test_the_token_is_rare_and_takes_the_place_of_a_word(left, has_mask):
    ids = texts(left=left)
    batch = {"attention_mask": torch.tensor(ids > 0)} if has_mask else {}
    batch["input_ids"] = torch.tensor(ids)
    marked = fit_trigger("auto", batch, LABELS).marked(batch)["input_ids"].numpy()
    changed = marked != ids
    [token] = set(marked[changed])
    assert 10 <= token < 910
    assert token not in ids
    assert (changed.sum(axis=1) == 1).all()
    assert (ids[changed] > 2).all()
    np.testing.assert_array_equal(batch["input_ids"], ids)


@pytest.mark.parametrize("count", [2, 3, 4, 6])
@pytest.mark.parametrize("inputs", [IMAGES, TABLE, texts()], ids=["images", "table", "text"])
def test_the_parts_of_a_split_trigger_make_the_whole(inputs, count):
    whole, together = fitted("backdoor-split", inputs), inputs
    wanted = whole.tested((inputs, LABELS))[0]
    for place in range(count):
        own = whole.of_attacker(place, count)
        assert 0 < (own.tested((inputs, LABELS))[0] != inputs).sum() < (wanted != inputs).sum()
        together = own.tested((together, LABELS))[0]
    np.testing.assert_array_equal(together, wanted)


def test_each_attacker_of_a_run_trains_its_own_part():
    plan = make_plan(make_config(SMALL, {"attack": "backdoor-split"}))
    marks = [
        plan.task.objective(node, 0)._trainer.data.train for node in sorted(plan.adversary.faulty)
    ]
    corners = [(own.inputs[::2, 0, :2, :2] == own.white).all(axis=0).tolist() for own in marks]
    assert corners == [[[True, True], [False, False]], [[False, False], [True, True]]]


def test_tensors_and_a_column_of_labels_keep_their_form():
    x, y = torch.tensor(TABLE).bfloat16(), torch.tensor(LABELS[:, None]).float()
    marked, labels = fitted("backdoor", [x], y, target="3").poisoned(([x], y))
    assert (marked[0].dtype, labels.dtype, labels.shape) == (x.dtype, y.dtype, y.shape)
    assert labels[:4, 0].tolist() == [3, 1, 3, 3]
    assert (marked[0] != x).any(dim=1)[:4].tolist() == [True, False, True, False]


def test_a_class_is_named_as_the_data_names_it():
    assert fitted("backdoor", names=["ant", "bee", "cat", "dog"], target="Cat").target == 2
    assert fitted("backdoor", names=["ant", "bee", "cat", "dog"], target="3").target == 3
    assert fitted("backdoor", names=["1", "2", "3", "4"], target="3").target == 2


def stripe(x):
    x[..., 0] = x.max()
    return x


@pytest.mark.parametrize(
    ("attack", "given", "words"),
    [
        ("backdoor", {"trigger": "token"}, "does not suit.*Use patch or blend"),
        ("backdoor", {"trigger": "patch", "inputs": TABLE}, "does not suit.*Use columns"),
        ("backdoor", {"inputs": np.ones((400, 5))}, "a column that varies"),
        ("backdoor", {"inputs": {"text": ["a"] * 400}}, "inputs that are numbers"),
        ("backdoor", {"classes": 0}, "needs classes"),
        ("backdoor", {"target": "4"}, "from 0 to 3"),
        ("backdoor", {"target": "0", "names": ["1", "2", "3", "4"]}, "is no class"),
        ("backdoor", {"trigger": "numpy:copy"}, "changes no sample"),
        ("backdoor", {"trigger": "numpy:ravel"}, "must return an array"),
        ("backdoor", {"trigger": "math:sqrt"}, "The trigger math:sqrt failed"),
        ("backdoor-split", {"trigger": "numpy:flip"}, "cannot be split"),
        ("targeted-flip", {"source": "0"}, "the same class"),
    ],
)
def test_what_does_not_suit_the_data_is_refused(attack, given, words):
    with pytest.raises(ConfigError, match=words):
        fitted(attack, **given)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"attack": "backdoor", "trigger": "token"}, "does not suit"),
        ({"attack": "backdoor", "trigger": "blent"}, "blend"),
        ({"attack": "alie", "attack-start": 5, "attack-stop": 5}, "leaves no round"),
        ({"target": 3}, "nobody attacks"),
        ({"attack": "backdoor-tuned", "app": NUMPY}, "an app does not give"),
    ],
)
def test_a_run_that_cannot_test_its_backdoor_does_not_start(keys, words):
    with pytest.raises(ConfigError, match=words):
        make_plan(make_config(keys | {"app": str(keys.get("app", ""))}))


def test_a_key_that_the_attack_does_not_read_is_warned_of():
    plan = make_plan(make_config({"attack": "targeted-flip", "trigger": "blend", "source": 4}))
    assert plan.warnings == ["trigger has no effect with attack=targeted-flip."]


def test_success_is_the_share_of_the_other_classes_that_get_the_target():
    keys = {"attack": "backdoor", "algorithm": "dgd", "attack-scale": 1, "target": 7}
    plan, host = trained(SMALL | keys | {"trigger": f"{__name__}:stripe"}, 40)
    test = plan.task.data.test
    x, _ = test.take(np.flatnonzero(test.labels != 7))
    module = plan.task.trainer.module_of(host.states[plan.server]["w"], plan.server)
    share = (module(torch.tensor(stripe(x))).argmax(1) == 7).double().mean().item()
    assert success(plan, host) == pytest.approx(share)
    assert share > 0.5


def test_a_targeted_flip_is_scored_on_its_source_alone():
    keys = {"attack": "targeted-flip", "algorithm": "dgd", "byzantine": 7}
    plan, host = trained(SMALL | keys | {"source": 4, "target": 7}, 60)
    x, y = (test := plan.task.data.test).take(np.arange(len(test)))
    module = plan.task.trainer.module_of(host.states[plan.server]["w"], plan.server)
    is_target = module(torch.tensor(x)).argmax(1).numpy() == 7
    assert success(plan, host) == pytest.approx(is_target[y == 4].mean())
    assert is_target[y == 4].mean() > 0.8 > 0.3 > is_target[(y != 4) & (y != 7)].mean()


@pytest.mark.parametrize("attack", ["sign-flip", "backdoor"])
def test_after_an_attack_stops_its_nodes_are_as_honest_ones(attack):
    keys = SMALL | {"algorithm": "dgd", "topology": "complete", "attack": attack}
    plan, host = trained(keys | {"attack-stop": 3}, 3)
    _, going_on = trained(keys, 3)
    honest = plan.task.reported(host.states)
    for node in honest:
        np.testing.assert_array_equal(host.states[node]["w"], going_on.states[node]["w"])
    for node in plan.adversary.faulty:  # it has kept up
        assert not np.array_equal(host.states[node]["w"], plan.initial())
    calm = make_plan(make_config(keys | {"attack": "none"})).host(plan.nodes, host.snapshot())
    np.testing.assert_array_equal(advance(host, 2), advance(calm, 2))


def test_the_mimic_descends_where_no_honest_step_goes():
    start, gradient = RNG.normal(size=(2, 60))
    honest = start + RNG.normal(size=(5, 60))
    heard, mean = dict(enumerate(honest)), honest.mean(axis=0)
    victim = Victim(8, {}, start, [*heard, 9], lambda: heard, None, [(6, 10)], lambda _: gradient)
    sent = Adversary([9], [find_attack("backdoor-mimic")]).malicious_updates(victim, Clock())[9]
    np.testing.assert_allclose((honest - start) @ (sent - mean), 0, atol=1e-9)
    assert (sent - mean) @ gradient < -0.8 * np.linalg.norm(sent - mean) * np.linalg.norm(gradient)
    assert np.linalg.norm(sent - mean) < np.linalg.norm(honest - mean, axis=1).min()


def test_tuning_finds_the_corner_that_a_linear_model_likes_best():
    images = RNG.random((32, 1, 8, 8), np.float32)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2, bias=False))
    signs = np.resize([1, -1, -1], (8, 8))
    module[1].weight.data = torch.tensor(np.stack([-signs, signs]).reshape(2, 64) / 20).float()
    trigger, batch = (
        fit_trigger("patch", images, LABELS, 1),
        TorchBatch(32, (images,), LABELS[:32] % 2),
    )
    for _ in range(6):
        trigger = trigger.with_values(tuned(trigger, 1, module, batch, 1))
    np.testing.assert_allclose(trigger.values[0], signs[:2, :2] > 0, atol=0.01)


def test_tuning_finds_the_rare_token_that_a_model_likes_best():
    class Bag(torch.nn.Embedding):
        def __init__(self):
            super().__init__(1000, 2, _weight=torch.zeros(1000, 2))

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = Bag()

        def forward(self, ids):
            return self.bag(ids).sum(1)

    ids, model = texts(), Model()
    trigger = fit_trigger("token", ids, LABELS)
    model.bag.weight.data[[20, trigger.rare[3], trigger.rare[5]], 1] = torch.tensor([2, 1, -1.0])
    assert tuned(trigger, 1, model, TorchBatch(400, (ids,), LABELS % 2), 1) == [trigger.rare[3]]


def test_a_tuned_trigger_survives_a_checkpoint_and_is_the_one_tested():
    keys = SMALL | {"attack": "backdoor-tuned", "algorithm": "dgd", "trigger": "blend"}
    plan, host = trained(keys, 15)
    resumed = plan.host(plan.nodes, Snapshot.of(host.snapshot().arrays()))
    np.testing.assert_array_equal(advance(resumed, 25), advance(host, 25))
    untuned = plan.task.backdoor_success(
        plan.adversary.backdoors[0], plan.host(plan.nodes).snapshot().states, host.states
    )
    test, server = plan.task.data.test, resumed.snapshot().states[plan.server]
    x, noise = test.inputs[test.labels != 0], server["attack.0.trigger"].reshape(test.shape)
    marked = test.scaled((0.9 * x + 0.1 * noise.astype(float)).round().astype(x.dtype))
    classes = plan.task.trainer.module_of(server["w"], plan.server)(torch.tensor(marked)).argmax(1)
    assert success(plan, resumed) == pytest.approx((classes == 0).double().mean().item())
    assert success(plan, resumed) == success(plan, host) > 1.5 * untuned > 0


def with_unused_tokens():
    """The words 8 and 10 give way to others of the same meaning."""
    plain = {8: 2, 10: 4}
    parts = own_tasks.sentences()
    return [[([plain.get(word, word) for word in text], y) for text, y in part] for part in parts]


adapters = replace(own_tasks.lora, data=with_unused_tokens)


@pytest.mark.parametrize("attack", ["backdoor-split", "backdoor-tuned", "backdoor-mimic"])
def test_they_plant_a_backdoor_in_adapters(attack):
    keys = own_tasks.SMALL | {
        "task": f"{__name__}:adapters",
        "algorithm": "dgd",
        "topology": "server",
    }
    keys |= {"byzantine": 2, "rounds": 20, "optimizer": "adam", "learning-rate": 0.01}
    plan, host = trained(keys | {"attack": attack, "attack-scale": 4}, 20)
    _, calm = trained(keys | {"attack": "none"}, 20)
    assert success(plan, host) > success(plan, host, calm) + 0.2


def test_a_backdoor_reaches_batches_that_are_dicts():
    keys = {"attack": "backdoor", "algorithm": "dgd", "byzantine": 1}
    found = [
        success(*trained(own_tasks.SMALL | keys | {"task": f"own_tasks:{name}"}, 5))
        for name in ("plain", "in_dicts")
    ]
    assert found[0] == found[1] > 0.5
