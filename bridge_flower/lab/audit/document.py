"""`audit.json`: all that an audit found. The page and the terminal show only what is in it."""

import math
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from bridge_flower.attacks import ATTACKS as ALL_ATTACKS
from bridge_flower.lab.audit.driver import Audit
from bridge_flower.lab.audit.paste import edit_for
from bridge_flower.lab.audit.search import CLEAN, Row, Search
from bridge_flower.lab.audit.subject import Subject
from bridge_flower.lab.audit.trials import ATTACKS, BACKDOOR, Trial
from bridge_flower.lab.audit.verdict import verdict_of

FORMAT = 1

Document = dict[str, Any]

_MALFORMED = ("nan", "malformed")
_COVERED = ("none", "ipm", *_MALFORMED, *(attack.name for attack in ATTACKS))


def document_of(audit: Audit) -> Document:
    subject, plan, search = audit.subject, audit.subject.plan, audit.finish()
    verdict = verdict_of(search, plan.metric, subject.screens)
    return {
        "format": FORMAT,
        "version": version("bridge-flower"),
        "app": subject.task.project.name,
        "app_digest": audit.cell(CLEAN).app_digest,
        "strategy": " around ".join(type(strategy).__name__ for strategy in subject.strategies),
        "keys": subject.keys,
        "attackers": sorted(plan.adversary.faulty),
        "metric": plan.metric,
        "untrained": search.clean.untrained,
        "tolerance": search.tolerance,
        "backdoor_keys": subject.goal,
        "backdoor_untested": search.skipped.get(BACKDOOR),
        "verdict": {"kind": verdict.kind, "headline": verdict.headline, "text": verdict.text},
        "recommendation": verdict.recommended and _recommendation(subject, verdict.recommended),
        "attacks": {attack.name: attack.meaning for attack in search.attacks},
        "defences": [_defence(audit, search, row) for row in search.rows if not row.obstacle],
        "not_tested": _not_tested(subject, search),
        "warnings": plan.warnings,
        "runs": audit.runs,
    }


def _recommendation(subject: Subject, row: Row) -> Document:
    rule = row.defence.code
    assert rule
    edit = edit_for(subject.task.project, rule, subject.is_legacy, subject.screens)
    return {"defence": row.defence.name, "rule": rule, "b": row.defence.b, "edit": asdict(edit)}


def _defence(audit: Audit, search: Search, row: Row) -> Document:
    def run(trial: Trial | None, **more: bool) -> Document | None:
        if trial not in row.outcomes or trial is None:
            return None
        outcome = row.outcomes[trial]
        return {
            "attack": trial.attack,
            "scale": trial.scale,
            "score": _number(outcome.score),
            "backdoor_success": outcome.success,
            "backdoor_baseline": outcome.backdoor and outcome.backdoor.baseline,
            "error": outcome.obstacle or None,
            "cell": audit.folder.of(audit.cell(trial)).path.name,
        } | more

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
        "dropped": bool(row.missing),
        "holds": None if may_hold and not row.complete else may_hold,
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
    if dropped := [row.defence.name for row in search.rows if row.missing]:
        gaps["Runs dropped for the budget"] = (
            f"These were not tested in full, so their worst cases may be lower: "
            f"{'; '.join(dropped)}. The same command continues with them."
        )
    spared = [row for row in search.rows if not (row.complete or row.missing or row.obstacle)]
    if spared:
        gaps["Other scales, where a figure has ≤"] = (
            "Only the app as it is and the defences that could be recommended were searched in "
            f"full. These may do worse: {'; '.join(row.defence.name for row in spared)}."
        )
    gaps |= {row.defence.name: row.obstacle for row in search.rows if row.obstacle}
    if subject.sampled < config.nodes:
        gaps["Other samples of the nodes"] = (
            f"The strategy samples {subject.sampled} of the {config.nodes} nodes, so the attackers "
            "took part only when they were drawn. Another draw may give them more say. A "
            "defence samples more nodes where attackers could otherwise be half of a sample."
        )
    gaps["More attackers, or other nodes"] = (
        f"Every figure is for {config.nodes} nodes, of which {attackers} attacked, over "
        f"{config.rounds} rounds. A rule promises nothing against more than b attackers. Set "
        "nodes=N and byzantine=N to match your federation."
    )
    gaps["Other seeds"] = (
        f"Each figure comes from one run with seed={config.seed}, which also chose the attackers. "
        "Small differences may be chance."
    )
    gaps["Inflated num-examples"] = (
        "The attackers reported a typical number of examples. A real one can claim a huge number, "
        "and so take over a weighted mean. Screened gives every node one vote."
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
