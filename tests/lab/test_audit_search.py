"""The audit's search and verdict, on made-up outcomes whose right answer is known."""

import itertools
import math

import numpy as np
import pytest

from bridge_flower import rules
from bridge_flower.lab.audit.search import CLEAN, Search
from bridge_flower.lab.audit.trials import ATTACKS, DEFENCES, UNCHANGED, Defence, Outcome, Trial
from bridge_flower.lab.audit.verdict import verdict_of
from bridge_flower.runtime.results.backdoor.figures import Backdoor
from bridge_flower.runtime.search.ladder import first_scales

FIRST, SECOND, THIRD = ALL = [Defence(name, 2) for name in list(DEFENCES)[:3]]
LOST = {"table": 7}


def figures(success, baseline=0.0, **more):
    return Backdoor({"backdoor_success": success, "backdoor_baseline": baseline, **more})


def searched(
    score, backdoor=None, runs=math.inf, metric="accuracy", untrained=0.1, losing=(), skip=0
):
    """Run what the search wants, but leave the first `skip` of each list for later.

    Without `backdoor` the app has no hook.
    """

    def outcome(trial):
        if trial.attack in ("label-flip", "backdoor") and not backdoor:
            return Outcome(refusal="No hook.")
        success = backdoor(trial) if trial.attack == "backdoor" else None
        success = figures(success) if isinstance(success, float) else success
        value = score(trial)
        return value if isinstance(value, Outcome) else Outcome(value, value, untrained, success)

    known = {CLEAN: outcome(CLEAN)}
    while True:
        search = Search(metric, ALL, known[CLEAN], known.get, lambda d: LOST if d in losing else {})
        if not (wanted := search.wanted()) or len(known) >= runs:
            return search, verdict_of(search, metric), known
        batch = wanted[int(skip * len(wanted)) :] if runs == math.inf else wanted[:1]
        known |= {trial: outcome(trial) for trial in batch}


def under_attack(worst, clean=0.9):
    """Each defence scores this under `shrink`, and is otherwise unharmed."""
    return lambda trial: worst[trial.defence] if trial.attack == "shrink" else clean


def test_a_harm_that_peaks_between_the_usual_scales_is_found():
    def score(trial):  # the defence lets `alie` through up to a scale of 4.5
        accepted = trial.attack == "alie" and trial.scale <= 4.5
        return 0.9 - 0.1 * trial.scale if accepted else 0.9

    search, _, _ = searched(score)
    assert {row.worst().scale for row in search.rows} == {4.24}


def test_a_defence_is_judged_by_its_worst_attack_and_not_its_average():
    def score(trial):
        if trial.defence == SECOND:
            return 0.88
        return 0.5 if trial.attack == "mimic" else 0.9

    _, verdict, _ = searched(score)
    assert (verdict.kind, verdict.recommended.defence) == ("defend", SECOND)


@pytest.mark.parametrize(
    ("worst", "kind", "recommended"),
    [
        ([0.87, 0.9, 0.9, 0.9], "no-defence-needed", None),
        ([0.1, 0.885, 0.89, 0.7], "defend", FIRST),  # a tie goes to the earlier
        ([0.1, 0.87, 0.89, 0.7], "defend", SECOND),
        ([0.1, 0.5, 0.6, 0.7], "no-defence-holds", THIRD),
        ([0.6, 0.5, 0.6, 0.4], "no-defence-holds", None),
    ],
)
def test_the_verdict(worst, kind, recommended):
    _, verdict, _ = searched(under_attack(dict(zip([UNCHANGED, *ALL], worst, strict=True))))
    assert (verdict.kind, verdict.recommended and verdict.recommended.defence) == (
        kind,
        recommended,
    )


def test_a_large_clean_cost_is_part_of_the_verdict():
    def score(trial):
        return 0.7 if trial.defence != UNCHANGED else 0.9 if trial.attack == "none" else 0.1

    assert "Even with no attack, it scores only 70.0%" in searched(score)[1].text


def test_an_app_that_learns_nothing_is_not_called_safe():
    assert searched(lambda trial: 0.1)[1].kind == "inconclusive"


def test_a_small_backdoor_counts_though_a_large_one_is_clipped_and_the_score_is_kept():
    def success(trial):
        return 0.0 if trial.defence == THIRD or trial.scale > 2 else 0.4 * trial.scale

    search, verdict, _ = searched(lambda trial: 0.9, success)
    assert [row.backdoor.success for row in search.rows] == [0.4 * 1.78, 0.4, 0.4, 0]
    assert verdict.recommended.defence == THIRD
    assert "backdoor works on 71% of the samples, against 0% with no attacker" in verdict.text


def test_a_backdoor_is_judged_against_the_baseline_of_its_own_defence():
    found = {UNCHANGED: figures(0.9, 0.3), FIRST: figures(0.2, 0.05), SECOND: figures(0.35, 0.3)}
    _, verdict, _ = searched(lambda trial: 0.9, lambda trial: found.get(trial.defence, 1.0))
    assert (verdict.kind, verdict.recommended.defence) == ("defend", SECOND)


@pytest.mark.parametrize("where", [UNCHANGED, FIRST])
def test_good_news_says_if_the_backdoor_was_not_tested(where):
    def success(trial):
        return figures(None, None, backdoor_untested="Why.") if trial.defence == where else 0.0

    search, verdict, _ = searched(under_attack(dict.fromkeys(ALL, 0.9) | {UNCHANGED: 0.1}), success)
    assert (verdict.kind, verdict.recommended.defence) == ("defend", FIRST)
    assert verdict.text.endswith("Backdoors were not tested.")
    assert search.skipped == ({"backdoor": "Why."} if where == UNCHANGED else {})


def test_an_attack_that_starts_at_one_scale_is_searched():
    def score(trial):
        return 0.9 - 0.05 * trial.scale if trial.attack == "graft" and trial.scale < 3 else 0.9

    search, _, known = searched(score)
    assert {(row.worst().attack, row.worst().scale) for row in search.rows} == {("graft", 2.83)}
    assert not {trial.attack for trial in known} & {"relabel", "backdoor-projected"}


@pytest.mark.parametrize("attack", [a.name for a in ATTACKS if a.scales and not a.poisoning])
def test_nothing_holds_that_is_harmless_at_the_usual_scales_and_ruined_at_a_large_one(attack):
    usual = max(first_scales(attack))

    def score(trial):
        ruins = trial.attack == attack and trial.scale > 10 * usual and trial.defence != SECOND
        return 0.0 if ruins else 0.9

    search, verdict, _ = searched(score)
    assert [row.worst_case for row in search.rows] == [0, 0, 0.9, 0.9]
    assert [search.is_bound(row) for row in search.rows] == [False, False, False, True]
    assert (verdict.kind, verdict.recommended.defence) == ("defend", SECOND)


def test_a_score_that_still_falls_at_the_end_of_the_search_is_followed():
    def score(trial):
        return max(0, 0.9 - 1e-4 * trial.scale) if trial.attack == "ascent" else 0.9

    assert searched(score)[0].unchanged.worst_case == 0


@pytest.mark.parametrize("seed", range(6))
def test_a_figure_is_exact_or_marked_as_a_bound_in_whatever_order_the_runs_end(seed):
    rng = np.random.default_rng(seed)
    names = [attack.name for attack in ATTACKS if attack.scales]
    cliffs = {  # from this scale on, an attack costs a defence this much
        (defence, name): (rng.uniform(0, 64), rng.choice([0.005, 0.03, 0.6], p=[0.8, 0.16, 0.04]))
        for defence in [UNCHANGED, *ALL]
        for name in names
    }

    def score(trial):
        start, cost = cliffs.get((trial.defence, trial.attack), (0, 0))
        return 0.9 - cost * ((trial.scale or 0) >= start)

    search, verdict, known = searched(score)
    for row, attack in itertools.product(search.rows, search.attacks):
        truth = score(Trial(row.defence, attack.name, 1e9))
        found = row.outcomes[row.worst(attack.name)].score
        assert found == truth or search.is_bound(row, attack.name)
    assert not search.is_bound(verdict.recommended or search.unchanged)

    assert searched(score, skip=0.7)[2] == known


def test_a_rule_that_loses_rare_rows_is_never_recommended():
    score = under_attack({UNCHANGED: 0.1, FIRST: 0.9, SECOND: 0.88, THIRD: 0.5})
    assert searched(score, losing=[FIRST])[1].recommended.defence == SECOND

    verdict = searched(score, losing=[FIRST, SECOND])[1]
    assert (verdict.kind, verdict.recommended.defence) == ("no-defence-holds", THIRD)
    assert f"never learn under them: {FIRST.name}, {SECOND.name}." in verdict.text


def test_a_crash_under_attack_is_the_worst_case_and_a_refused_defence_is_left_out():
    def score(trial):
        if trial.defence == FIRST:
            return Outcome(refusal="Too few nodes.")
        crashes = trial.defence == UNCHANGED and trial.attack == "gaussian"
        return Outcome(error="NaN") if crashes else -0.3

    _, verdict, known = searched(score, metric="-loss", untrained=-2.3)
    assert "Under the attack gaussian, the app crashes" in verdict.text
    assert verdict.recommended.defence == SECOND
    assert sum(trial.defence == FIRST for trial in known) == 1


def test_no_defence_is_said_to_fail_that_could_not_be_run():
    def score(trial):
        if trial.defence == FIRST:
            return Outcome(refusal="Too few nodes.")
        return 0.1 if trial.attack == "shrink" else 0.9

    _, verdict, _ = searched(score)
    assert verdict.kind == "inconclusive"
    assert "Too few nodes." in verdict.text


def test_with_few_runs_the_hopeless_are_dropped_and_the_answer_is_the_same():
    score = under_attack({UNCHANGED: 0.1, FIRST: 0.3, SECOND: 0.89, THIRD: 0.5})
    _, whole, everything = searched(score)
    search, verdict, _ = searched(score, runs=len(everything) // 2)
    assert (verdict.kind, verdict.text) == (
        whole.kind,
        whole.text.replace("10.0%", "10.0% or less"),
    )
    assert [bool(row.missing) for row in search.rows] == [True, True, False, True]


@pytest.mark.parametrize("unchanged", [0.9, 0.1])
def test_nothing_is_promised_that_was_not_tested_in_full(unchanged):
    score = under_attack(dict.fromkeys(ALL, 0.9) | {UNCHANGED: unchanged})
    _, verdict, _ = searched(score, runs=15)
    assert (verdict.kind, verdict.recommended) == ("inconclusive", None)


def test_each_defence_is_written_as_its_rule():
    written = [eval(Defence(name, 3).code, {"rules": rules}) for name in DEFENCES]
    trimmed = rules.TrimmedMean(3)
    others = [trimmed, rules.NNM(trimmed), rules.Median(3), rules.MultiKrum(3)]
    assert written == [rules.Robust(3), *others]
