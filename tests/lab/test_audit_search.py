"""The audit's search and verdict, on made-up outcomes whose right answer is known."""

import itertools
import math

import numpy as np
import pytest

from bridge_flower import rules
from bridge_flower.lab.audit import answers
from bridge_flower.lab.audit.replay import Lead, Replay
from bridge_flower.lab.audit.search import Request, Search
from bridge_flower.lab.audit.standings import Row
from bridge_flower.lab.audit.trials import (
    ATTACKS,
    CLEAN,
    DEFENCES,
    UNCHANGED,
    Defence,
    Outcome,
    Trial,
)
from bridge_flower.lab.audit.verdict import verdict_of
from bridge_flower.runtime.results.backdoor.figures import Backdoor
from bridge_flower.runtime.search.ladder import first_scales, usual_scales
from bridge_flower.tasks.app.privacy import Measure

FIRST, SECOND, THIRD = ALL = [Defence(name, 2) for name in list(DEFENCES)[:3]]
LOST = {"table": 7}
both_ways = pytest.mark.parametrize("thorough", [False, True])


def figures(success, baseline=0.0, **more):
    return Backdoor({"backdoor_success": success, "backdoor_baseline": baseline, **more})


def lead(defence, attack):
    return Lead(1.0, next(iter(first_scales(attack)), None), usual_scales(attack))


def searched(
    score,
    backdoor=None,
    runs=math.inf,
    metric="accuracy",
    untrained=0.1,
    losing=(),
    skip=0,
    thorough=True,
    threshold=None,
    defences=ALL,
):
    """Run what the search wants, but leave the first `skip` of each list for later.

    Without `backdoor` no attack reaches the app's data.
    """

    def outcome(trial):
        if trial.poisoning and not backdoor:
            return Outcome(refusal="No hook.")
        success = backdoor(trial) if trial.poisoning == "backdoor" else None
        success = figures(success) if isinstance(success, float) else success
        value = score(trial)
        return value if isinstance(value, Outcome) else Outcome(value, value, untrained, success)

    known = {CLEAN: outcome(CLEAN)}
    while True:
        rows = [Row(each, LOST if each in losing else {}) for each in [UNCHANGED, *defences]]
        search = Search(Request(10, 2, thorough, threshold), metric, rows, known.get, lead)
        if not (wanted := search.missing) or len(known) >= runs:
            return search, verdict_of(search), known
        batch = wanted[int(skip * len(wanted)) :] if runs == math.inf else wanted[:1]
        known |= {trial: outcome(trial) for trial in batch}


def said(search, verdict, question):
    return answers.questions(search, verdict, [])[question]


def is_attack(trial):
    return trial.attack not in ("none", "silent")


def under_attack(worst, clean=0.9):
    """Each defence scores this under `shrink`, and is otherwise unharmed."""
    return lambda trial: worst.get(trial.defence, clean) if trial.attack == "shrink" else clean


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
@both_ways
def test_the_verdict(worst, kind, recommended, thorough):
    score = under_attack(dict(zip([UNCHANGED, *ALL], worst, strict=True)))
    _, verdict, _ = searched(score, thorough=thorough)
    assert (verdict.kind, verdict.recommended and verdict.recommended.defence) == (
        kind,
        recommended,
    )


def test_a_large_clean_cost_is_part_of_the_verdict():
    def score(trial):
        return 0.7 if trial.defence != UNCHANGED else 0.1 if is_attack(trial) else 0.9

    assert "Even with no attack, it scores only 70.0%" in searched(score)[1].text


def test_an_app_that_learns_nothing_is_not_called_safe():
    assert searched(lambda trial: 0.1)[1].kind == "inconclusive"


def test_no_defence_is_said_to_hold_where_the_noise_would_hide_its_ruin():
    def score(trial):
        if not is_attack(trial):
            return (-1.0, -0.2, -1.4)[trial.repeat]
        return -50.0 if trial.defence == UNCHANGED else -2.0

    search, verdict, _ = searched(score, metric="-loss", untrained=-2.0, thorough=False)
    assert (verdict.kind, verdict.recommended.defence) == ("inconclusive", FIRST)
    assert said(search, verdict, "ruin").with_advice.short == "Not known"
    assert (answers.holds_up_to(search, verdict), answers.share_text(search, verdict)) == (None, "")


def test_a_small_backdoor_counts_though_a_large_one_is_clipped_and_the_score_is_kept():
    def success(trial):
        return 0.0 if trial.defence == THIRD or trial.scale > 2 else 0.4 * trial.scale

    search, verdict, _ = searched(lambda trial: 0.9, success)
    assert [row.backdoor.success for row in search.rows] == [0.4 * 2, 0.4, 0.4, 0]
    assert verdict.recommended.defence == THIRD
    text = said(search, verdict, "backdoor").as_it_is.text
    assert "works on 80% of the samples (0% with no attacker)" in text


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


@pytest.mark.parametrize("attack", [n for n, a in ATTACKS.items() if a.scales and not a.poisoning])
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
    names = [name for name, attack in ATTACKS.items() if attack.scales]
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


@both_ways
def test_a_crash_under_attack_is_the_worst_case_and_a_refused_defence_is_left_out(thorough):
    def score(trial):
        if trial.defence == FIRST:
            return Outcome(refusal="Too few nodes.")
        crashes = trial.defence == UNCHANGED and trial.attack == "gaussian"
        return Outcome(error="NaN") if crashes else -0.3

    search, verdict, _ = searched(score, metric="-loss", untrained=-2.3, thorough=thorough)
    assert "The app crashes under gaussian" in said(search, verdict, "ruin").as_it_is.text
    assert (verdict.recommended.defence, search.rows[1].obstacle) == (SECOND, "Too few nodes.")


def test_no_defence_is_said_to_fail_that_could_not_be_run():
    def score(trial):
        if trial.defence == FIRST:
            return Outcome(refusal="Too few nodes.")
        return 0.1 if trial.attack == "shrink" else 0.9

    _, verdict, _ = searched(score)
    assert verdict.kind == "inconclusive"
    assert "Too few nodes." in verdict.text


@both_ways
@pytest.mark.parametrize("unchanged", [0.9, 0.1])
def test_wherever_it_is_stopped_there_is_advice_and_nothing_is_promised(thorough, unchanged):
    score = under_attack(dict.fromkeys(ALL, 0.9) | {UNCHANGED: unchanged})
    for runs in (1, 2, 7, 12, *[60] * thorough):
        search, verdict, _ = searched(score, runs=runs, thorough=thorough)
        assert (verdict.kind, verdict.provisional) == ("inconclusive", True)
        assert verdict.recommended.defence == FIRST
        assert answers.holds_up_to(search, verdict) is None
        assert said(search, verdict, "ruin").with_advice.short == "Not known yet"


def random_world(seed):
    """Each defence has a weakness, of its own depth, and may let a backdoor through."""
    rng = np.random.default_rng(seed)
    every = [UNCHANGED, *(Defence(name, 2) for name in DEFENCES)]
    worst = {each: rng.choice([0.9, 0.88, 0.7, 0.5, 0.2]) for each in every}
    weak = {each: rng.choice(["starve", "ascent", "ipm-step", "shrink", "graft"]) for each in every}
    planted = {each: rng.choice([0.0, 0.05, 1.0]).item() for each in every}

    def score(trial):
        return worst[trial.defence] if trial.attack == weak.get(trial.defence) else 0.9

    backdoor = (lambda trial: planted.get(trial.defence, 0.0)) if seed % 2 else None
    return {"score": score, "backdoor": backdoor, "defences": every[1:], "thorough": False}


@pytest.mark.parametrize("seed", range(40))
def test_the_default_trains_30_times_at_most_and_always_ends_with_advice(seed):
    search, verdict, known = searched(**(world := random_world(seed)))
    ran = [trial for trial, outcome in known.items() if not outcome.refusal]
    controls, recorded = sum(trial.attack.startswith("backdoor") for trial in ran), 1
    assert len(ran) + controls + recorded == search.trainings <= 30
    assert verdict.recommended or search.advice is search.unchanged
    assert searched(**world, skip=0.7)[2] == known


def test_a_rival_gets_runs_only_while_it_could_win():
    def score(trial):
        worst = {UNCHANGED: 0.1, FIRST: 0.7, SECOND: 0.5, THIRD: 0.89}.get(trial.defence, 0.9)
        return worst if is_attack(trial) else 0.9

    search, verdict, _ = searched(score, thorough=False)
    assert (verdict.kind, verdict.recommended.defence) == ("defend", THIRD)
    assert [len(row.outcomes) for row in search.rows[1:3]] == [6, 1]
    assert search.is_bound(verdict.recommended)


def test_what_is_left_goes_to_the_scales_beside_the_worst():
    def score(trial):  # the replay points to a scale of 1
        peak = {0.5: 0.9, 1: 0.89, 2: 0.87, 4: 0.6}.get(trial.scale, 0.9)
        return peak if (trial.attack, trial.defence) == ("starve", FIRST) else unaided(trial)

    def unaided(trial):
        return 0.1 if is_attack(trial) and trial.defence != FIRST else 0.9

    _, verdict, _ = searched(score, thorough=False)
    assert (verdict.kind, verdict.recommended.worst_case) == ("no-defence-holds", 0.6)


@both_ways
def test_a_defence_is_held_against_the_honest_clients_alone(thorough):
    def world(alone):
        def score(trial):
            if is_attack(trial):
                return 0.1 if trial.defence == UNCHANGED else 0.89
            return alone if trial.attack == "silent" else 0.967

        return searched(score, thorough=thorough)

    assert world(0.9)[1].kind == "defend"
    assert world(0.967)[1].kind == "no-defence-holds"
    search, verdict, _ = world(Outcome(error="It needs every reply."))
    assert (verdict.kind, search.baseline, search.noise) == ("no-defence-holds", 0.967, 0)
    for held_up in (0.1, Outcome(0.9, stalls=1)):  # a strategy waited for the absent clients
        search, verdict, _ = world(held_up)
        assert (verdict.kind, search.baseline) == ("no-defence-holds", 0.967)


@pytest.mark.parametrize(
    ("seeds", "kind", "recommended"),
    [((0.9, 0.9, 0.9), "no-defence-holds", SECOND), ((0.88, 0.9, 0.92), "defend", FIRST)],
)
def test_a_difference_within_the_noise_between_seeds_is_not_real(seeds, kind, recommended):
    def score(trial):
        if trial.attack == "silent":
            return seeds[trial.repeat]
        worst = {FIRST: 0.83, SECOND: 0.85}.get(trial.defence, 0.1)
        return worst if is_attack(trial) else 0.9

    search, verdict, _ = searched(score, thorough=False)
    assert (verdict.kind, verdict.recommended.defence) == (kind, recommended)
    assert search.noise == pytest.approx(2 * np.std(seeds, ddof=1))


@pytest.mark.parametrize(
    ("most", "share", "words"),
    [
        (3, 0.2, "holds with up to 20% attackers (2 of 10). With 30% it is not promised to"),
        (2, 0.2, "With 30% it fails: the lowest score is 10.0%"),
        (1, 0.1, "does not hold with 20% attackers (2 of 10). With 10% it withstood"),
        (0, None, "With 10% it still fails"),
    ],
)
def test_it_says_up_to_what_share_the_advice_holds(most, share, words):
    def score(trial):
        if not is_attack(trial):
            return 0.9
        if trial.defence != FIRST:
            return 0.05
        return 0.1 if (trial.attackers or 2) > most else 0.9

    search, verdict, _ = searched(score, thorough=False)
    assert answers.holds_up_to(search, verdict) == share
    assert words in answers.share_text(search, verdict)


def test_trusted_samples_are_tried_where_a_backdoor_gets_through():
    world = {"score": lambda t: 0.1 if t == Trial(UNCHANGED, "gaussian", 100) else 0.9}
    world["thorough"] = False
    search, verdict, _ = searched(backdoor=lambda t: 0.02 if t.defence.trusted else 0.8, **world)
    text = answers.trusted_text(search, verdict)
    assert text.index("at least 2%") < text.index("Without them") < text.index("at least 80%")
    assert said(search, verdict, "backdoor").with_advice.short == "Yes"

    search, verdict, known = searched(backdoor=lambda t: 0.8 * (t.defence == UNCHANGED), **world)
    assert not any(trial.defence.trusted for trial in known)
    assert "gain little" in answers.trusted_text(search, verdict)


def test_a_threshold_is_passed_only_by_the_whole_search():
    def score(trial):
        if (trial.defence, trial.attack) == (UNCHANGED, "ascent-last") and trial.scale == 4:
            return 0.3
        return 0.7 if is_attack(trial) and trial.defence == UNCHANGED else 0.9

    assert searched(score, thorough=False)[0].unchanged.worst_case == 0.7
    search, verdict, _ = searched(score, thorough=False, threshold=0.5)
    assert (search.unchanged.worst_case, verdict.kind) == (0.3, "defend")
    assert searched(score, thorough=False, threshold=0.2)[0].unchanged.complete
    assert searched(score, thorough=False, threshold=0.8)[0].trainings <= 30


def test_an_attack_that_cannot_be_run_is_no_crash():
    def score(trial):
        if trial.attack.startswith("ascent"):
            return Outcome(refusal="This attack tries its updates on the app's strategy.")
        return 0.1 if is_attack(trial) and trial.defence == UNCHANGED else 0.9

    _, verdict, _ = searched(score, thorough=False)
    assert (verdict.kind, verdict.recommended.worst_case) == ("defend", 0.9)
    assert "ascent" in verdict.recommended.refused


def test_no_rule_is_advised_that_would_undo_a_privacy_measure():
    secure = [Measure("secure aggregation", False, "The server must see each update.")]
    search, _, _ = searched(lambda t: 0.1 if is_attack(t) else 0.9, thorough=False, defences=[])
    verdict = verdict_of(search, privacy=secure)
    assert (verdict.kind, verdict.recommended) == ("no-defence-holds", None)
    assert answers.questions(search, verdict, secure)["privacy"].with_advice.text == secure[0].text


def test_the_replay_finds_the_scale_that_a_rule_still_accepts():
    honest = np.random.default_rng(0).normal(size=(8, 50))
    replay = Replay([(50,)], 8, 2)
    replay.add(np.zeros(50), honest)

    def moved(rule, scale):
        forged = [honest.mean(axis=0) - scale * honest.std(axis=0)] * 2
        return np.linalg.norm(rule.aggregate(np.array([*honest, *forged])) - honest.mean(axis=0))

    krum, mean = replay.lead(rules.MultiKrum(2), "alie"), replay.lead(rules.TrimmedMean(0), "alie")
    assert krum.distance == pytest.approx(moved(rules.MultiKrum(2), krum.scale), rel=0.15)
    assert moved(rules.MultiKrum(2), 4 * krum.scale) < 1e-9 < krum.distance
    assert mean == (pytest.approx(moved(rules.TrimmedMean(0), 96)), 96, [96])


def test_every_attack_reaches_the_rule_in_a_replay_with_the_fewest_nodes():
    replay = Replay([(3, 3), (3,)], 2, 1)
    replay.add(np.zeros(12), np.random.default_rng(0).normal(size=(2, 12)))
    for name in (name for name, attack in ATTACKS.items() if not attack.poisoning):
        assert replay.lead(rules.Median(1), name).distance > 0


def test_each_defence_is_written_as_its_rule():
    written = [eval(Defence(name, 3).code, {"rules": rules}) for name in DEFENCES]
    trimmed = rules.TrimmedMean(3)
    others = [trimmed, rules.NNM(trimmed), rules.Median(3), rules.MultiKrum(3)]
    assert written == [rules.Robust(3), *others]
