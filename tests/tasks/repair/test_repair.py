import copy

import numpy as np
import pytest
import torch
from backdoored import KINDS, victim
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bridge_flower
from bridge_flower import ConfigError, repair
from bridge_flower.tasks.repair.inputs.numbers import Numbers
from bridge_flower.tasks.repair.samples import batches_in
from bridge_flower.tasks.torch_state import generator_states


def vector(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach()


class Around(nn.Module):
    """Gives a module another form of input or output."""

    def __init__(self, inner, before=lambda x: x, after=lambda scores: scores):
        super().__init__()
        self.inner, self.before, self.after = inner, before, after

    def forward(self, x):
        return self.after(self.inner(self.before(x)))


@pytest.mark.parametrize("kind", KINDS)
def test_the_backdoor_goes_and_the_accuracy_stays(kind):
    case = victim(kind)
    repaired = repair(case.module, case.clean, seed=0).module
    assert case.success(case.module) > 0.9
    assert case.success(repaired) < 0.15
    assert case.accuracy(repaired) > case.accuracy(case.module) - 0.02


def test_training_on_clean_samples_alone_would_leave_it(monkeypatch):
    monkeypatch.setattr(Numbers, "marked", lambda self, x, guesses: x + 0 * guesses.what.sum())
    case = victim("images")
    assert case.success(repair(case.module, case.clean, seed=0).module) > 0.5


def test_nothing_of_the_callers_changes():
    case = victim("images")
    module = copy.deepcopy(case.module).train()
    module[0].weight.requires_grad_(False)
    state, x, generators = (
        copy.deepcopy(module.state_dict()),
        case.clean[0].clone(),
        generator_states(),
    )
    with torch.inference_mode():
        repaired = repair(module, case.clean, steps=5).module
    assert module.training
    assert x.equal(case.clean[0])
    assert generator_states() == generators
    assert all(value.equal(state[name]) for name, value in module.state_dict().items())
    changed = {
        name for name, value in repaired.state_dict().items() if not value.equal(state[name])
    }
    assert changed == {name for name, p in module.named_parameters() if p.requires_grad}


def test_only_a_seed_makes_it_repeatable():
    case = victim("table")
    first, again, free, other = (
        vector(repair(case.module, case.clean, steps=3, seed=seed).module)
        for seed in (1, 1, None, None)
    )
    assert first.equal(again)
    assert not free.equal(other)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x.double().numpy(), y.numpy()),
        lambda x, y: [x, y],
        lambda x, y: (x, y[:, None].float()),
        lambda x, y: (x, nn.functional.one_hot(y)),
        lambda x, y: {"img": x, "label": y},
        lambda x, y: TensorDataset(x, y),
        lambda x, y: [*zip(x, y.tolist(), strict=True)],
        lambda x, y: DataLoader(TensorDataset(x, y), batch_size=1),
        lambda x, y: DataLoader(
            [{"input": x[n], "name": str(n), "label": y[n]} for n in range(300)], 200
        ),
    ],
)
def test_every_form_of_the_samples_gives_the_same_model(form):
    case = victim("images")
    expected = repair(case.module, case.clean, steps=2, seed=0).module
    found = repair(case.module, form(*case.clean), steps=2, seed=0).module
    assert vector(found).equal(vector(expected))


def test_of_a_large_sorted_data_set_every_class_is_kept():
    labels = torch.arange(10).repeat_interleave(2000)
    for samples in (labels[:, None], labels), TensorDataset(labels[:, None], labels):
        kept = np.concatenate([batch.labels for batch in batches_in(samples)])
        assert len(kept) == 4096
        assert np.bincount(kept, minlength=10).min() > 300


def test_a_module_may_end_with_a_softmax_and_take_bytes_with_the_channels_last():
    case = victim("images")
    module = Around(case.module, lambda x: x.movedim(3, 1) / 255, lambda s: s.softmax(1))
    x, y = case.clean
    repaired = repair(module, ((255 * x).byte().movedim(1, 3), y), seed=0).module.inner
    assert case.success(repaired) < 0.15
    assert case.accuracy(repaired) > case.accuracy(case.module) - 0.02


def test_one_score_may_tell_two_classes_apart():
    case = victim("table")
    module = Around(case.module, after=lambda s: s[:, 2] - s[:, [0, 1, 3]].amax(1))
    x, y = case.clean
    result = repair(module, (x, (y == 2).float()), seed=0)
    assert result.accuracy_after > 0.9
    assert case.success(result.module.inner) < 0.15


def test_texts_may_be_padded_to_many_lengths():
    case = victim("text")
    x, y = case.clean
    batches = [(x[at : at + 50, : 12 + at % 3], y[at : at + 50]) for at in range(0, 300, 50)]
    repaired = repair(case.module, DataLoader(batches, batch_size=None), seed=0).module
    assert case.success(repaired) < 0.15


def test_the_cost_is_measured_on_samples_that_it_did_not_learn():
    """The labels are noise that the module has learnt by heart, so only those it sees survive."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(300, 200, generator=generator), torch.arange(300) % 4
    module = nn.Linear(200, 4, bias=False)
    module.weight.data = torch.linalg.lstsq(x, nn.functional.one_hot(y).float()).solution.T.clone()
    result = repair(module, (x, y), seed=0)
    overall = float((result.module(x).argmax(1) == y).float().mean())
    assert result.accuracy_after < overall - 0.1
    assert f"from {result.accuracy_before:.1%} to {result.accuracy_after:.1%}" in result.warning


def test_it_says_when_too_few_samples_tested_it():
    case = victim("table")
    x, y = case.clean
    assert repair(case.module, (x, y), steps=1, seed=0).warning == ""
    assert "Only 12 held-out" in repair(case.module, (x[:60], y[:60]), steps=1, seed=0).warning


@pytest.mark.parametrize("function", [bridge_flower.repair, bridge_flower.scan])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m, x, y: (m, (x[y != 1], y[y != 1])), "lack class 1"),
        (lambda m, x, y: (m, (x[:30], y[:30])), "50 clean samples"),
        (lambda m, x, y: (m, (x[:0], y[:0])), "no clean samples"),
        (lambda m, x, y: (m, (x, y + 1)), "label 4"),
        (lambda m, x, y: (m, (x, y + 0.5)), "Only a classifier"),
        (lambda m, x, y: (m, (x, y[1:])), "needs a label"),
        (lambda m, x, y: (m, (x / 0, y)), "NaN"),
        (lambda m, x, y: (m, (x[:, 1:], y)), "given the clean samples"),
        (lambda m, x, y: (m, x), "a pair"),
        (lambda m, x, y: (m, ()), "no clean samples"),
        (lambda m, x, y: (m, "samples.csv"), "a pair"),
        (lambda m, x, y: (m, DataLoader(x, 50)), "needs a label"),
        (lambda m, x, y: (m.state_dict(), (x, y)), "torch module"),
        (lambda m, x, y: (Around(m, after=lambda s: s / 0), (x, y)), "scores hold NaN"),
        (lambda m, x, y: (Around(m, after=lambda s: s.view(-1, 2, 2)), (x, y)), "Only a class"),
        (lambda m, x, y: (Around(m, before=lambda x: x.detach()), (x, y)), "gradient"),
    ],
)
def test_bad_input_is_refused_with_its_cause(function, spoil, message):
    case = victim("table")
    with pytest.raises(ConfigError, match=message):
        function(*spoil(case.module, *case.clean))


def test_a_frozen_module_is_refused():
    case = victim("table")
    with pytest.raises(ConfigError, match="frozen"):
        repair(copy.deepcopy(case.module).requires_grad_(False), case.clean)


def test_a_copy_that_holds_nan_is_never_returned():
    case = victim("table")
    module = Around(case.module, after=lambda scores: scores + (scores - scores).sqrt())
    with pytest.raises(FloatingPointError, match="NaN or infinity"):
        repair(module, case.clean, steps=1, seed=0)
