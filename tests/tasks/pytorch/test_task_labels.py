"""Each form of batch, output and label is learnt, and scored as the loaded module scores."""

import numpy as np
import own_tasks
import pytest
import torch
from own_tasks import SMALL, VOCABULARY, network, points
from planned_tasks import (
    named_fixture,  # noqa: F401
    planned,
)
from sklearn import metrics
from torch import nn
from torch.nn import functional

from bridge_flower import ConfigError, load_model, simulate
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import plan_without_data

pytestmark = pytest.mark.filterwarnings("ignore:The task")

# With a server, the run's scores are those of one model.
KEYS = SMALL | {
    "algorithm": "dgd",
    "topology": "server",
    "nodes": 2,
    "optimizer": "adam",
    "learning-rate": 0.2,
}
KEYS |= {"rounds": 15}


def finished(name, module, **keys):
    run = simulate(**KEYS | keys, task=f"own_tasks:{name}")
    return run.summary, load_model(run.out, module).requires_grad_(False)


def assert_scores(summary, loss, accuracy, least):
    assert summary["loss"] == pytest.approx(float(loss), rel=1e-4)
    assert summary["accuracy"]["mean"] == pytest.approx(float(accuracy))
    assert accuracy > least


@pytest.mark.parametrize(
    ("name", "smoothing"), [("lora", 0.1), ("lora_by_logits", 0), ("lora_by_output", 0)]
)
def test_the_loss_is_the_tasks_or_else_the_outputs_own(name, smoothing):
    summary, module = finished(name, own_tasks.Classifier(), rounds=2, **{"learning-rate": 0.01})
    ids, mask, y, _ = own_tasks.padded(own_tasks.sentences()[1]).values()
    logits = module(ids, mask).logits
    loss = functional.cross_entropy(logits, y, label_smoothing=smoothing)
    assert_scores(summary, loss, metrics.accuracy_score(y, logits.argmax(1)), 0)
    auc = metrics.roc_auc_score(y, logits[:, 1] - logits[:, 0])
    assert summary["scores"]["auc"]["mean"] == pytest.approx(auc, abs=0.002)


@pytest.mark.parametrize("name", ["next_token", "next_token_by_logits", "next_token_in_pairs"])
def test_next_tokens_are_learnt_and_scored_without_the_padding(name, monkeypatch):
    monkeypatch.setattr("bridge_flower.tasks.pytorch.trainer._MOST_AT_ONCE", 7)
    summary, module = finished(name, own_tasks.Bigram())
    texts = own_tasks.counting()[1]
    logits = torch.cat([module(text[:-1])["logits"] for text in texts])
    y = torch.cat([text[1:] for text in texts])
    assert_scores(
        summary, functional.cross_entropy(logits, y), (logits.argmax(1) == y).double().mean(), 0.7
    )


def test_tokens_that_a_loss_holds_against_themselves_are_not_shifted(named):
    def loss(logits, y):
        return functional.cross_entropy(logits.mT, y)

    named(own_tasks.Bigram, loss, own_tasks.counting, own_tasks.unshifted)
    summary, module = finished("made", own_tasks.Bigram())
    y = torch.cat(own_tasks.counting()[1])
    assert_scores(summary, functional.cross_entropy(module(y)["logits"], y), 1, 0)


def test_a_first_batch_with_no_masked_token_is_not_taken_for_next_tokens(named):
    def rarely_masked(texts):
        ids = own_tasks.unshifted(texts)["input_ids"]
        return {"input_ids": ids, "labels": ids.where(torch.tensor(len(texts) > 2), -100)}

    task = named(own_tasks.Bigram, data=own_tasks.counting, collate_fn=rarely_masked)
    assert not planned(task).task.model.targets.shifted


def test_one_next_token_is_numbered_as_the_vocabulary_is(named):
    def model():
        return nn.Sequential(nn.Embedding(VOCABULARY, VOCABULARY), nn.Flatten())

    x = torch.arange(60) % 4 * 3
    named(model, data=lambda: [own_tasks.Rows(x[:, None], x + 1)] * 2)
    summary, module = finished("made", model())
    assert module(x[:, None]).argmax(1).tolist() == (x + 1).tolist()
    assert summary["classes"] == list(map(str, range(VOCABULARY)))


@pytest.mark.parametrize("kept", [2**26, 0])
def test_pixels_are_learnt_and_scored(monkeypatch, kept):
    monkeypatch.setattr("bridge_flower.tasks.pytorch.data.reading._MOST_LABEL_BYTES", kept)
    summary, module = finished("segmentation", nn.Conv2d(3, 3, 1))
    x, y = own_tasks.pictures()[1]
    pairs = y.ravel(), module(x).argmax(1).ravel()
    assert_scores(
        summary, functional.cross_entropy(module(x), y), metrics.accuracy_score(*pairs), 0.85
    )
    f1 = metrics.f1_score(*pairs, average="macro")
    assert summary["scores"]["macro_f1"]["mean"] == pytest.approx(f1)


@pytest.mark.parametrize(
    ("name", "make"), [("tagged", network), ("tagged_by_probability", own_tasks.with_sigmoid)]
)
def test_multi_label_targets_get_their_own_loss_and_scores(name, make):
    summary, module = finished(name, make())
    x, y = own_tasks.tags()[1]
    logits = module[:3](x)
    loss = functional.binary_cross_entropy_with_logits(logits, y)
    assert summary["metric"] == "accuracy"
    assert_scores(summary, loss, 1 - metrics.hamming_loss(y, logits > 0), 0.85)
    expected = {
        "exact_match": metrics.accuracy_score(y, logits > 0),
        "micro_f1": metrics.f1_score(y, logits > 0, average="micro"),
    } | ({"worst_tag": own_tasks.worst_tag(logits, y).item()} if name == "tagged" else {})
    assert {k: v["mean"] for k, v in summary["scores"].items()} == pytest.approx(expected)


def test_a_users_metric_sees_the_whole_test_set_and_may_stand_for_the_accuracy(monkeypatch):
    monkeypatch.setattr("bridge_flower.tasks.pytorch.trainer._MOST_AT_ONCE", 7)
    summary, module = finished("tagged", network(), metric="-worst_tag", rounds=3)
    x, y = own_tasks.tags()[1]
    assert summary["metric"] == "-worst_tag"
    assert summary["accuracy"]["mean"] == pytest.approx(-own_tasks.worst_tag(module(x), y).item())


def test_the_same_labels_are_a_regression_if_the_key_says_so(monkeypatch):
    monkeypatch.setattr("bridge_flower.tasks.pytorch.trainer._MOST_AT_ONCE", 7)
    summary, module = finished("tagged", network(), problem="regression", rounds=3)
    x, y = own_tasks.tags()[1]
    r2 = metrics.r2_score(y.double(), module(x).double(), multioutput="variance_weighted")
    assert_scores(summary, functional.mse_loss(module(x), y), r2, -99)


def test_one_hot_rows_are_classes():
    (summary, module), (x, y) = finished("one_hot", network()), points()[1]
    accuracy = metrics.accuracy_score(y, module(x).argmax(1))
    assert_scores(summary, functional.cross_entropy(module(x), y), accuracy, 0.8)


def test_one_probability_is_held_against_a_half(named):
    def model():
        return nn.Sequential(nn.Linear(4, 1), nn.Hardsigmoid())

    parts = [(x, (x[:, 0] > 0).long()) for x, _ in points()]
    named(model, nn.MSELoss(), lambda: parts)
    (summary, module), (x, y) = finished("made", model(), rounds=8), parts[1]
    accuracy = metrics.accuracy_score(y, module(x) > 0.5)
    assert_scores(summary, functional.mse_loss(module(x)[:, 0], y.float()), accuracy, 0.8)


def test_without_labels_the_negative_loss_stands_for_the_accuracy():
    summary, module = finished("unlabelled", own_tasks.Autoencoder())
    loss = module(points()[1][0])["loss"]
    assert summary["metric"] == "-loss"
    assert_scores(summary, loss, -loss, -0.3)
    plan = plan_without_data(make_config(SMALL, {"task": "own_tasks:unlabelled"}))
    with pytest.raises(ConfigError, match="needs metric=-loss"):
        DeviceSettings().own_plan(plan, 0)


@pytest.mark.parametrize(
    ("name", "flipped"),
    [
        ("next_token", lambda y: np.where(y < 0, -100, VOCABULARY - 1 - y)),
        ("tagged_by_probability", lambda y: 1 - y),
    ],
)
def test_flipped_labels_are_still_labels(name, flipped):
    plan = planned({"task": f"own_tasks:{name}", "attack": "label-flip", "byzantine": "[0]"})
    own = plan.task.objective(0, 0)._trainer.data.train
    true = plan.task.data.train.batch(plan.task.shards[0][:9], 0).labels
    np.testing.assert_array_equal(own.batch(np.arange(9), 0).labels, flipped(true))
