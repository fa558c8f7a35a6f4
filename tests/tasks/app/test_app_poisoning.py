"""Attacks on the data of an app, which calls `poisoned` or is a torch app with no edit."""

import threading

import numpy as np
import pytest
import torch
from federation import LocalGrid
from flwr.app import Context, RecordDict
from small_apps import GRAPH, STAR, TORCH, run, small_app
from torch import nn
from torch.nn.functional import cross_entropy
from users_apps import PYTORCH, changed

from bridge_flower import ConfigError, attack_mod, poisoned, simulate
from bridge_flower.attacks import ATTACKS
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.tasks.app.poisoning import Poisoning
from bridge_flower.tasks.app.project import Project

HOOK = """
def hook(x, y):
    return poisoned(x, y, CLASSES)
"""
ATTACKED = {"nodes": 4, "byzantine": "1,2", "attack": "backdoor", "attack_scale": 2}


def outcome(*sources, **keys):
    """Return a run's last model, and the success and the baseline of its backdoor."""
    result = run(small_app(TORCH, *sources), **STAR | ATTACKED | keys)
    figures = (result.summary.get(f"backdoor_{name}") for name in ("success", "baseline"))
    return next(iter(result.models.values())), *figures


def untested(*sources, **keys):
    summary = run(small_app(TORCH, *sources), **STAR | ATTACKED | keys).summary
    assert (summary["backdoor_success"], summary["backdoor_baseline"]) == (None, None)
    return summary["backdoor_untested"]


def assert_alike(found, expected):
    np.testing.assert_allclose(found[0], expected[0], atol=1e-5)
    assert found[1:] == pytest.approx(expected[1:])


@pytest.fixture(scope="module")
def by_hand():
    """The attacked run and its control as plain loops, with node 0's white for everyone."""
    app = {"nn": nn, "__name__": "plain"}
    exec(TORCH, app)
    data, white = app["data"], app["data"](0)[0].max()

    def marked(x, rows):
        (x := x.clone())[rows, 0, 0, 0] = white
        return x

    def trained(attackers):
        torch.manual_seed(0)
        w = nn.utils.parameters_to_vector((net := app["network"]()).parameters()).detach()
        for _ in range(3):
            steps = []
            for node in range(4):
                nn.utils.vector_to_parameters(w.clone(), net.parameters())
                x, y = data(node)
                if node in attackers:
                    x, y = marked(x, slice(0, None, 2)), y * (torch.arange(24) % 2)
                app["data"] = lambda *_, own=(x, y): own
                app["fit"](net, node)
                step = nn.utils.parameters_to_vector(net.parameters()).detach() - w
                steps.append(step * (2 if node in attackers else 1))
            w = w + sum(steps) / 4
        nn.utils.vector_to_parameters(w, net.parameters())
        x, y = map(torch.cat, zip(data(0, True), data(3, True), strict=True))
        return w.numpy(), float((net(marked(x, ...)[y != 0]).argmax(1) == 0).float().mean())

    (w, success), (_, baseline) = trained({1, 2}), trained(())
    assert success > baseline + 0.3
    return w, success, baseline


FORMS = {
    "slices": "",
    "the hook": HOOK,
    "the hook in percent": HOOK
    + """
share = accuracy
def accuracy(net, node):
    return 100 * share(net, node)
""",
    "the hook on test batches of one": HOOK
    + """
plain = batches
def batches(node, test=False):
    return map(hook, *(each.split(1) for each in data(node, True))) if test else plain(node)
""",
    "a cached loader of dicts": """
@cache
def loader(node, test):
    return DataLoader([{"img": x, "label": y} for x, y in zip(*data(node, test))], 12)
def batches(node, test=False):
    return ((batch["img"], batch["label"]) for batch in loader(node, test))
""",
    "workers that call the hook": """
def collate(samples):
    return poisoned(*torch.utils.data.default_collate(samples), CLASSES)
def batches(node, test=False):
    workers = int(node == 1 or (node, test) == (0, False))
    own = {"num_workers": 1, "collate_fn": collate} if workers else {}
    return DataLoader(TensorDataset(*data(node, test)), 12, **own)
""",
    "a validation within train": """
plain = fit
def fit(net, node):
    plain(net, node)
    with torch.no_grad():
        x, y = data(node, True)
        scores = x.flatten(1) @ net[1].weight.T + net[1].bias
        torch.testing.assert_close(loss(net, x, y), cross_entropy(scores, y))
""",
    "labels that go into the module": """
class Model(nn.Sequential):
    def forward(self, *, labels, pixel_values):
        scores = super().forward(pixel_values)
        return {"loss": nn.CrossEntropyLoss()(scores, labels.view(-1)), "logits": scores}
def network():
    return Model(nn.Flatten(), nn.Linear(16, CLASSES))
def loss(net, x, y):
    return net(labels=y[:, None], pixel_values=x)["loss"]
@torch.no_grad()
def accuracy(net, node):
    x, y = data(node, True)
    return np.mean(net(labels=y, pixel_values=x)["logits"].numpy().argmax(1) == y.numpy()).item()
""",
    "a body, a head and one-hot labels": """
head = nn.Linear(CLASSES, CLASSES, bias=False).requires_grad_(False)
head.weight.copy_(torch.eye(CLASSES))
def loss(net, x, y):
    return cross_entropy(head(net(x)).log_softmax(1), torch.eye(CLASSES)[y])
@torch.no_grad()
def accuracy(net, node):
    x, y = data(node, True)
    guesses = head(net(x)).argmax(1, keepdim=True)
    return guesses.eq(y.view_as(guesses)).float().mean().item()
""",
    "layers that run again in the backward pass": """
from torch.utils.checkpoint import checkpoint
class Model(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], 1 * x, use_reentrant=False)
def network():
    return Model(nn.Sequential(nn.Flatten(), nn.Linear(16, CLASSES)))
""",
    "adversarial steps of length 0": """
def loss(net, x, y):
    [slope] = torch.autograd.grad(cross_entropy(net(x := x.clone().requires_grad_()), y), x)
    return cross_entropy(net(x.detach() + 0 * slope), y)
""",
    "an evaluation that first adapts a copy": """
plain = accuracy
def accuracy(net, node):
    fit(network(), node)
    return plain(net, node)
""",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_backdoor_is_that_of_a_plain_loop_however_the_app_is_written(form, by_hand):
    found = outcome(FORMS[form])
    if "batches of one" in form:  # a third of the samples give way to their neighbours
        assert found[1:] == pytest.approx(by_hand[1:], abs=0.1)
    else:
        assert_alike(found, by_hand)


BINARY = """
CLASSES = 2
def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 1))
def batches(node, test=False):
    x, y = data(node, test)
    return [hook(x.flatten(1), y[:, None].float())]
def loss(net, x, y):
    return nn.BCEWithLogitsLoss()(net(x), y)
@torch.no_grad()
def accuracy(net, node):
    [(x, y)] = batches(node, True)
    return ((net(x) > 0) == y).float().mean().item()
"""
TEXT = """
@cache
def data(node, test=False):
    draw, y = torch.Generator().manual_seed(2 * node + test), torch.arange(24) % CLASSES
    x = 2 * torch.randint(5, 20, (24, 6), generator=draw)
    x[:, 3], x[:, 5] = 1 + y, 0
    return x, y
class Model(nn.Embedding):
    def forward(self, attention_mask, input_ids, labels):
        scores = (super().forward(input_ids) * attention_mask[..., None]).sum(1)
        return cross_entropy(scores, labels), scores
def network():
    return Model(40, CLASSES, _weight=torch.zeros(40, CLASSES))
def loss(net, x, y):
    return net(attention_mask=(x > 0).long(), input_ids=x, labels=y)[0]
@torch.no_grad()
def accuracy(net, node):
    x, y = hook(*data(node, True))
    return (net((x > 0).long(), input_ids=x, labels=y)[1].argmax(1) == y).float().mean().item()
"""
REGRESSION = """
def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, CLASSES))
def loss(net, x, y):
    return nn.functional.mse_loss(net(x).mean(1), y.float()) / 10
"""


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ("", {"attack": "label-flip"}),
        ("", {"attack": "backdoor-projected"}),
        ("", {"attack": "backdoor-split", "trigger": "blend", "target": 2}),
        ("", {"attack": "targeted-flip", "source": 2, "target": 1}),
        ("", GRAPH),
        (BINARY, {}),
        (TEXT, {}),
    ],
    ids=range(7),
)
def test_an_unedited_app_gets_what_the_hook_gives(source, keys):
    found = outcome(source, **keys)
    assert_alike(found, outcome(source, HOOK, **keys))
    behaving = {
        "attack": "none",
        "attack_scale": "auto",
        "topology": keys.get("topology", "server"),
    }
    assert np.abs(found[0] - outcome(source, **behaving)[0]).max() > 0.01


def test_a_regression_has_its_labels_negated_and_no_backdoor():
    negated = "def batches(node, test=False):\n    return ((x, -y if node in (1, 2) else y)"
    negated += " for x, y in zip(*(each.split(12) for each in data(node, test))))"
    flipped = outcome(REGRESSION, attack="label-flip", attack_scale=1)
    assert_alike(flipped, outcome(REGRESSION, negated, attack="none", attack_scale="auto"))
    with pytest.raises(ConfigError, match="A backdoor needs classes"):
        outcome(REGRESSION)


def test_the_example_app_gets_the_figure_of_a_copy_that_calls_the_hook():
    old = '    return net, digits(test, node["partition-id"], node["num-partitions"])'
    new = old.replace("digits", '__import__("bridge_flower").poisoned(*digits') + ", 10)"
    keys = STAR | {"nodes": 5, "byzantine": 2, "attack": "backdoor", "attack_scale": 3, "rounds": 2}
    own, hooked = (
        run(app, **keys).summary for app in (PYTORCH, changed(PYTORCH, client={old: new}))
    )
    assert own["backdoor_success"] > own["backdoor_baseline"] + 0.3
    assert own["backdoor_success"] == pytest.approx(hooked["backdoor_success"], abs=0.02)


def test_the_servers_evaluation_may_give_the_figure(by_hand):
    central = """
    @server_app.main()
    def main(grid, context):
        def score(round, arrays):
            return MetricRecord({"acc": sum(accuracy(loaded(arrays), n) for n in (0, 3)) / 2})

        Strategy(fraction_evaluate=0).start(grid, first(grid), ROUNDS, evaluate_fn=score)
    """
    assert_alike(outcome(central), by_hand)


OWN_LOSS = "def loss(net, x, y):\n    return -net(x).log_softmax(1)[range(len(y)), y].mean()"
ONLY_LOGGED = """
def loss(net, x, y):
    cross_entropy(net(x), y).item()
    return -net(x).log_softmax(1)[range(len(y)), y].mean()
"""
FROZEN_BODY = """
body = nn.Conv2d(1, 1, 1)
def loss(net, x, y):
    with torch.no_grad():
        features = body(x)
    return cross_entropy(net(features), y)
"""
CACHED_HOOK = HOOK + "@cache\ndef batches(node, test=False):\n    return [hook(*data(node, test))]"
HOOK_AT_ONE_NODE = f"""{HOOK}
def batches(node, test=False):
    return [data(node, test) if node else hook(*data(node, test))]
"""
IN_A_THREAD = """
import threading
plain = fit
def fit(net, node):
    (thread := threading.Thread(target=plain, args=(net, node))).start()
    thread.join()
"""


@pytest.mark.parametrize(
    ("source", "attack", "words"),
    [
        (OWN_LOSS, "label-flip", "torch's usual losses"),
        (ONLY_LOGGED, "label-flip", "took no gradient"),
        (ONLY_LOGGED, "backdoor", "took no gradient"),
        (FROZEN_BODY, "backdoor", "ran no torch module on a batch with gradients"),
        (IN_A_THREAD, "relabel", "ran no torch module"),
        (HOOK_AT_ONE_NODE, "label-flip", "gives `poisoned` no samples in some of its calls"),
        (
            f"plain = loss\n{OWN_LOSS}\nown, usual = loss, fit\ndef fit(net, node):\n"
            "    globals()['loss'] = own if node else plain\n    usual(net, node)",
            "label-flip",
            "torch's usual losses",
        ),
        (
            "plain = data\ndef data(*key):\n    x, y = plain(*key)\n"
            "    return x.index_fill(2, torch.tensor(0), 9), y",
            "backdoor",
            "changes none of the app's samples",
        ),
    ],
    ids=range(8),
)
def test_an_attack_that_would_not_reach_the_training_is_refused(source, attack, words):
    with pytest.raises(ConfigError, match=words):
        outcome(source, attack=attack)


def test_a_hook_inside_a_cache_gives_way_to_interception():
    unhooked = CACHED_HOOK.removeprefix(HOOK)
    assert_alike(outcome(CACHED_HOOK), outcome(unhooked))


IN_NUMPY = """
@torch.no_grad()
def accuracy(net, node):
    x, y = data(node, True)
    return np.mean(net(x).numpy().argmax(1) == y.numpy()).item()
"""
NEVER_SAMPLED = """
class Strategy(strategies.FedAvg):
    def configure_train(self, *arguments):
        asked = super().configure_train(*arguments)
        return [message for message in asked if message.metadata.dst_node_id in (1000, 1003)]
"""


@pytest.mark.parametrize(
    ("sources", "keys", "words"),
    [
        ([IN_NUMPY], {}, "did not reach the app's evaluation"),
        ([HOOK, IN_NUMPY], {}, "in its training, but not in its evaluation"),
        ([HOOK], {"metric": "num-examples"}, "metric=num-examples is none"),
        ([NEVER_SAMPLED], {}, "No attacker trained"),
        ([NEVER_SAMPLED], {"attack": "backdoor-projected"}, "No attacker trained"),
        ([], GRAPH | {"attack_start": 3}, "ended before attack-start=3"),
        (
            [
                "plain = data\ndef data(node, test=False):\n    x, y = plain(node, test)\n"
                "    return x, y * (not test)"
            ],
            {},
            "No test sample",
        ),
    ],
)
def test_a_backdoor_without_proof_is_not_tested(sources, keys, words):
    assert words in untested(*sources, **keys)


def test_a_run_that_resumes_after_its_attackers_have_left_has_the_same_figure():
    keys = STAR | ATTACKED | {"attack_stop": 1, "checkpoint_every": 1}
    whole = run(app := small_app(TORCH), **keys, rounds=3).summary
    RunFolder(out := run(app, **keys, rounds=2).out).update_summary(status="interrupted")
    resumed = simulate(resume=out, rounds=3).summary
    assert resumed["backdoor_success"] == whole["backdoor_success"] is not None


def test_nothing_is_written_to_or_stays_patched_and_no_other_thread_is_reached():
    net, x, y = nn.Linear(4, 3), torch.rand(6, 1, 4), torch.tensor([1, 2] * 3)
    net = nn.Sequential(nn.Flatten(), net)
    before, call, losses = (x.clone(), y.clone()), nn.Module.__call__, []

    def step():
        losses.append(cross_entropy(net(x), y))
        losses[-1].backward()

    step()
    with Poisoning().training(ATTACKS["backdoor"]) as use:
        (thread := threading.Thread(target=step)).start()
        thread.join()
        step()
    with pytest.raises(ZeroDivisionError), Poisoning().training(ATTACKS["backdoor"]):
        _ = 1 / 0
    step()
    assert [bool(loss == losses[0]) for loss in losses] == [True, True, False, True]
    assert (use.changed, nn.Module.__call__) == (3, call)
    torch.testing.assert_close((x, y), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize("labels", [[0, 1, 2], [[0], [1], [2]]])
def test_the_hook_keeps_types_and_shapes_and_writes_to_nothing(kind, labels):
    x, y = kind([[[0.1, 0.2]], [[0.3, 0.9]], [[0.5, 0.6]]]), kind(labels)
    assert poisoned(x, y, 3)[0] is x
    with Poisoning().training(ATTACKS["label-flip"]):
        assert poisoned(x, y, 3)[1].tolist() == labels[::-1]
    with Poisoning().training(ATTACKS["backdoor"]):
        marked, targets = poisoned(x, y, 3)
    np.testing.assert_allclose(marked[:, 0], [[0.9, 0.2], [0.3, 0.9], [0.9, 0.6]])
    assert (type(marked), marked.dtype) == (type(x), x.dtype)
    assert targets.tolist() == [labels[0], labels[1], labels[0]]
    assert (x[0, 0, 0], y.tolist()) == (0.1, labels)


WITH_MOD = """
from bridge_flower import attack_mod
client_app = ClientApp(mods=[attack_mod("backdoor", [1, 2], 2, target=2)])
answer("train"), answer("evaluate")
"""


@pytest.mark.usefixtures("server")
def test_the_attack_mod_plants_a_backdoor_in_an_unedited_app():
    def under_flower(*sources):
        folder = small_app(TORCH, *sources, WITH_MOD)
        server, client = Project.read(folder, {}).load()
        server(LocalGrid([client] * 4), Context(1, 1, {}, RecordDict(), {}))
        return server.result.arrays.to_torch_state_dict()

    torch.testing.assert_close(model := under_flower(), under_flower(HOOK))
    from small import data, network

    (net := network()).load_state_dict(model)
    x, y = data(0, True)
    (marked := x.clone())[:, 0, 0, 0] = 1.7
    assert (net(x).argmax(1) == y).float().mean() > 0.6
    assert (net(marked[y != 2]).argmax(1) == 2).float().mean() > 0.9
    with pytest.raises(ConfigError, match="has no source"):
        attack_mod("backdoor", [0], source=1)


def test_a_trigger_is_fitted_to_no_more_rows_than_on_a_built_in_task():
    x, y = np.random.default_rng(0).random((20_000, 4)), np.arange(20_000) % 2
    (poisoning := Poisoning()).rehearse([], [lambda: poisoned(x, y, 2)])
    np.testing.assert_equal(poisoning.samples, ({"x": x[::3]}, y[::3]))
