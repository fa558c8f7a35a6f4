"""`bridge-flower audit` on real apps, and the lines that it tells their owners to paste."""

import json
import re
import shutil
import time
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from bs4 import BeautifulSoup
from federation import LocalGrid
from flwr.app import Context, RecordDict
from small_apps import TORCH, small_app
from sweeping import without_ray
from typer.testing import CliRunner
from users_apps import ADAM, APPS, HOOK, LEGACY, NUMPY, changed

from bridge_flower import simulate
from bridge_flower.cli import app
from bridge_flower.lab.audit import driver, search, standings, subject
from bridge_flower.lab.audit.paste import edit_for
from bridge_flower.lab.audit.race import Race
from bridge_flower.lab.audit.rare_rows import RareRows
from bridge_flower.lab.audit.trials import ATTACKS, DEFENCES
from bridge_flower.lab.sweep import cluster
from bridge_flower.lab.sweep.worker import failure
from bridge_flower.runtime import control
from bridge_flower.tasks.app.project import Project

SMALL = ["nodes=5", "rounds=2"]
SCRIPT = "<script>alert(1)</script>"
WORDS = APPS / "words-app"
FURTHER = Race._further
RULE = "rules.Median(b=1)"


def search_only(monkeypatch, *names):
    """The race still runs the main attacks."""
    monkeypatch.setattr(standings, "ATTACKS", {name: ATTACKS[name] for name in names})


@pytest.fixture
def ran(monkeypatch):
    """One defence and a few attacks are far quicker. test_audit_search.py has them all."""
    search_only(monkeypatch, "sign-flip", "gaussian", "backdoor")
    monkeypatch.setattr(subject, "DEFENCES", ["bridge-t"])
    monkeypatch.setattr(Race, "_further", lambda *_: [])
    return without_ray(monkeypatch)


@pytest.fixture
def audit(ran):
    def run(*arguments, code=0):
        done = CliRunner().invoke(app, ["audit", *map(str, arguments), "--out", "audit"])
        assert done.exit_code == code, done.output
        stored = Path("audit/audit.json")
        return json.loads(stored.read_text()) if stored.exists() else None, done.output

    return run


def paste(folder, edit):
    path = folder / edit["file"]
    lines, at = path.read_text().split("\n"), edit["line"] - 1
    shown = edit["remove"] + edit["following"]
    assert lines[at : at + len(shown)] == shown
    lines[at : at + len(edit["remove"])] = edit["add"]
    path.write_text("\n".join(lines))


def under_the_engine(folder, found, run):
    keys = {"app": folder, "algorithm": "dgd", "attack": run["attack"]}
    keys |= {"attack-scale": run["scale"]} if run["scale"] else {}
    return simulate(**found["keys"] | keys).summary["accuracy"]["mean"]


@pytest.mark.filterwarnings("ignore:The loss rose")
@pytest.mark.parametrize("strategy", ["FedAvg", "FedAdam"])
def test_the_pasted_lines_give_what_was_promised(audit, server, strategy):
    folder = changed()
    # The loss tells rules apart even where all of them classify every sample correctly.
    found, _ = audit(folder, *SMALL, "metric=-eval_loss", f"app-config=strategy={strategy}")
    unchanged, promised = found["defences"]
    worst = promised["worst"]
    assert under_the_engine(folder, found, worst) != pytest.approx(worst["score"], rel=1e-3)
    assert unchanged["clean"]["score"] != pytest.approx(promised["clean"]["score"], rel=1e-4)

    paste(folder, found["recommendation"]["edit"])
    assert under_the_engine(folder, found, worst) == pytest.approx(worst["score"], rel=1e-5)

    changes = {"strategy": strategy, "num-server-rounds": "2", "save-to": "w.npy"}
    project = Project.read(folder, changes)
    server_app, client_app = project.load()
    server_app(LocalGrid([client_app] * 5), Context(1, 1, {}, RecordDict(), project.run_config))
    from softmax.task import samples, score

    w, honest = np.load("w.npy"), set(range(5)) - set(found["attackers"])
    losses = [score(w[:-4].reshape(-1, 4), w[-4:], *samples(node, True))[0] for node in honest]
    assert -np.mean(losses) == pytest.approx(promised["clean"]["score"], rel=1e-5)


def test_an_older_app_fails_the_threshold_until_its_lines_are_pasted(audit):
    folder = changed(LEGACY)
    before, _ = audit(folder, *SMALL, "--fail-under", 0.6, code=4)
    assert before["defences"][0]["worst"]["score"] < 0.6
    paste(folder, before["recommendation"]["edit"])
    after, output = audit(folder, *SMALL, "--fail-under", 0.6)
    assert after["verdict"]["kind"] == "no-defence-needed"
    promised = before["defences"][1]["worst"]
    assert after["defences"][0]["worst"]["score"] <= promised["score"]
    assert under_the_engine(folder, after, promised) == promised["score"]
    assert "Passed --fail-under 0.6" in output


def test_the_hook_brings_the_backdoor_and_names_stay_text(audit, ran):
    folder = changed(client=HOOK | {'"eval_acc"': f'"{SCRIPT}acc"'})
    toml = folder / "pyproject.toml"
    toml.write_text(toml.read_text().replace("numpy-app", SCRIPT))
    found, _ = audit(folder, *SMALL)
    undefended, defended = (each["backdoor"]["backdoor_success"] for each in found["defences"])
    assert undefended > defended + 0.2
    assert "poisoned(" not in str(found["not_tested"])

    page = BeautifulSoup(Path("audit/audit.html").read_text(), "html.parser")
    assert not page.select("script, [src], a, link:not([href='data:,'])")
    assert page.title.text == f"Audit of {SCRIPT}"
    assert f"{SCRIPT}acc" in page.select_one("#defences").text
    assert [line.text for line in page.select("ins")] == found["recommendation"]["edit"]["add"]
    assert len(Path("audit/results.csv").read_text().splitlines()) == 1 + len(ran)


def test_an_unedited_torch_app_gets_a_backdoor_beside_its_baseline(audit, ran, monkeypatch):
    controls, plain = [], control._run
    monkeypatch.setattr(control, "_run", lambda plan: controls.append(plan) or plain(plan))
    arguments = small_app(TORCH), "nodes=4", "rounds=2", "target=2"
    found, output = audit(*arguments)
    run = found["defences"][0]["backdoor"]
    keys = {"algorithm": "dgd", "attack": run["attack"], "attack-scale": run["scale"], "target": 2}
    assert len(controls) < sum(cell.has_control for cell in ran)
    alone = simulate(**found["keys"] | keys).summary
    figures = [run[name] for name in ("backdoor_success", "backdoor_baseline")]
    assert figures == [alone["backdoor_success"], alone["backdoor_baseline"]]
    assert figures[0] > figures[1] + 0.3
    page = BeautifulSoup(Path("audit/audit.html").read_text(), "html.parser")
    for shown in (page.select_one("#defences tbody tr").text, output.partition("Baseline")[2]):
        assert re.search(rf"{figures[0]:.1%}(baseline)?\s+{figures[1]:.1%}", shown)

    # As an earlier release stored them, the run is made again.
    stored, before = Path("audit/cells", run["cell"], "summary.json"), len(ran)
    stored.write_text(stored.read_text().replace("backdoor_baseline", "other"))
    assert (audit(*arguments)[0], len(ran)) == (found, before + 1)
    refusal = failure("This attack needs the app's training data.", cause="config")
    stored.write_bytes(refusal["summary.json"])
    assert (audit(*arguments)[0], len(ran)) == (found, before + 2)


@pytest.mark.filterwarnings("ignore:The loss rose")
def test_a_figure_that_was_not_searched_looks_like_a_bound_and_nothing_holds_on_it(
    audit, monkeypatch
):
    search_only(monkeypatch, "mimic", "ascent")
    monkeypatch.setattr(subject, "DEFENCES", ["bridge-t", "bridge-m"])
    found, output = audit(NUMPY, *SMALL, "--thorough")
    unchanged, chosen, other = found["defences"]
    far = under_the_engine(NUMPY, found, {"attack": "ascent", "scale": 64})
    assert unchanged["by_attack"]["ascent"]["score"] <= far < 0.5
    assert found["recommendation"]["defence"] == chosen["name"]
    assert [(d["complete"], d["holds"], d["worst"]["upper_bound"]) for d in (chosen, other)] == [
        (True, True, False),
        (False, None, True),
    ]
    assert [run["upper_bound"] for run in other["by_attack"].values()] == [False, True]

    page = BeautifulSoup(Path("audit/audit.html").read_text(), "html.parser")
    lines = [line for line in output.splitlines() if line.startswith(other["name"] + "  ")]
    for shown in (page.select("#defences tbody tr")[-1].text, *lines):
        assert ("≤" in shown, "not ruled out" in shown, "holds" in shown) == (True, True, False)
    cells = page.select("#attacks tbody tr")[-1].select("td")[1:]
    assert [("≤" in cell.text, "good" in cell["class"]) for cell in cells] == [
        (False, True),
        (True, False),
    ]
    assert len(lines) == 1


@pytest.mark.filterwarnings("ignore:The loss rose")
@pytest.mark.parametrize("decay", [0.0, 0.001])
def test_the_advice_lets_words_learn_that_one_site_has_and_no_score_shows(
    audit, monkeypatch, decay
):
    def own_words_learnt(folder):
        keys = found["keys"] | {"app": folder, "algorithm": "dgd", "attack": "none"}
        table = next(iter(simulate(**keys).models.values())).reshape(-1, 4)
        return [table[word, word % 4] > 0.03 for word in range(20, 25)]

    monkeypatch.setattr(subject, "DEFENCES", ["bridge-t", "bridge-m", "robust"])
    keys = ["nodes=5", "rounds=6", f"app-config=decay={decay}"]
    found, output = audit(folder := changed(WORDS), *keys)
    paste(folder, found["recommendation"]["edit"])
    assert all(own_words_learnt(folder))
    assert [each["lost_rows"] for each in found["defences"]] == [{}, *[{"table": 5}] * 2, {}]
    assert "5 rows of 'table'" in output
    assert "Median (b = 1) loses 5 rows of" in Path("audit/audit.html").read_text()

    server = folder / "words/server_app.py"
    server.write_text(server.read_text().replace("Robust", "TrimmedMean"))
    assert not any(own_words_learnt(folder))
    found, _ = audit(folder, *keys)
    assert found["defences"][0]["clean"]["score"] == 1
    assert "discards what only a few clients train" in found["verdict"]["headline"]
    assert found["recommendation"]["rule"] == "rules.Robust(b=1)"


def test_a_budget_leaves_provisional_advice_and_the_same_command_finishes(audit, ran, monkeypatch):
    found, _ = audit(NUMPY, *SMALL, "--budget", 1e-9)
    assert (len(ran), found["recommendation"]["provisional"]) == (1, True)

    now = time.monotonic()
    with monkeypatch.context() as patch:  # each run takes an hour
        patch.setattr(driver, "time", SimpleNamespace(monotonic=lambda: now + 3600 * len(ran)))
        found, output = audit(NUMPY, *SMALL, "--budget", 570, "--fail-under", -1, code=4)
    assert (len(ran), found["verdict"]["kind"]) == (10, "inconclusive")
    assert "provisional advice" in output
    assert "the budget ended before every attack was" in output
    assert "What to change, provisionally" in Path("audit/audit.html").read_text()

    found, _ = audit(NUMPY, *SMALL)
    assert (found["verdict"]["kind"], found["recommendation"]["provisional"]) == ("defend", False)
    assert "bridge_flower.poisoned(" in found["not_tested"][0]["text"]
    rows = BeautifulSoup(Path("audit/audit.html").read_text(), "html.parser").select("#defences tr")
    assert ["not tested" in row.text for row in rows] == [False, True, True]
    assert audit(NUMPY, *SMALL)[0] == found
    assert len(ran) == len({cell.run for cell in ran})


def test_an_audit_that_is_interrupted_has_a_page_and_ends_as_an_unbroken_one(audit, monkeypatch):
    whole, _ = audit(NUMPY, *SMALL)
    shutil.rmtree("audit")
    results, pages = cluster.results, []

    def interrupted(cells, pool):
        for each in islice(results(cells, pool), 9):
            yield each
            pages.append(Path("audit/audit.html").read_text())
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(cluster, "results", interrupted)
        found, output = audit(NUMPY, *SMALL, code=130)
    assert all("Screened(strategy, rules.TrimmedMean(b=1))" in page for page in [*pages, output])
    assert (len(pages), found["recommendation"]["provisional"]) == (9, True)
    assert audit(NUMPY, *SMALL)[0] == whole


def test_it_trains_the_app_no_more_often_than_it_says(audit, monkeypatch):
    monkeypatch.setattr(subject, "DEFENCES", DEFENCES)
    monkeypatch.setattr(Race, "_further", FURTHER)
    line = "    (x, y), lr ="
    counted = {line: f"    open('trained', 'a').write('.')\n{line}"}
    found, _ = audit(changed(client=HOOK | counted), "nodes=7", "rounds=3")
    assert 20 < len(Path("trained").read_text()) / (7 * 3) <= found["trainings"] <= 30
    keys = found["keys"] | {"byzantine": found["attackers"], "attack": "silent", "seed": 2}
    alone = simulate(**keys, algorithm="dgd").summary["accuracy"]["mean"]
    assert found["honest_alone"][2] == alone


def test_a_sample_too_small_for_a_defence_is_enlarged(audit):
    found, _ = audit(NUMPY, *SMALL, "app-config=fraction-train=0.4")
    gaps = {gap["topic"]: gap["text"] for gap in found["not_tested"]}
    assert "Trimmed mean (b = 1)" not in gaps
    assert "samples 2 of the 5 nodes" in gaps["Other samples of the nodes"]
    assert [defence["clean"]["score"] > 0.5 for defence in found["defences"]] == [True, True]


def test_an_app_is_not_called_safe_because_it_never_sampled_an_attacker(audit):
    arguments = NUMPY, *SMALL, "app-config=fraction-train=0.4"
    [undrawn] = simulate(app=NUMPY, nodes=5, rounds=1, topology="server", byzantine=1).summary[
        "byzantine"
    ]
    found, _ = audit(*arguments, f"byzantine=[{undrawn}]")
    assert found["verdict"]["headline"] == "The strategy never sampled an attacker"
    assert found["questions"]["ruin"]["as_it_is"]["short"] == "Not known yet"
    assert audit(*arguments)[0]["questions"]["ruin"]["as_it_is"]["short"] == "Yes"


SECURE = """
from flwr.client import NumPyClient, mod
from flwr.server import LegacyContext, ServerConfig, strategy as older, workflow

class Client(NumPyClient):
    def get_parameters(self, config):
        return [np.zeros(3)]

    def fit(self, arrays, config):
        return [closer(arrays[0], 3)], 500, {}

    def evaluate(self, arrays, config):
        return 1.0, 5, {"accuracy": float(np.exp(-abs(arrays[0] - 2).mean()))}

server_app = ServerApp()
client_app = ClientApp(lambda context: Client().to_client(), mods=[mod.secaggplus_mod])

@server_app.main()
def main(grid, context):
    context = LegacyContext(context, ServerConfig(2), older.FedAvg())
    workflow.DefaultWorkflow(workflow.SecAggPlusWorkflow(3, 2))(grid, context)
"""
UNEVALUATED = """
Strategy = lambda: strategies.FedAvg(fraction_evaluate=0)

def train(message, node, state):
    loss = float(np.square((w := read(message)) - 2).mean())
    return {"arrays": packed(w=closer(w, node)), "metrics": counted(loss=loss)}
"""


def test_a_secure_sum_is_attacked_and_no_rule_is_put_in_front_of_it(audit, ran):
    found, output = audit(small_app(SECURE), *SMALL)
    [unchanged] = found["defences"]
    assert unchanged["clean"]["score"] == pytest.approx(np.exp(-0.5), abs=1e-3)
    assert unchanged["worst"]["score"] < 0.1
    assert (found["verdict"]["kind"], found["recommendation"]) == ("no-defence-holds", None)
    assert {cell.keys["algorithm"] for cell in ran} == {"dgd"}
    for shown in (output, Path("audit/audit.html").read_text()):
        assert "would have to see each update" in " ".join(shown.split())


def test_an_app_that_evaluates_nothing_is_judged_by_its_training_and_told_so(audit, monkeypatch):
    monkeypatch.setattr(search, "MOST_TRAININGS", 12)  # enough for one heat
    found, _ = audit(small_app(UNEVALUATED), *SMALL)
    unchanged, defended = (each["worst"]["score"] for each in found["defences"])
    assert (found["metric"], found["untrained"]) == ("-train.loss", -4)
    assert (found["verdict"]["kind"], unchanged < -4 < -1 < defended) == ("defend", True)
    assert found["questions"]["backdoor"]["as_it_is"]["short"] == "Not tested"
    assert "their training mends some of the damage" in str(found["not_tested"])


def test_rounds_that_stall_without_the_attackers_do_not_lower_the_baseline(audit, monkeypatch):
    monkeypatch.setattr(search, "MOST_TRAININGS", 0)  # the baseline comes before the race
    source = """
    closer = lambda w, node: (w + 2) / 2
    from bridge_flower import Screened, rules
    Strategy = lambda: Screened(strategies.FedAvg(fraction_train=0.6), rules.Median(b=1))
    """
    found, _ = audit(app := small_app(source), "nodes=5", "rounds=4")
    keys = found["keys"] | {"app": app, "algorithm": "dgd", "attack": "silent"}
    with pytest.warns(match="too few"):
        stalled = simulate(**keys).summary["accuracy"]["mean"]
    assert 0.5 < stalled < found["baseline"] == 15 / 16


CLIPPED = """
class Strategy(strategies.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        self.sent = arrays["w"].numpy()
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        for reply in (replies := list(replies)):
            step = np.clip(read(reply) - self.sent, -0.3, 0.3)
            reply.content["arrays"] = packed(w=self.sent + step)
        return super().aggregate_train(server_round, replies)
"""


def test_a_mean_that_clips_falls_to_a_client_that_claims_many_examples(audit):
    clipped = small_app(CLIPPED)
    found, _ = audit(clipped, "nodes=7", "rounds=12")
    plain = under_the_engine(clipped, found, {"attack": "ipm-step", "scale": 10})
    unchanged = found["defences"][0]
    assert unchanged["worst"]["attack"] == "inflate+ipm-step"
    assert unchanged["worst"]["score"] < 0 < 0.8 < plain


def test_an_app_that_waits_for_more_than_10_nodes_gets_them(audit):
    folder = changed(server={"(fraction_train=": "(min_available_nodes=12, fraction_train="})
    found, _ = audit(folder, "rounds=1", "--budget", 1e-9)
    assert (found["keys"]["nodes"], len(found["attackers"])) == (12, 2)
    assert "Raise nodes" in audit(folder, "nodes=10", code=2)[1]


def test_rare_rows_are_found_in_a_kernel_that_is_stored_outputs_last():
    kernels = np.random.default_rng(0).normal(size=(5, 3, 3, 6, 4))
    kernels[1:, :, :, 5] = 0  # only the first client has the last input channel
    rows = RareRows({(3, 3, 6, 4)})
    rows.add([{"k": kernel} for kernel in kernels], {"median": {"k": np.median(kernels, axis=0)}})
    assert rows.lost_by("median") == {"k": 1}


def test_an_app_that_crashes_under_attack_is_harmed(audit):
    line = "    (x, y), lr ="
    folder = changed(client={line: f"    assert abs(weight).max() < 20\n{line}"})
    found, _ = audit(folder, *SMALL, "--fail-under", -1, code=4)
    worst = found["defences"][0]["worst"]
    assert (worst["score"], found["verdict"]["kind"]) == (None, "defend")
    assert "AssertionError" in worst["error"]
    assert "crashed" in Path("audit/audit.html").read_text()


def test_a_model_that_diverges_is_worse_than_any_large_loss(audit):
    scaled = '"eval_loss": 1e9 * loss if loss < 2 else float("nan")'
    found, _ = audit(changed(client={'"eval_loss": loss': scaled}), *SMALL, "metric=-eval_loss")
    assert "The model diverges" in found["questions"]["ruin"]["as_it_is"]["text"]
    assert found["recommendation"]["rule"] == "rules.TrimmedMean(b=1)"


def test_an_app_that_fails_by_itself_or_a_dead_worker_gives_no_verdict(audit, monkeypatch):
    line = "    (x, y), lr ="
    check = '    assert message.content["config"]["server-round"] < 4\n'
    found, output = audit(changed(client={line: check + line}), "rounds=4", code=2)
    assert found is None
    assert "fails even with no attack. The app's train failed at node 0 in round 4" in output

    Path("audit/audit.json").write_text("{}")
    monkeypatch.setattr(cluster, "results", lambda cells, _: [(next(cells), failure("It died."))])
    found, output = audit(NUMPY, code=1)
    assert found == {}
    assert "A run failed. It died." in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere"], "There is no nowhere/pyproject.toml"),
        ([NUMPY.parents[2] / "simulations"], "no ServerApp of its own"),
        ([NUMPY, "attack=alie"], "It takes nodes, byzantine"),
        ([NUMPY, "node=3"], "nodes"),
        ([NUMPY, "byzantine=0"], "at least one attacker"),
        ([NUMPY, "byzantine=5"], "more honest nodes than attackers"),
        ([NUMPY, "trigger=blend"], "cannot reach the app's training data"),
        ([NUMPY, "b=two"], "b=two is not valid"),
        ([NUMPY, "metric=f1"], "reports no metric 'f1'"),
        ([NUMPY, "app-config=rate=1"], "which the app lacks"),
        ([NUMPY, "--budget", "nan"], "--budget nan is not valid"),
        ([NUMPY, "--fail-under", "nan"], "--fail-under nan is not valid"),
        ([NUMPY, "--address", "nonsense"], "--address nonsense is not valid"),
    ],
)
def test_bad_input_is_refused_before_any_run(audit, ran, arguments, words):
    _, output = audit(*arguments, code=2)
    assert words in output
    assert ran == []


def pasted(source, is_legacy=False, is_screened=False):
    """Return a ServerApp's source with the audit's change, or None if it found no place."""
    Path("server.py").write_text(source)
    project = Project(Path.cwd(), "app", "server:app", "client:app", {})
    edit = asdict(edit_for(project, RULE, is_legacy, is_screened))
    if edit["file"] is None:
        assert edit["add"][-1] == f"strategy = Screened(strategy, {RULE})"
        return None
    paste(Path.cwd(), edit)
    return Path("server.py").read_text()


IMPORT = "from bridge_flower import Screened, rules"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "def main(g):\n\ts = A()\n\ttimer.start()\n\tr = s.start(\n\t\tg, w)",
            f"def main(g):\n\ts = A()\n\ttimer.start()\n\t{IMPORT}\n\ts = Screened(s, {RULE})\n"
            "\tr = s.start(\n\t\tg, w)",
        ),
        (  # assigning to a global's name would make it local
            "s = A()\ndef main(g):\n  s.start(g, w)",
            f"s = A()\ndef main(g):\n  {IMPORT}\n  Screened(s, {RULE}).start(g, w)",
        ),
        (
            "é = A(\n  'é').start(g, w)",
            f"{IMPORT}\né = Screened(A(\n  'é'), {RULE}).start(g, w)",
        ),
        (
            "s = A(rules)\ns.start(g, w)",
            f"s = A(rules)\n{IMPORT} as bridge_rules\ns = Screened(s, bridge_{RULE})\n"
            "s.start(g, w)",
        ),
        ("a.start(g, w)\nb.start(g, w)", None),
        ("if ready: s.start(g, w)", None),
        ("run(s)", None),
    ],
)
def test_the_change_fits_the_apps_own_code(source, expected):
    assert pasted(source) == expected


def test_an_app_that_screens_has_its_rule_replaced():
    assert pasted("s = Screened(A(), rules.Krum(b=1))\ns.start(g, w)", is_screened=True) == (
        f"from bridge_flower import rules\ns = Screened(A(), {RULE})\ns.start(g, w)"
    )


def test_a_strategy_without_a_name_is_wrapped_where_it_stands():
    folder = Path(shutil.copytree(ADAM, "adam")).absolute()
    paste(folder, asdict(edit_for(Project.read(folder, {}), RULE, False, False)))
    source = (folder / "mlp/server_app.py").read_text()
    assert f"    Screened(FedAvg(fraction_evaluate=0), {RULE}).start(grid, initial" in source
