"""Small modules that between them do most of what torch allows, from 4 numbers to 3 logits."""

from collections import deque
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from own_tasks import network, normal, points
from torch import nn
from torch.ao import quantization
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from bridge_flower import TorchTask

ADAMW = partial(torch.optim.AdamW, lr=0.02, weight_decay=0.2)


def around(make, loss=None, optimizer=ADAMW):
    """Return a task with the layer that `make` gives, on 8 numbers, between two linear ones."""

    def model():
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), make(), nn.Linear(8, 3))

    return TorchTask(model, loss, points, optimizer=optimizer)


def whole(model, loss=None, optimizer=ADAMW):
    return TorchTask(model, loss, points, optimizer=optimizer)


class Centred(nn.Module):
    """It subtracts the mean of all that it has seen."""

    def __init__(self, persistent=True):
        super().__init__()
        self.register_buffer("total", torch.zeros(8), persistent)
        self.register_buffer("count", torch.tensor(1), persistent)

    def forward(self, x):
        if self.training:
            self.total = self.total + x.detach().sum(0)
            self.count.data += len(x)
        return x - self.total / self.count


class Growing(nn.Module):
    """Its buffer appears in the third step, and gains a row in each."""

    def __init__(self):
        super().__init__()
        self.register_buffer("means", None)
        self.steps = 0

    def forward(self, x):
        if self.training:
            self.steps += 1
            if self.steps >= 3:
                row = x.detach().mean(0, keepdim=True)
                self.means = row if self.means is None else torch.cat([self.means, row])
        return x / (1 + 1 / (1 + self.steps)) - (0 if self.means is None else self.means.mean(0))


class Remembering(nn.Module):
    """It keeps its state in plain attributes, and random ones that never change."""

    def __init__(self):
        super().__init__()
        self.recent, self.level = deque(maxlen=3), np.zeros(8, np.float32)
        self.mixer, self.order = torch.randn(8, 8), torch.randperm(8).tolist()

    def forward(self, x):
        if self.training:
            self.recent.append(x.detach().mean(0))
            self.level += x.detach().std(0).numpy() / 10
        return (x - sum(self.recent) / 3 + torch.tensor(self.level)) @ self.mixer[self.order]


class Teacher(nn.Module):
    """A frozen copy follows the trained layer."""

    def __init__(self):
        super().__init__()
        self.student = nn.Linear(8, 8)
        self.teacher = deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        if self.training:
            for slow, fast in zip(
                self.teacher.parameters(), self.student.parameters(), strict=True
            ):
                slow.data.lerp_(fast.data, 0.3)
        return self.student(x) + self.teacher(x)


class ActNorm(nn.Module):
    """Its first batch in training sets its parameter."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(8))
        self.register_buffer("is_set", torch.tensor(False))

    def forward(self, x):
        if self.training and not self.is_set:
            self.shift.data.copy_(-x.mean(0))
            self.is_set.fill_(True)
        return x + self.shift


class Turning(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("phase", torch.ones(8, dtype=torch.complex128))

    def forward(self, x):
        if self.training:
            self.phase *= np.exp(0.1j)
        return x * self.phase.real.float()


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self[2].weight = self[0].weight


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(2, 8, batch_first=True)

    def forward(self, x):
        return self.rnn(x.view(-1, 4, 2))[0][:, -1]


class Stateful(nn.Module):
    """It carries its hidden state from one batch to the next."""

    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.GRUCell(8, 8), torch.zeros(1, 8)

    def forward(self, x):
        y = self.cell(x, self.hidden.detach().expand(len(x), -1))
        if self.training:
            self.hidden = y.mean(0, keepdim=True)
        return y


class Recomputed(nn.Sequential):
    def __init__(self, reentrant):
        super().__init__(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh())
        self.reentrant = reentrant

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


class Turns:
    taken = 1


class Alternating(nn.Module):
    """Each step leaves one layer without a gradient."""

    def __init__(self):
        super().__init__()
        self.experts, self.turns = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]), Turns()

    def forward(self, x):
        self.turns.taken += self.training
        return self.experts[self.turns.taken % 2](x)


class Binned(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(4 * 20, 3, **options)

    def forward(self, x):
        return self.table((x * 4 + 10).clamp(0, 19).long() + 20 * torch.arange(4)).sum(1)


class TwoHeads(nn.Module):
    """`form` makes the output in training from those of both heads."""

    def __init__(self, form=lambda *both: both, always=False):
        super().__init__()
        self.body, self.head, self.aux = nn.Linear(4, 8), nn.Linear(8, 3), nn.Linear(8, 3)
        self.form, self.always = form, always

    def forward(self, x):
        h = self.body(x).tanh()
        if self.training or self.always:
            return self.form(self.head(h), self.aux(h))
        return self.head(h)


def both_heads(output, y):
    main, aux = output
    return functional.cross_entropy(main, y) + 0.4 * functional.cross_entropy(aux, y)


class OwnLossInTraining(TwoHeads):
    def forward(self, x, labels):
        return both_heads(super().forward(x), labels) if self.training else super().forward(x)


class WarmingLoss(nn.Module):
    """Its temperature falls with each step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("temperature", torch.tensor(3.0))

    def forward(self, logits, y):
        self.temperature = 0.8 * self.temperature
        return functional.cross_entropy(logits / self.temperature, y)


class Lookahead(torch.optim.SGD):
    """At every third step it goes half way back."""

    def step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p].setdefault("slow", p.detach().clone())
        super().step()
        if self.count() % 3 == 0:
            for p in self.param_groups[0]["params"]:
                p.data.copy_(self.state[p]["slow"].lerp_(p.data, 0.5))

    def count(self):
        group = self.param_groups[0]
        group["steps"] = group.get("steps", 0) + 1
        return group["steps"]


def with_hooks():
    layer = nn.Linear(8, 8)
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1))
    layer.register_forward_hook(lambda _, inputs, output: output.clamp(-0.5, 0.5))
    layer.register_full_backward_hook(lambda _, inputs, outputs: (2 * inputs[0],))
    layer.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    layer.bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.neg_() is None or None)
    return layer


def for_quantisation():
    module = nn.Sequential(quantization.QuantStub(), *network(), quantization.DeQuantStub())
    module.qconfig = quantization.get_default_qat_qconfig("qnnpack")
    module[1].qconfig = quantization.get_default_qat_qconfig("x86")  # a scale for each channel
    return quantization.prepare_qat(module.train())


def on_channels(*layers):
    return nn.Sequential(nn.Unflatten(1, (2, 4)), *layers, nn.Flatten())


def square():
    return nn.Linear(8, 8)


def with_large_base():
    first = nn.Linear(8, 2**15 + 1).requires_grad_(False)
    first.load_state_dict({"weight": normal(2**15 + 1, 8), "bias": normal(2**15 + 1)})
    return nn.Sequential(first, nn.AdaptiveAvgPool1d(8))


SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
TASKS = {
    "batch_norm": around(lambda: nn.BatchNorm1d(8), optimizer=SGD),
    "cumulative_norm": around(lambda: nn.BatchNorm1d(8, momentum=None), optimizer=None),
    "instance_norm": around(lambda: on_channels(nn.InstanceNorm1d(2, track_running_stats=True))),
    "buffers": around(Centred),
    "unsaved_buffers": around(lambda: Centred(persistent=False), optimizer=None),
    "growing_buffer": around(Growing),
    "complex_buffer": around(Turning),
    "attributes": around(Remembering),
    "teacher": around(Teacher),
    "act_norm": around(ActNorm, optimizer=None),
    "spectral_norm": around(lambda: parametrizations.spectral_norm(square())),
    "spectral_norm_by_hook": around(lambda: nn.utils.spectral_norm(square())),
    "weight_norm": around(lambda: parametrizations.weight_norm(square())),
    "orthogonal": around(lambda: parametrizations.orthogonal(square()), optimizer=SGD),
    "pruned": around(lambda: prune.random_unstructured(square(), "weight", 0.5)),
    "quantised": whole(for_quantisation, optimizer=SGD),
    "tied": around(Tied),
    "used_twice": around(lambda: nn.Sequential(*[Centred(), square()] * 2)),
    "hooks": around(with_hooks, optimizer=SGD),
    "lazy": around(lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d()), optimizer=SGD),
    "lstm": around(lambda: Recurrent(nn.LSTM)),
    "stateful": around(Stateful),
    "attention": around(
        lambda: on_channels(nn.TransformerEncoderLayer(4, 2, 8, 0.2, batch_first=True)),
        optimizer=SGD,
    ),
    "reentrant": around(lambda: Recomputed(True), optimizer=SGD),
    "recomputed": around(lambda: Recomputed(False), optimizer=None),
    "alternating": around(Alternating),
    "sparse_adam": whole(
        lambda: Binned(sparse=True), None, partial(torch.optim.SparseAdam, lr=0.1)
    ),
    "sparse_momentum": whole(lambda: Binned(sparse=True), optimizer=SGD),
    "max_norm": whole(lambda: Binned(max_norm=0.5)),
    "two_outputs": whole(lambda: TwoHeads(always=True), both_heads),
    "output_in_training": whole(TwoHeads, both_heads),
    "dict_in_training": whole(
        lambda: TwoHeads(lambda main, aux: {"main": main, "aux": aux}),
        lambda output, y: both_heads(output.values(), y),
    ),
    "loss_in_training": whole(OwnLossInTraining),
    "loss_with_state": around(square, WarmingLoss()),
    "large_base": around(with_large_base),
    "line_search": around(
        lambda: nn.BatchNorm1d(8),
        optimizer=partial(torch.optim.LBFGS, max_iter=1, line_search_fn="strong_wolfe"),
    ),
    "lookahead": around(square, optimizer=partial(Lookahead, lr=0.2)),
}
globals().update(TASKS)
