"""Models against torch's autograd, partitions by their properties, and data sets from files."""

import gzip
import os
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from image_files import COLOUR, GREY, idx, random_samples, write_cifar_images, write_idx
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits
from torch import nn

from bridge_flower import ConfigError
from bridge_flower.data.datasets import DATASETS, load_dataset
from bridge_flower.data.partitions import PARTITIONS, partition
from bridge_flower.data.samples import Dataset
from bridge_flower.tasks.models.catalogue import MODELS
from bridge_flower.tasks.models.rates import LEARNING_RATES
from bridge_flower.tasks.trainer import Trainer

LABELS = np.random.default_rng(0).integers(10, size=1000)
DECAY = 0.01


def make_task(name="linear", shape=(1, 8, 8), shards=None, batch_size=0, seed=0):
    # More samples than are taken at once, so that the pieces have to add up.
    data = Dataset(random_samples(700, shape), random_samples(600, shape))
    shards = shards or [np.arange(100, 700)]
    return Trainer(data, MODELS[name](shape, 10), shards, batch_size, DECAY, seed)


def in_torch(name, w, samples, rows):
    """Return the mean loss, its gradient and the accuracy, from an ordinary torch module."""
    channels, height, width = samples.inputs.shape[1:]
    layers = [nn.Flatten(), nn.Linear(channels * height * width, 10)]
    if name == "mlp":
        layers = [nn.Flatten(), nn.Linear(channels * height * width, 32), nn.ReLU()]
        layers.append(nn.Linear(32, 10))
    if name == "cnn":
        layers = [
            *(nn.Conv2d(channels, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            *(nn.Linear(16 * (height // 4) * (width // 4), 32), nn.ReLU(), nn.Linear(32, 10)),
        ]
    module = nn.Sequential(*layers)
    assert sum(p.numel() for p in module.parameters()) == w.size
    nn.utils.vector_to_parameters(torch.tensor(w), module.parameters())
    scores, y = module(torch.tensor(samples.inputs[rows]) / 255), torch.tensor(samples.labels[rows])
    if name == "linear":
        signs = 2 * nn.functional.one_hot(y, 10) - 1
        loss = (1 - signs * scores).relu().square().sum(1).mean()
    else:
        loss = nn.functional.cross_entropy(scores, y)
    gradient = nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(module.parameters())))
    return loss.item(), gradient.numpy(), (scores.argmax(1) == y).double().mean().item()


def random_model(task, seed=0):
    return np.random.default_rng(seed).normal(0, 0.2, task.initial().size).astype(np.float32)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 12, 10)])
def test_loss_and_gradient_match_autograd_plus_weight_decay(name, shape):
    task = make_task(name, shape)
    w, objective = random_model(task), task.objective(0, 0)
    loss, gradient, _ = in_torch(name, w, task.data.train, task.shards[0])
    np.testing.assert_allclose(objective.gradient(w), gradient + DECAY * w, rtol=1e-4, atol=1e-4)
    assert objective.loss(w) == pytest.approx(loss + DECAY * (w @ w) / 2, rel=1e-5)
    np.testing.assert_array_equal(w, random_model(task))


def test_the_cnn_leaves_torchs_thread_count_as_it_found_it():
    task, before = make_task("cnn"), torch.get_num_threads()
    torch.set_num_threads(3)
    task.objective(0, 0).gradient(task.initial())
    after = torch.get_num_threads()
    torch.set_num_threads(before)
    assert after == 3


def test_the_mlps_gradient_has_the_same_bits_on_any_number_of_threads():
    task, gradients = make_task("mlp", (1, 28, 28)), set()
    for threads in (1, 2):
        with threadpool_limits(threads):
            gradients.add(task.objective(0, 0).gradient(task.initial()).tobytes())
    assert len(gradients) == 1


def test_softmax_stays_finite_on_large_scores():
    task = make_task("softmax")
    w, objective = 1e4 * random_model(task), task.objective(0, 0)
    assert np.isfinite([objective.loss(w), *objective.gradient(w)]).all()


def test_a_vector_of_the_wrong_size_never_reaches_the_compiled_gradient():
    with pytest.raises(ValueError, match="649 parameters"):
        make_task().objective(0, 0).gradient(np.zeros(649, np.float32))


@pytest.mark.parametrize(
    ("name", "count"), [("linear", 70), ("softmax", 2), ("mlp", 2), ("cnn", 2)]
)
def test_evaluation_matches_torch_for_each_model(name, count):
    task = make_task(name)
    ws = [random_model(task, seed) for seed in range(count)]
    losses, _, accuracies = zip(
        *(in_torch(name, w, task.data.test, slice(None)) for w in ws), strict=True
    )
    np.testing.assert_allclose(task.evaluate(ws)[:2], [losses, accuracies], rtol=1e-5)


def test_a_model_that_is_not_finite_is_never_right():
    task = make_task()
    assert task.evaluate([task.initial() * np.nan])[1] == [0]


def test_linear_models_start_at_zero_and_a_cnn_by_the_seed():
    assert not make_task("linear").initial().any()
    first, again, other = (make_task("cnn", seed=seed).initial() for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_the_mlp_starts_with_the_spread_that_torch_gives_each_layer():
    parts = np.split(make_task("mlp", (1, 28, 28)).initial(), [785 * 32])
    for layer, ours in zip((nn.Linear(784, 32), nn.Linear(32, 10)), parts, strict=True):
        theirs = nn.utils.parameters_to_vector(layer.parameters()).detach().numpy()
        assert abs(ours).max() == pytest.approx(abs(theirs).max(), rel=0.05)
        assert ours.std() == pytest.approx(theirs.std(), rel=0.15)


def batch(task, node, round):
    """Return the rows that a node's gradient is taken over."""
    taken = []

    class Spy:
        def add_gradient(self, w, samples, rows, total, draw):
            taken.extend(rows.tolist())

    task.model = Spy()
    task.objective(node, round).gradient(np.zeros(1))
    return taken


def test_each_epoch_covers_a_nodes_samples_once_in_a_new_order():
    task = make_task(shards=[np.arange(40), np.arange(40, 80)], batch_size=10)
    batches = np.array([batch(task, 1, round) for round in range(8)])
    first, second = batches.reshape(2, 40).tolist()
    assert sorted(first) == sorted(second) == list(range(40, 80))
    assert first != second


def test_a_batch_depends_on_the_seed_and_not_on_earlier_calls():
    used, fresh, other = (make_task(batch_size=100, seed=seed) for seed in (0, 0, 1))
    for round in range(20):
        batch(used, 0, round)
    assert batch(used, 0, 7) == batch(fresh, 0, 7) != batch(other, 0, 7)


@pytest.mark.parametrize("batch_size", [0, 600, 601])
def test_a_batch_size_of_zero_or_too_many_takes_the_whole_shard(batch_size):
    assert sorted(batch(make_task(batch_size=batch_size), 0, 3)) == list(range(100, 700))


def test_every_data_set_and_model_has_a_learning_rate():
    rated = {(data, model) for data, rates in LEARNING_RATES.items() for model in rates}
    assert rated == {(data, model) for data in DATASETS for model in MODELS}


def deal(name, nodes, alpha=0.5, seed=0):
    return partition(name, LABELS, nodes, alpha, np.random.default_rng(seed))


@pytest.mark.parametrize("name", PARTITIONS)
@settings(max_examples=25)
@given(nodes=st.integers(10, 200), alpha=st.sampled_from([1e-3, 0.5, 1e9]), seed=st.integers(0, 99))
def test_every_sample_goes_to_one_node_and_no_node_is_empty(name, nodes, alpha, seed):
    shards = deal(name, nodes, alpha, seed)
    assert len(shards) == nodes
    assert all(map(len, shards))
    assert sorted(np.concatenate(shards)) == list(range(len(LABELS)))


@pytest.mark.parametrize(("name", "classes"), [("one-class", 1), ("two-class", 2)])
@settings(max_examples=25)
@given(nodes=st.integers(10, 200), seed=st.integers(0, 99), total=st.sampled_from([5, 10]))
def test_each_node_holds_exactly_its_number_of_classes(name, classes, nodes, seed, total):
    labels = LABELS % total
    shards = partition(name, labels, nodes, 1, np.random.default_rng(seed))
    assert {len(set(labels[shard])) for shard in shards} == {classes}


def test_iid_shards_are_even_and_mixed_although_the_labels_are_sorted():
    labels = np.sort(LABELS)
    shards = partition("iid", labels, 7, 1, np.random.default_rng(0))
    assert {len(shard) for shard in shards} == {142, 143}
    assert all(len(set(labels[shard])) == 10 for shard in shards)


@pytest.mark.parametrize(("alpha", "low", "high"), [(0.01, 0.6, 1), (100, 0.1, 0.2)])
def test_a_lower_dirichlet_alpha_lets_one_class_dominate_a_node(alpha, low, high):
    shards = deal("dirichlet", 10, alpha)
    share = np.mean([np.bincount(LABELS[shard]).max() / len(shard) for shard in shards])
    assert low < share <= high


@pytest.mark.parametrize(
    ("name", "nodes", "message"),
    [
        ("iid", 1001, "1001 nodes cannot share 1000 training samples"),
        ("one-class", 9, "Use at least 10 nodes"),
        ("two-class", 4, "Use at least 5 nodes"),
        ("two-class", 900, "samples for 180 nodes. Use fewer nodes"),
    ],
)
def test_an_impossible_partition_is_refused_with_the_mend(name, nodes, message):
    with pytest.raises(ConfigError, match=message):
        deal(name, nodes)


def test_digits_are_scikit_learns():
    data, theirs = load_dataset("digits"), load_digits()
    ours = [
        (x.tobytes(), y)
        for s in (data.train, data.test)
        for x, y in zip(s.inputs, s.labels, strict=True)
    ]
    assert sorted(ours) == sorted(
        zip(map(bytes, theirs.images.astype(np.uint8)), theirs.target, strict=True)
    )


def test_digits_has_1400_to_train_and_397_others_to_test():
    data = load_dataset("digits")
    assert (data.train.inputs.shape, data.test.inputs.shape) == ((1400, 1, 8, 8), (397, 1, 8, 8))
    assert not set(map(bytes, data.train.inputs)) & set(map(bytes, data.test.inputs))
    [(x, _)] = data.test.batches(np.arange(397))
    assert (x.min(), x.max(), x.dtype) == (0, 1, np.float32)


def write_cifar_batches(root):
    folder = Path(root, "cifar-10-batches-py")
    folder.mkdir(parents=True)
    pixels, labels = COLOUR.train.inputs.reshape(10, -1), COLOUR.train.labels.tolist()
    files = {
        f"data_batch_{i // 2 + 1}": {"data": pixels[i : i + 2], "labels": labels[i : i + 2]}
        for i in range(0, 10, 2)
    }
    files["test_batch"] = {"data": COLOUR.test.inputs.reshape(10, -1), "labels": list(range(10))}
    files["batches.meta"] = {"label_names": list("0123456789")}
    for name, content in files.items():
        (folder / name).write_bytes(pickle.dumps(content))
    return folder


def assert_same(data, expected):
    for found, wanted in [(data.train, expected.train), (data.test, expected.test)]:
        np.testing.assert_array_equal(found.inputs, wanted.inputs, strict=True)
        np.testing.assert_array_equal(found.labels, wanted.labels, strict=True)
        assert found.white == 255


@pytest.mark.parametrize(
    ("name", "folder", "suffix"),
    [
        ("mnist", "data/MNIST/raw", ".gz"),
        ("mnist", "data/raw", ""),
        ("fashion-mnist", "data/FashionMNIST/raw", ""),
        ("fashion-mnist", "data", ".gz"),
    ],
)
def test_idx_files_load_from_the_usual_places(name, folder, suffix, tmp_path):
    write_idx(folder, suffix=suffix)
    assert_same(load_dataset(name, str(tmp_path / "data")), GREY)


def test_cifar_loads_from_a_folder_of_images_for_each_class(tmp_path):
    write_cifar_images(tmp_path)
    assert_same(load_dataset("cifar10", str(tmp_path)), COLOUR)


@pytest.mark.parametrize("layout", ["parent", "itself", "archive"])
def test_cifar_loads_from_its_python_batches(layout, tmp_path, monkeypatch):
    # torchvision accepts only the checksums of the real files.
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    folder = write_cifar_batches(tmp_path)
    if layout == "archive":
        with tarfile.open("cifar-10-python.tar.gz", "w:gz") as archive:
            archive.add(folder.name)
            archive.add(folder / "test_batch", "../" * 30 + str(tmp_path / "outside"))
        # As in Python 3.11.2, which has no `filter`.
        extract = tarfile.TarFile.extractall
        monkeypatch.setattr(tarfile.TarFile, "extractall", lambda self, path: extract(self, path))
        shutil.rmtree(folder)
    assert_same(load_dataset("cifar10", str(folder if layout == "itself" else tmp_path)), COLOUR)
    assert not (tmp_path / "outside").exists()


def test_cifar_batches_with_another_checksum_are_not_unpickled(tmp_path):
    write_cifar_batches(tmp_path)
    with pytest.raises(ConfigError, match="damaged"):
        load_dataset("cifar10", str(tmp_path))


def test_a_read_only_folder_loads_and_is_left_as_it_was(tmp_path):
    write_idx("MNIST/raw")
    paths = sorted(tmp_path.rglob("*"))
    for path in paths:
        path.chmod(0o555)
    try:
        assert_same(load_dataset("mnist", str(tmp_path)), GREY)
        assert sorted(tmp_path.rglob("*")) == paths  # root could have written in spite of the mode
    finally:
        for path in paths:
            path.chmod(0o755)


def test_files_are_decoded_once_and_again_when_they_change(tmp_path, monkeypatch):
    write_idx("MNIST/raw")
    load_dataset("mnist", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.delattr(torchvision.datasets, "MNIST")
        assert_same(load_dataset("mnist", str(tmp_path)), GREY)
    swapped = Dataset(GREY.test, GREY.train)
    write_idx("MNIST/raw", swapped)
    assert_same(load_dataset("mnist", str(tmp_path)), swapped)


def test_a_damaged_cache_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_idx("MNIST/raw")
    load_dataset("mnist", str(tmp_path))
    for path, size in zip(sorted(Path("cache").rglob("*.npy")), [0, 200], strict=False):
        os.truncate(path, size)
    assert_same(load_dataset("mnist", str(tmp_path)), GREY)


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    write_idx("MNIST/raw")
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(ConfigError, match="Point XDG_CACHE_HOME at"):
        load_dataset("mnist", str(tmp_path))


PIXELS = GREY.train.inputs[:, 0]
DAMAGE = {
    "empty": ("images-idx3", b""),
    "not gzip": ("images-idx3", b"<html>Not found</html>"),
    "cut archive": ("images-idx3", gzip.compress(idx(PIXELS))[:999]),
    "not idx": ("images-idx3", gzip.compress(b"<html>Not found</html>")),
    "cut pixels": ("images-idx3", gzip.compress(idx(PIXELS)[:999])),
    "another size": ("images-idx3", gzip.compress(idx(PIXELS[:, :20]))),
    "too few labels": ("labels-idx1", gzip.compress(idx(np.arange(5)))),
    "too many classes": ("labels-idx1", gzip.compress(idx(np.arange(30)))),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_idx_files_get_one_line(damage, tmp_path):
    write_idx("MNIST/raw")
    kind, content = DAMAGE[damage]
    Path(f"MNIST/raw/train-{kind}-ubyte.gz").write_bytes(content)
    with pytest.raises(ConfigError, match=r"\AThe MNIST in .* is damaged .* another copy\.\Z"):
        load_dataset("mnist", str(tmp_path))


@pytest.mark.parametrize(
    "damage",
    [lambda path: path.write_text("junk"), lambda path: path.symlink_to("gone.png")],
    ids=["junk", "broken link"],
)
def test_a_damaged_image_gets_one_line(damage, tmp_path):
    write_cifar_images(tmp_path)
    damage(Path("train/3/1.png"))
    with pytest.raises(ConfigError, match=r"\AThe CIFAR10 in .* is damaged .* another copy\.\Z"):
        load_dataset("cifar10", str(tmp_path))


def test_a_download_happens_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(
        torchvision.datasets.MNIST, "download", lambda self: write_idx(self.raw_folder, suffix="")
    )
    with pytest.raises(ConfigError, match=r"There is no mnist in .* or set download=true"):
        load_dataset("mnist", str(tmp_path))
    assert_same(load_dataset("mnist", str(tmp_path), download=True), GREY)


def test_a_failed_download_gets_one_line(tmp_path, monkeypatch):
    def fail(self):
        raise RuntimeError("Error downloading:\nno network")

    monkeypatch.setattr(torchvision.datasets.MNIST, "download", fail)
    with pytest.raises(ConfigError, match=r"\ACannot download MNIST .* no network.* holds it\.\Z"):
        load_dataset("mnist", str(tmp_path), download=True)


def test_the_real_mnist_has_its_known_size_labels_and_brightness(mnist_dir):
    data = load_dataset("mnist", mnist_dir)
    assert (data.train.inputs.shape, len(data.test)) == ((60_000, 1, 28, 28), 10_000)
    assert data.train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.train.inputs.mean() / 255 == pytest.approx(0.1307, abs=1e-4)
