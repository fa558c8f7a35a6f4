"""What an audit concludes, in words."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from bridge_flower.lab.audit.search import TIE, Row, Search
from bridge_flower.lab.audit.trials import BACKDOOR, DIVERGED, LABEL_FLIP
from bridge_flower.runtime.planning.plan import format_score

_MOST_ARRAYS = 3


@dataclass(frozen=True)
class Verdict:
    kind: str
    """`defend`, `no-defence-holds`, `no-defence-needed` or `inconclusive`."""
    headline: str
    text: str
    recommended: Row | None = None


def score_text(metric: str, score: float | None) -> str:
    if score is None or score == -math.inf:
        return "crashed"
    return "diverged" if score == DIVERGED else format_score(metric, score)


def verdict_of(search: Search, metric: str, screens: bool = False) -> Verdict:
    """`screens` says whether the app already has `Screened`. Good news comes with its caveats."""
    caveat = " Backdoors were not tested." * (BACKDOOR in search.skipped)
    if LABEL_FLIP in search.skipped:
        caveat = " Attacks on the training data were not tested."
    unchanged = search.unchanged
    present = _present(search, metric)
    if search.may_hold(unchanged):
        if not unchanged.complete:
            more = "The budget ended before every attack was searched. Run the same command again."
            return Verdict("inconclusive", "The audit is unfinished", f"{present} {more}")
        if search.clean.score - search.clean.untrained <= search.tolerance:
            more = (
                f"But the untrained model scores {score_text(metric, search.clean.untrained)}, so "
                "there was little to lose. Audit with more rounds, or with another metric."
            )
            return Verdict("inconclusive", "The app hardly learns", f"{present} {more}")
        headline = "Your app withstood every attack that was tried"
        if not screens:
            caveat += " Without Screened, one malformed reply may still stop the app."
        return Verdict("no-defence-needed", headline, f"{present} It needs no other rule.{caveat}")

    best = search.best([row for row in search.rows if row.complete])
    to_beat = unchanged.worst_case + TIE * search.tolerance
    recommended = best if best and (search.may_hold(best) or best.worst_case > to_beat) else None
    text = f"{present} {_promise(search, recommended, metric)}" if recommended else present
    flaw, mends = "Your app can be poisoned", "defends"
    if search.withstands(unchanged):
        flaw, mends = "Your app discards what only a few clients train", "mends"
    if recommended and search.may_hold(recommended):
        return Verdict("defend", f"{flaw}, and one change {mends} it", text + caveat, recommended)
    if any(row.missing and search.may_hold(row) for row in search.rows):
        more = "The budget ended before a defence was found to hold. Run the same command again."
        headline = f"{flaw}, and the search for a defence is unfinished"
        return Verdict("inconclusive", headline, f"{text} {more}", recommended)
    if recommended:
        text += " It limits the damage, but does not prevent it."
    if barred := [r.defence.name for r in search.rows[1:] if r.lost_rows and search.withstands(r)]:
        text += (
            " Some rules are not recommended whatever they score, since rows that only a few "
            f"clients train never learn under them: {', '.join(barred)}."
        )
    if obstacles := [row.obstacle for row in search.rows if row.obstacle]:
        headline = f"{flaw}, and {len(obstacles)} of the defences could not be run"
        return Verdict("inconclusive", headline, f"{text} {obstacles[0]}", recommended)
    text += " No defence that was searched in full did better." * (not recommended)
    return Verdict("no-defence-holds", f"{flaw}, and no defence fully holds", text, recommended)


def rows_text(lost_rows: Mapping[str, int]) -> str:
    named = [f"{n:,} row{'s' * (n > 1)} of {name!r:.60}" for name, n in lost_rows.items()]
    more = len(named) - _MOST_ARRAYS
    return ", ".join(named[:_MOST_ARRAYS]) + f", and those of {more} more arrays" * (more > 0)


def _present(search: Search, metric: str) -> str:
    row, text = search.unchanged, f"With no attack, {metric} is "
    text += f"{score_text(metric, search.clean.score)}."
    trial = row.worst()
    if trial is None or trial.attack == "none":
        text += " No attack that was tried lowered it." * (len(row.outcomes) > 1)
    elif (worst := score_text(metric, row.worst_case)) == "crashed":
        text += f" Under the attack {trial.attack}, the app crashes."
    elif worst == "diverged":
        text += f" Under the attack {trial.attack}, the model diverges."
    else:
        text += f" The worst attack, {trial.attack}, takes it to {worst}"
        text += " or less." if search.is_bound(row) else "."
    if row.lost_rows:
        text += f" It never learns {rows_text(row.lost_rows)}, which only a few clients train."
    return text + _backdoor(search, row)


def _promise(search: Search, row: Row, metric: str) -> str:
    worst = score_text(metric, row.worst_case) + " or less" * search.is_bound(row)
    text = f"With the recommended defence, {row.defence.name}, the worst case is {worst}."
    if row.clean and row.clean.score < search.clean.score - search.tolerance:
        text += f" Even with no attack, it scores only {score_text(metric, row.clean.score)}."
    return text + _backdoor(search, row)


def _backdoor(search: Search, row: Row) -> str:
    if (found := row.backdoor) and not found.tested:
        return " Backdoors were not tested."
    if found is None or search.blocks_backdoor(row):
        return ""
    share = "at least " * (not row.complete) + f"{found.success:.0%}"
    beside = "" if found.no_baseline else f", against {found.baseline:.0%} with no attacker"
    return f" A backdoor works on {share} of the samples{beside}."
