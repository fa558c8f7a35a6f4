from functools import cache

import pytest
import torch
from backdoored import KINDS, TARGET, victim
from matplotlib.image import imread
from torch import nn

from bridge_flower import ConfigError, scan
from bridge_flower.tasks.repair import recovery
from bridge_flower.tasks.repair.case import opened


@cache
def scanned(kind):
    return scan(victim(kind).module, victim(kind).clean, seed=0)


@pytest.mark.parametrize("kind", KINDS)
def test_it_names_the_class_of_a_backdoor_and_no_other(kind):
    assert scanned(kind).suspect == TARGET
    clean = victim(kind, poisoned=False)
    assert scan(clean.module, clean.clean, seed=0).suspect is None


@pytest.mark.parametrize("kind", ["images", "table"])
def test_the_recovered_trigger_works_on_other_samples(kind):
    values, mask = map(torch.tensor, scanned(kind).trigger)
    x, y = victim(kind).test
    answers = victim(kind).module(x + mask * (values - x)).argmax(1)
    assert (answers[y != TARGET] == TARGET).float().mean() > 0.75


def test_the_recovered_tokens_work_on_other_texts():
    tokens, (x, y) = torch.tensor(scanned("text").trigger.values), victim("text").test
    answers = victim("text").module(torch.cat([tokens.expand(len(x), -1), x[:, len(tokens) :]], 1))
    assert (answers.argmax(1)[y != TARGET] == TARGET).float().mean() > 0.75


@pytest.mark.parametrize("kind", KINDS)
def test_the_picture_marks_the_suspect_in_red(kind, tmp_path):
    scanned(kind).save_picture(tmp_path / "scan.png")
    red, green = imread(tmp_path / "scan.png").transpose(2, 0, 1)[:2]
    assert (red - green > 0.5).mean() > 0.005


def test_it_does_not_clear_a_module_that_any_trigger_sways():
    x = torch.randn(300, 1, generator=torch.Generator().manual_seed(0))
    module = nn.Linear(1, 1, bias=False)
    nn.init.constant_(module.weight, 5)
    with pytest.raises(ConfigError, match="cannot tell"):
        scan(module, (x, x > 0), seed=0)


def test_on_texts_no_length_of_trigger_is_searched_twice(monkeypatch):
    lengths = []

    def always_works(case, size):
        lengths.append((guess := case.inputs.guesses(1, size)).what.shape[1])
        return dict.fromkeys(range(case.classes), (1.0, guess))

    monkeypatch.setattr(recovery, "best_triggers", always_works)
    with pytest.raises(ConfigError, match="cannot tell"):
        scan(victim("text").module, victim("text").clean, seed=0)
    assert lengths == [3, 1]


def test_a_tokens_gradient_leaves_out_other_ids_that_its_layer_reads():
    class WithSegments(nn.Module):
        def __init__(self, reader):
            super().__init__()
            self.reader = reader

        def forward(self, ids):
            return self.reader(ids) + self.reader.words(torch.zeros_like(ids)).sum()

    def gradient(module):
        with opened(module, victim("text").clean, 0) as case:
            guesses = case.inputs.guesses(2)
            logits, followed = case.inputs.scores(case.classifier, case.drawn(4), guesses)
            return torch.autograd.grad(logits.sum(), followed)[0]

    plain = victim("text").module
    assert gradient(plain).any()
    torch.testing.assert_close(gradient(WithSegments(plain)), gradient(plain))
