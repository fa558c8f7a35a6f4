"""`audit.json`: all that an audit found. The page and the terminal show only what is in it."""

import math
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from bridge_flower.lab.audit.driver import Audit
from bridge_flower.lab.audit.limits import not_tested
from bridge_flower.lab.audit.paste import edit_for
from bridge_flower.lab.audit.search import CLEAN, Row, Search
from bridge_flower.lab.audit.subject import Subject
from bridge_flower.lab.audit.trials import BACKDOOR, Trial
from bridge_flower.lab.audit.verdict import verdict_of

FORMAT = 1

Document = dict[str, Any]


def document_of(audit: Audit) -> Document:
    subject, plan, search = audit.subject, audit.subject.plan, audit.finish()
    verdict = verdict_of(search, plan.metric, subject.screens)
    has_backdoor = BACKDOOR not in search.skipped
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
        "backdoor_by_chance": search.backdoor_by_chance if has_backdoor else None,
        "verdict": {"kind": verdict.kind, "headline": verdict.headline, "text": verdict.text},
        "recommendation": verdict.recommended and _recommendation(subject, verdict.recommended),
        "attacks": {attack.name: attack.meaning for attack in search.attacks},
        "defences": [_defence(audit, search, row) for row in search.rows if not row.obstacle],
        "not_tested": not_tested(subject, search),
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
            "backdoor_success": outcome.backdoor,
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


def _number(value: float) -> float | None:
    """JSON has no infinity, which is the score of a run in which the app raised."""
    return value if math.isfinite(value) else None
