"""Tiny tasks in the forms that people's own have."""

import random
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from bridge_flower import TorchTask
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.simulate import run_in_process

SMALL = {
    "algorithm": "bridge-t",
    "nodes": 5,
    "topology": "complete",
    "b": 1,
    "byzantine": 0,
    "eval-every": 1000,
}
ALONE = {"algorithm": "local", "nodes": 1, "byzantine": 0, "eval-every": 1000, "decay-rounds": 0}
VOCABULARY = 12


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def points():
    x = normal(260, 4)
    y = x[:, :3].argmax(1)
    return (x[:200], y[:200]), (x[200:], y[200:])


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


class Rows(Dataset):
    """Makes each sample when it is asked for, and counts them."""

    reads = 0

    def __init__(self, x, y, make=lambda x, y: (x, y)):
        self.x, self.y, self.make = x, y, make

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        Rows.reads += 1
        return self.make(self.x[row], self.y[row])


def rows_of(data, make=lambda x, y: (x, y)):
    return lambda: [Rows(*part, make) for part in data()]


def jitter(x, y):
    return x + 0.01 * (torch.randn(4) + np.random.normal() + random.random()), y


def in_groups(module):
    groups = [{"params": module[0].parameters()}, {"params": module[2].parameters(), "lr": 0.05}]
    return torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), amsgrad=True)


plain = TorchTask(network, data=points)
grouped = TorchTask(network, data=points, optimizer=in_groups)
adagrad = TorchTask(network, data=points, optimizer=torch.optim.Adagrad)
nadam = TorchTask(network, data=points, optimizer=partial(torch.optim.NAdam, lr=0.02))
lbfgs = TorchTask(network, data=points, optimizer=partial(torch.optim.LBFGS, lr=0.1, max_iter=2))
streamed = TorchTask(network, data=rows_of(points))
loaded = TorchTask(network, data=lambda: [DataLoader(Rows(*part), 7) for part in points()])
in_dicts = TorchTask(network, data=rows_of(points, lambda x, y: {"row": x.tolist(), "label": y}))
augmented = TorchTask(network, data=rows_of(points, jitter), optimizer=in_groups)


class Lora(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.base.load_state_dict({"weight": normal(width, width) / 25, "bias": normal(width) / 9})
        self.down, self.up = nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Classifier(nn.Module):
    """A frozen base of over 1 MiB, with adapters. It is called as Hugging Face's models are."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(normal(VOCABULARY, 520))
        self.layer, self.head = Lora(520), nn.Linear(520, 2)
        self.head.bias.requires_grad_(False)  # frozen, but drawn at random

    def forward(self, input_ids, attention_mask=None, labels=None):
        pooled = (self.embedding(input_ids) * attention_mask[..., None]).sum(1)
        logits = self.head(self.layer(pooled / 4).tanh())
        if labels is None:
            return SimpleNamespace(logits=logits, loss=None)
        loss = functional.cross_entropy(logits.float(), labels, label_smoothing=0.1)
        return SimpleNamespace(logits=logits, loss=loss)


def sentences():
    rng = np.random.default_rng(0)
    texts = [rng.integers(1, VOCABULARY, rng.integers(2, 7)).tolist() for _ in range(260)]
    samples = [(text, int(sum(token % 2 - 0.5 for token in text) > 0)) for text in texts]
    return samples[:200], samples[200:]


def padded(samples):
    ids = pad_sequence([torch.tensor(text) for text, _ in samples], batch_first=True)
    labels = torch.tensor([label for _, label in samples])
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": labels, "unused": len(ids)}


lora = TorchTask(Classifier, data=sentences, collate_fn=padded)
lora_by_logits = TorchTask(Classifier, nn.CrossEntropyLoss(), sentences, padded)
lora_by_output = TorchTask(
    Classifier, lambda out, y: functional.cross_entropy(out.logits, y), sentences, padded
)


class Bigram(nn.Module):
    def __init__(self, own_loss=True):
        super().__init__()
        self.table, self.own_loss = nn.Embedding(VOCABULARY, VOCABULARY), own_loss

    def forward(self, input_ids, labels=None):
        output = {"logits": (logits := self.table(input_ids))}
        if labels is not None and self.own_loss:
            output["loss"] = functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return output


def counting():
    """Tokens that count up, with a random jump at one place in five."""
    rng = np.random.default_rng(0)
    steps = [1 + 3 * (rng.random(rng.integers(3, 9)) < 0.2) for _ in range(120)]
    texts = [torch.tensor((rng.integers(99) + each.cumsum()) % VOCABULARY) for each in steps]
    return texts[:90], texts[90:]


def unshifted(texts):
    labels = pad_sequence(texts, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def shifted(texts):
    ids, labels = unshifted(texts).values()
    return ids[:, :-1], labels[:, 1:]


next_token = TorchTask(Bigram, data=counting, collate_fn=unshifted)
next_token_by_logits = TorchTask(lambda: Bigram(False), data=counting, collate_fn=unshifted)
next_token_in_pairs = TorchTask(Bigram, data=counting, collate_fn=shifted)


def pictures():
    x = normal(50, 3, 3, 3)  # as many classes as pixels in a row
    return (x[:40], x[:40].argmax(1)), (x[40:], x[40:].argmax(1))


def segmenter(shape, classes):
    return nn.Conv2d(shape[0], classes, 1)


segmentation = TorchTask(segmenter, data=pictures)


def tags():
    return [(x, (x[:, :3] > 0.5).float()) for x, _ in points()]


def worst_tag(logits, labels):
    return ((logits > 0) != labels).float().mean(0).max()


def with_sigmoid():
    return nn.Sequential(*network(), nn.Sigmoid())


tagged = TorchTask(network, data=tags, metrics={"worst_tag": worst_tag})
tagged_by_probability = TorchTask(with_sigmoid, data=rows_of(tags))
one_hot = TorchTask(network, data=lambda: [(x, torch.eye(3)[y]) for x, y in points()])


class Autoencoder(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return {"loss": (super().forward(x) - x).square().mean()}


unlabelled = TorchTask(Autoencoder, data=rows_of(points, lambda x, y: {"x": x}))


def normalised():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


batch_norm = TorchTask(normalised, data=points)


def stop_at(round, keys, out="cut"):
    """Begin a run, and stop it by Ctrl-C when it has evaluated that round."""

    def stop(row):
        if row.round == round:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        run_in_process(make_plan(make_config(keys, {"out": out})), stop)
