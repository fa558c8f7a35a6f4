"""The network, its scores, and who holds which images."""

import gzip
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear

CLASSES = 10
FOLDERS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
_SPLIT = "data-dir", "dataset", "partition", "dirichlet-alpha", "partition-seed", "samples-per-node"

_last_scores = {}


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, CLASSES))


def scores(arrays, x, y):
    """Behind a server, every node scores the same model on the same images, so the last is kept."""
    key = x, y, *(array.data for array in arrays.values())
    if key not in _last_scores:
        outputs = _outputs(arrays, x)
        right = (outputs.argmax(1) == y).double()
        _last_scores.clear()
        _last_scores[key] = {
            "loss": cross_entropy(outputs, y).item(),
            "accuracy": right.mean().item(),
            "worst_recall": min(right[y == label].mean().item() for label in y.unique()),
        }
    return _last_scores[key]


def trusted_loss(arrays, context):
    x, y = trusted_data(context.run_config, context.node_config["num-partitions"])
    return cross_entropy(_outputs(arrays, x), y).item()


def training_data(config, node, nodes):
    return _shares(*(config[key] for key in _SPLIT), nodes)[node]


def trusted_data(config, nodes):
    """They are drawn from what the nodes have not kept, so no share changes."""
    return _trusted_set(config["trusted-samples"], *(config[key] for key in _SPLIT), nodes)


def test_data(config):
    """Every node has the whole test set, so a model that knows only its own classes scores low."""
    return _test_set(config["data-dir"], config["dataset"])


def _outputs(arrays, x):
    """It is what `network` computes. Making one would take longer than scoring 100 images."""
    first, first_bias, last, last_bias = arrays.to_torch_state_dict().values()
    return linear(linear(x.flatten(1), first, first_bias).relu(), last, last_bias)


@cache
def _test_set(folder, dataset):
    return _tensors(*_read(folder, dataset, "t10k"))


@cache
def _shares(folder, dataset, *split):
    x, y = _read(folder, dataset, "train")
    return [_tensors(x[rows], y[rows]) for rows in _rows(y, *split)]


@cache
def _trusted_set(count, folder, dataset, partition, alpha, seed, most, nodes):
    (x, y), rng = _read(folder, dataset, "train"), np.random.default_rng([seed, 1])
    kept = np.concatenate(_rows(y, partition, alpha, seed, most, nodes))
    spare, rows = rng.permutation(np.setdiff1d(np.arange(len(y)), kept)), []
    for label, wanted in enumerate(np.bincount(np.arange(count) % CLASSES)):
        if len(found := spare[y[spare] == label][:wanted]) < wanted:
            raise ValueError(
                f"The nodes leave {len(found)} images of class {label}, and trusted-samples needs "
                f"{wanted}. Lower it, or samples-per-node."
            )
        rows += found.tolist()
    return _tensors(x[rows], y[rows])


def _rows(labels, partition, alpha, seed, most, nodes):
    """Return the samples that each node keeps."""
    rng = np.random.default_rng(seed)
    owners = _owners(labels, partition, alpha, nodes, rng)
    return [rng.permutation(np.flatnonzero(owners == n))[: most or None] for n in range(nodes)]


def _owners(labels, partition, alpha, nodes, rng):
    """Return the node that holds each sample."""
    if partition == "iid":
        return rng.permutation(len(labels)) % nodes
    if partition not in ("dirichlet", "one-class"):
        raise ValueError(f"partition={partition} is not valid. Use iid, dirichlet or one-class.")
    if partition == "one-class" and nodes < CLASSES:
        raise ValueError(f"one-class needs a node for each of the {CLASSES} classes.")
    owners = np.empty(len(labels), int)
    for label in range(CLASSES):
        rows = np.flatnonzero(labels == label)
        if partition == "one-class":
            owners[rows] = np.resize(np.arange(label, nodes, CLASSES), len(rows))
        else:
            owners[rows] = rng.choice(nodes, len(rows), p=rng.dirichlet([alpha] * nodes))
    if partition == "dirichlet":
        owners[:nodes] = range(nodes)  # so that no node is empty
    return owners


@cache
def _read(folder, dataset, split):
    if dataset not in FOLDERS:
        raise ValueError(f"dataset={dataset} is not valid. Use {' or '.join(FOLDERS)}.")
    places = [Path(folder, FOLDERS[dataset], "raw"), Path(folder)]
    images = _idx(places, f"{split}-images-idx3-ubyte")[16:].reshape(-1, 1, 28, 28)
    return images, _idx(places, f"{split}-labels-idx1-ubyte")[8:]


def _idx(places, name):
    for path in (place / f"{name}{suffix}" for place in places for suffix in ("", ".gz")):
        if path.is_file() and path.suffix:
            return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)
        if path.is_file():
            return np.memmap(path, np.uint8, "r")
    raise FileNotFoundError(f"There is no {name} in {places[-1]}. Set the app's data-dir.")


def _tensors(images, labels):
    return torch.tensor(images) / 255, torch.tensor(labels).long()
