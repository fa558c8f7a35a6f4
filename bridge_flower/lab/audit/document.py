"""`audit.json`: all that an audit found. The page and the terminal show only what is in it."""

import math
from dataclasses import asdict, replace
from datetime import date
from importlib.metadata import version
from typing import Any

from bridge_flower.attacks import ATTACKS as ALL_ATTACKS
from bridge_flower.attacks.base import WhiteBox
from bridge_flower.lab.audit import answers
from bridge_flower.lab.audit.driver import Audit
from bridge_flower.lab.audit.paste import edit_for
from bridge_flower.lab.audit.search import Search
from bridge_flower.lab.audit.standings import SEEDS, Row
from bridge_flower.lab.audit.subject import Subject
from bridge_flower.lab.audit.trials import ABSENT, ATTACKS, BACKDOOR, CLEAN, Trial
from bridge_flower.lab.audit.verdict import Verdict, verdict_of
from bridge_flower.tasks.app.scores import TRAIN, prefix_of

FORMAT = 2

Document = dict[str, Any]

_COVERED = ("none", "ipm", "nan", "malformed", ABSENT, *ATTACKS)


def document_of(audit: Audit, search: Search) -> Document:
    subject, plan, other = audit.subject, audit.subject.plan, search.other_share
    verdict = verdict_of(search, subject.screens, subject.privacy)
    questions = answers.questions(search, verdict, subject.privacy)
    return {
        "format": FORMAT,
        "version": version("bridge-flower"),
        "date": date.today().isoformat(),
        "app": subject.task.project.name,
        "app_version": subject.version,
        "app_digest": audit.cell(CLEAN).app_digest,
        "strategy": " around ".join(type(strategy).__name__ for strategy in subject.strategies),
        "keys": subject.keys,
        "attackers": sorted(plan.adversary.faulty),
        "thorough": search.request.thorough,
        "metric": plan.metric,
        "untrained": search.clean.untrained,
        "honest_alone": search.repeats(ABSENT),
        "baseline": search.baseline,
        "noise": search.noise,
        "tolerance": search.tolerance,
        "backdoor_keys": subject.goal,
        "backdoor_untested": search.skipped.get(BACKDOOR),
        "verdict": {"kind": verdict.kind, "headline": verdict.headline, "text": verdict.text},
        "questions": {name: asdict(question) for name, question in questions.items()},
        "recommendation": _recommendation(subject, verdict),
        "share": {
            "holds_up_to": answers.holds_up_to(search, verdict),
            "text": answers.share_text(search, verdict),
            "attackers": other and other.attackers,
            "baseline": other and other.standings.baseline,
            "runs": _runs(audit, other.row, other.attackers) if other else [],
        },
        "trusted": {
            "text": answers.trusted_text(search, verdict),
            "lines": _trusting_lines(subject),
            "runs": _runs(audit, search.trusting) if search.trusting else [],
        },
        "privacy": list(map(asdict, subject.privacy)),
        "attacks": {attack.name: attack.meaning for attack in search.attacks},
        "defences": [_defence(audit, search, row) for row in search.rows if not row.obstacle],
        "not_tested": _not_tested(subject, search),
        "warnings": plan.warnings,
        "runs": sum(not outcome.refusal for outcome in search.outcomes.values()),
        "trainings": search.trainings,
    }


def _recommendation(subject: Subject, verdict: Verdict) -> Document | None:
    if not verdict.recommended:
        return None
    defence = verdict.recommended.defence
    assert defence.code
    edit = edit_for(subject.task.project, defence.code, subject.is_legacy, subject.screens)
    named = {"defence": defence.name, "rule": defence.code, "b": defence.b}
    check = _check(subject, verdict.recommended)
    return named | {"provisional": verdict.provisional, "edit": asdict(edit), "check": check}


def _check(subject: Subject, row: Row) -> Document | None:
    """Return the mod that repeats the advice's worst run, of those that a real node can repeat."""
    for trial in sorted(row.outcomes, key=lambda trial: row.outcomes[trial].score):
        is_repeatable = not isinstance(ALL_ATTACKS[trial.attack], WhiteBox | None)
        if is_repeatable and trial.poisoning != BACKDOOR and row.outcomes[trial].is_sound:
            nodes, seed = sorted(subject.plan.adversary.faulty), subject.plan.config.seed
            scale = f"scale={trial.scale:g}, " if trial.scale else ""
            mod = f'attack_mod("{trial.attack}", {nodes}, {scale}seed={seed}, omniscient=True)'
            return {"mod": mod, "score": row.outcomes[trial].score}
    return None


def _trusting_lines(subject: Subject) -> list[str]:
    """The older API does not tell a strategy which round is the last, after which it repairs."""
    if not subject.defences:
        return []
    rounds = f", num_rounds={subject.plan.config.rounds}" * subject.is_legacy
    return [
        "from bridge_flower import Trusted",
        "trusted = Trusted(module, samples)  # your torch module, and a Dataset or a DataLoader",
        f"strategy = Screened(strategy, {subject.defences[0].code}, trusted=trusted{rounds})",
    ]


def _runs(audit: Audit, row: Row, attackers: int = 0) -> list[Document]:
    return [_run(audit, row, trial, attackers) for trial in row.outcomes]


def _run(audit: Audit, row: Row, trial: Trial, attackers: int = 0) -> Document:
    outcome = row.outcomes[trial]
    return {
        "attack": trial.attack,
        "scale": trial.scale,
        "score": _number(outcome.score),
        "backdoor_success": outcome.success,
        "backdoor_baseline": outcome.backdoor and outcome.backdoor.baseline,
        "error": outcome.obstacle or None,
        "cell": audit.folder.of(audit.cell(replace(trial, attackers=attackers))).path.name,
    }


def _defence(audit: Audit, search: Search, row: Row) -> Document:
    def run(trial: Trial | None, **more: bool) -> Document | None:
        return _run(audit, row, trial) | more if trial and trial in row.outcomes else None

    def worst(attack: str | None = None) -> Document | None:
        return run(row.worst(attack), upper_bound=search.is_bound(row, attack))

    may_hold = search.may_hold(row)
    worst_node = min((outcome.worst_node for outcome in row.outcomes.values()), default=math.nan)
    return {
        "name": row.defence.name,
        "algorithm": row.defence.algorithm,
        "rule": row.defence.code,
        "b": row.defence.b or None,
        "complete": row.complete,
        "dropped": any(trial.defence == row.defence for trial in search.missing),
        "holds": None if may_hold and not search.is_tested(row) else may_hold,
        "runs": len(row.outcomes),
        "keeps_score": search.keeps_score(row),
        "blocks_backdoor": search.blocks_backdoor(row),
        "lost_rows": dict(row.lost_rows),
        "clean": run(Trial(row.defence)),
        "clean_cost": row.clean and search.clean.score - row.clean.score,
        "worst": worst(),
        "worst_node": _number(worst_node),
        "backdoor": run(row.best_backdoor(), lower_bound=not row.complete),
        "by_attack": {attack.name: worst(attack.name) for attack in search.attacks},
    }


def _not_tested(subject: Subject, search: Search) -> list[dict[str, str]]:
    """Return a topic and a text for all that was not tested. Those of this app come first."""
    config, attackers = subject.plan.config, len(subject.plan.adversary.faulty)
    gaps: dict[str, str] = {}
    for reason in dict.fromkeys(search.skipped.values()):
        names = [name for name, why in search.skipped.items() if why == reason]
        gaps[f"Data poisoning by {' and '.join(sorted(names, reverse=True))}"] = reason
    for row in search.rows:
        if row.backdoor and (reason := row.backdoor.untested or row.backdoor.no_baseline):
            lacking = "baseline" if row.backdoor.tested else "backdoor"
            gaps[f"The {lacking} under {row.defence.name}"] = reason
        for reason in dict.fromkeys(row.refused.values()):
            if reason not in search.skipped.values() and not row.obstacle:
                names = [name for name, why in row.refused.items() if why == reason]
                gaps[f"{', '.join(names)} against {row.defence.name}"] = reason
    if search.missing:
        gaps["The rest of the audit"] = "It was stopped early. The same command goes on with it."
    if not search.request.thorough:
        gaps["Other attacks and scales, where a figure has ≤"] = (
            "A defence met only the attacks and scales that promised the most harm, and only for "
            "as long as it could still be the best. `--thorough` searches them all."
        )
    elif spared := [row for row in search.rows if not (row.complete or row.obstacle)]:
        gaps["Other scales, where a figure has ≤"] = (
            "Only the app as it is and the defences that could be recommended were searched in "
            f"full. These may do worse: {'; '.join(row.defence.name for row in spared)}."
        )
    if search.alone is None and (alone := search.outcomes.get(replace(CLEAN, attack=ABSENT))):
        gaps["The honest clients alone"] = (
            "The app stalled or failed without the other clients' replies, so the baseline "
            f"includes their data, and may be out of any defence's reach. {alone.obstacle}".strip()
        )
    if prefix_of(search.metric) == TRAIN:
        gaps["The server's model itself"] = (
            f"The score, {search.metric}, is what the clients report as they train on from that "
            "model, and their training mends some of the damage. An evaluate function shows it all."
        )
    gaps |= {row.defence.name: row.obstacle for row in search.rows if row.obstacle}
    if subject.sampled < config.nodes:
        gaps["Other samples of the nodes"] = (
            f"The strategy samples {subject.sampled} of the {config.nodes} nodes, so the attackers "
            "took part only when they were drawn. Another draw may give them more say. A "
            "defence samples more nodes where attackers could otherwise be half of a sample."
        )
    gaps["More attackers, or other nodes"] = (
        f"The tables are for {config.nodes} nodes, of which {attackers} attacked, over "
        f"{config.rounds} rounds. A rule promises nothing against more than b attackers. Set "
        "nodes=N and byzantine=N to match your federation."
    )
    gaps["Other seeds"] = (
        f"Each figure comes from one run with seed={config.seed}, which also chose the attackers. "
        f"The noise is measured with no attack, at {SEEDS} seeds, and may be larger under one."
        + " The app gave the same score at each, as it does if it seeds itself."
        * (search.noise == 0)
    )
    gaps["NaN and malformed replies"] = (
        "The simulation drops these before the strategy sees them. In production Screened does so "
        "too, but one such reply can stop or ruin any of Flower's own strategies."
    )
    others = ", ".join(name for name in ALL_ATTACKS if name not in _COVERED)
    gaps["Other attacks"] = (
        f"The built-in attacks {others} were not tried, nor attacks that are combined, start late, "
        "or are designed against one rule. A search can also miss a narrow peak between two "
        "scales. The true worst case may be lower."
    )
    if BACKDOOR not in search.skipped:
        gaps["Other backdoors"] = (
            "There was one trigger and one target class, so a low figure proves little. Choose "
            "others with the keys `trigger` and `target`."
        )
    gaps["Graphs and the server"] = (
        "The app ran with its own server, which was honest. Decentralised graphs, privacy leaks "
        "and the network were not tested."
    )
    return [{"topic": topic, "text": text} for topic, text in gaps.items()]


def _number(value: float) -> float | None:
    """JSON has no infinity, which is the score of a run in which the app raised."""
    return value if math.isfinite(value) else None
