"""A backdoor's baseline and lifetime, held against runs that are made apart."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from placements import run_on
from repairs import figures_of, halving_fixture  # noqa: F401
from sweeping import swept

from bridge_flower import ConfigError, simulate
from bridge_flower.lab.report.sections import sections_of
from bridge_flower.lab.report.study import read_study
from bridge_flower.runtime import control
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.results.backdoor.lifetime import Lifetime
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.runtime.simulate import run_in_process

CLEAN = {"nodes": 5, "topology": "complete", "algorithm": "dgd", "model": "softmax", "rounds": 6}
CLEAN |= {"byzantine": "0,1", "attack": "none"}
KEYS = CLEAN | {"attack": "backdoor", "attack-scale": 1, "trigger": "repairs:marked"}
LEAVING = KEYS | {"attack-stop": 4, "rounds": 12, "eval-every": 2, "learning-rate": 1}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def success_in(result):
    return np.mean([figures_of(w)[1] for w in result.models.values()])


def test_the_baseline_is_the_success_on_a_run_that_nobody_attacked():
    attacked, clean = simulate(**KEYS), simulate(**CLEAN)
    assert 0 < success_in(clean) < success_in(attacked) - 0.2
    assert attacked.summary["backdoor_success"] == pytest.approx(success_in(attacked))
    assert attacked.summary["backdoor_baseline"] == pytest.approx(success_in(clean))
    assert "backdoor_by_round" not in attacked.summary


def test_the_baseline_of_a_repaired_run_is_repaired_too(halving):
    robust = {"algorithm": "robust", "b": 1, "trusted": 50, "topology": "server"}
    summary = simulate(**KEYS | robust).summary
    assert halving == [50, 50]
    clean = success_in(simulate(**CLEAN | robust, repair=False))
    assert summary["backdoor_baseline_before_repair"] == pytest.approx(clean)


def test_each_of_several_backdoors_has_its_figures_and_the_summary_the_worst():
    keys = {"attack": "backdoor,backdoor", "attack-start": "0,5"}
    summary = simulate(**KEYS | keys).summary
    assert [each["attack"] for each in summary["backdoors"]] == ["backdoor"] * 2
    assert all(each["backdoor_baseline"] is not None for each in summary["backdoors"])
    assert summary["backdoor_success"] == max(b["backdoor_success"] for b in summary["backdoors"])


def test_an_attack_that_changed_no_sample_is_not_tested():
    flip = CLEAN | {"attack": "targeted-flip", "nodes": 10, "partition": "one-class", "rounds": 1}
    assert simulate(**flip).summary["backdoor_success"] is not None
    for keys, why in (flip | {"source": 7}, "source"), (KEYS | {"attack-start": 6}, "attack-start"):
        summary = simulate(**keys).summary
        assert summary["backdoor_success"] is None
        assert why in summary["backdoor_untested"]


@pytest.mark.parametrize(
    ("shape", "goes_on"), [((1, 8, 8), True), ((8, 8, 3), False), ((6,), False)]
)
def test_an_earlier_releases_run_goes_on_only_under_the_same_trigger(shape, goes_on):
    np.savez("d.npz", x=np.random.default_rng(0).random((60, *shape)), y=np.arange(60) % 2)
    keys = KEYS | {"dataset": "d.npz", "trigger": "auto", "rounds": 1}
    folder = RunFolder(simulate(**keys).out)
    identity = {k: v for k, v in folder.summary()["identity"].items() if "trigger" not in k}
    folder.update_summary(identity=identity)
    with nullcontext() if goes_on else pytest.raises(ConfigError, match="another trigger"):
        simulate(resume=folder.path, rounds=2)


def test_a_search_makes_its_control_once_and_a_failed_one_costs_only_the_baseline(monkeypatch):
    made, run = [], control._run
    monkeypatch.setattr(control, "_run", lambda plan: made.append(plan) or run(plan))
    trials = simulate(**KEYS | {"attack-scale": "worst"}).summary["scale_search"]["trials"]
    assert len(made) == len({trial["backdoor_baseline"] for trial in trials}) == 1 < len(trials)

    monkeypatch.setattr(control, "_run", lambda plan: 1 / 0)
    summary = simulate(**KEYS).summary
    assert (summary["status"], summary["backdoor_baseline"]) == ("completed", None)
    assert "division by zero" in summary["backdoor_no_baseline"]


def test_the_curve_has_the_success_of_each_shorter_run():
    summary = simulate(**LEAVING).summary
    curve = dict(summary["backdoor_by_round"])
    assert list(curve) == [2, 4, 6, 8, 10, 12]
    for rounds in 4, 8:
        assert curve[rounds] == pytest.approx(success_in(simulate(**LEAVING | {"rounds": rounds})))
    assert curve[12] == summary["backdoor_success"] < curve[4]
    assert Lifetime(**summary["backdoor_lifetime"]) == Lifetime.of(
        curve, summary["backdoor_baseline"], 4
    )


@pytest.mark.usefixtures("server")
def test_neither_hosts_nor_an_interruption_change_the_curve():
    def cut(row):
        if row.round == 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_in_process(make_plan(make_config(LEAVING, {"out": "cut", "checkpoint-every": 5})), cut)
    summaries = [run_on(hosts, **LEAVING)[0].summary() for hosts in (1, 2)]
    for summary in [*summaries, simulate(resume="cut").summary]:
        assert summary["backdoor_by_round"] == simulate(**LEAVING).summary["backdoor_by_round"]
    assert len(Path("cut/backdoor.jsonl").read_text().splitlines()) == 6


@pytest.mark.parametrize(
    ("curve", "brief"),
    [
        ({0: 0.1, 10: 0.9, 11: 0.6, 12: 0.4}, "2"),
        ({0: 0.1, 10: 0.9, 20: 0.2, 30: 0.8, 40: 0.3}, "21 to 30"),  # it must stay down
        ({0: 0.1, 8: 0.9, 16: 0.1}, "1 to 6"),  # no evaluation falls on the stop
        ({0: 1.0, 10: 0.5, 50: 0.4}, "over 40"),
        ({0: 0.9, 10: 0.11, 20: 0.0}, "no backdoor"),
        ({0: 0.1, 10: 0.9}, None),
    ],
)
def test_the_half_life_counts_from_the_stop(curve, brief):
    lifetime = Lifetime.of(curve, baseline=0.1, stop=10)
    assert (lifetime and lifetime.brief()) == brief


def test_a_sweeps_report_draws_the_mean_curve_and_its_baseline():
    lines = [f"{key} = {value!r}" for key, value in LEAVING.items()]
    study = read_study(swept("\n".join([*lines, "baselines = false", "[grid]", "seed = [0, 1]"])))
    [[picture]] = [s.pictures for s in sections_of(study) if s.title == "Backdoors"]
    curve, baseline, stop = picture.draw().axes[0].lines
    summaries = [run.summary for run in study.runs]
    mean = np.mean([summary["backdoor_by_round"] for summary in summaries], axis=0)
    np.testing.assert_allclose(curve.get_xydata(), mean * [1, 100])
    level = 100 * np.mean([summary["backdoor_baseline"] for summary in summaries])
    assert (baseline.get_ydata()[0], stop.get_xdata()[0]) == pytest.approx((level, 4))
