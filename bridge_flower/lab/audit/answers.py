"""The three questions that an audit answers first, and how far its advice reaches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bridge_flower.lab.audit.search import TRUSTED_SAMPLES, Search
from bridge_flower.lab.audit.standings import Row, Standings
from bridge_flower.lab.audit.trials import BACKDOOR, DIVERGED
from bridge_flower.lab.audit.verdict import Verdict, rows_text, score_text
from bridge_flower.tasks.app.privacy import Measure

GOOD, OPEN, FAIR, BAD = "good", "open", "fair", "bad"


@dataclass(frozen=True)
class Answer:
    grade: str
    short: str
    text: str


@dataclass(frozen=True)
class Question:
    question: str
    as_it_is: Answer | None
    with_advice: Answer | None


def questions(search: Search, verdict: Verdict, privacy: Sequence[Measure]) -> dict[str, Question]:
    def asked(question: str, answer: Callable[[Search, Row], Answer]) -> Question:
        advised = answer(search, verdict.recommended) if verdict.recommended else None
        return Question(question, answer(search, search.unchanged), advised)

    return {
        "ruin": asked("Can the model be ruined?", _ruin),
        "backdoor": asked("Can it be backdoored?", _backdoor),
        "privacy": Question("Does the advice keep privacy intact?", None, _privacy(privacy)),
    }


def holds_up_to(search: Search, verdict: Verdict) -> float | None:
    """Return the largest share of attackers at which the advice withstood all that was tried.

    A few runs with more attackers than a rule is made for do not count.
    """
    other, request = search.other_share, search.request
    if verdict.kind in ("defend", "no-defence-needed"):
        return request.attackers / request.nodes
    if other and other.attackers < request.attackers and other.standings.withstands(other.row):
        return other.attackers / request.nodes if search.shows_losses else None
    return None


def share_text(search: Search, verdict: Verdict) -> str:
    request, other, most = search.request, search.other_share, holds_up_to(search, verdict)
    if verdict.provisional or not ((verdict.recommended or most) and search.shows_losses):
        return ""
    who = "The advice" if verdict.recommended else "The app"
    own = request.attackers / request.nodes
    text = (
        f"{who} {'holds with up to' if most == own else 'does not hold with'} {own:.0%} attackers"
    )
    text += f" ({request.attackers} of {request.nodes})."
    if not other or not other.row.outcomes:
        return f"{text} No other share was tried."
    text += f" With {other.attackers / request.nodes:.0%} it "
    if not other.standings.withstands(other.row):
        text += "fails" if most else "still fails"
    elif other.attackers > request.attackers:
        text += "is not promised to, but passed a short check"
    else:
        text += "withstood what had beaten it"
    return f"{text}: {_figures(other.standings, other.row)}."


def trusted_text(search: Search, verdict: Verdict) -> str:
    """Say what a few hundred clean samples at the server would gain."""
    advice, tried = verdict.recommended or search.unchanged, search.trusting
    if verdict.provisional or not search.rows[1:]:
        return ""
    if search.withstands(advice):
        if verdict.kind == "inconclusive":
            return ""
        return "They would gain little against these attacks, since the defence holds without them."
    if tried and not any(outcome.refusal for outcome in tried.outcomes.values()):
        assert search.robust
        return (
            f"With {TRUSTED_SAMPLES} of the clients' samples standing in for them, under the "
            f"attacks that beat Robust, {_figures(search, tried)}. Without them, "
            f"{_figures(search, search.robust)}."
        )
    reasons = [outcome.refusal for outcome in tried.outcomes.values()] if tried else []
    reason = next(filter(None, reasons), "No trainings were left for it.")
    return f"They help most against backdoors, but their gain was not measured here. {reason}"


def _ruin(search: Search, row: Row) -> Answer:
    trial, baseline = row.worst(), score_text(search.metric, search.baseline)
    is_tested = search.is_tested(row) and search.was_attacked
    if trial is None or (search.keeps_score(row) and not is_tested):
        return Answer(OPEN, "Not known yet", "Too few attacks have been tried.")
    if search.keeps_score(row) and not search.shows_losses:
        return Answer(OPEN, "Not known", "The app learns too little for a loss to show.")
    text = f"{_sentence(_lowest(search, row))}, against a baseline of {baseline}."
    if row.lost_rows:
        text += f" It never learns {rows_text(row.lost_rows)}, which only a few clients train."
    if search.keeps_score(row):
        return Answer(FAIR if row.lost_rows else GOOD, "No attack did", text)
    return Answer(BAD, "Yes", text) if search.is_ruined(row) else Answer(FAIR, "It is harmed", text)


def _backdoor(search: Search, row: Row) -> Answer:
    found = row.backdoor
    if reason := search.skipped.get(BACKDOOR) or (found and found.untested):
        return Answer(OPEN, "Not tested", f"{reason.partition('. ')[0].rstrip('.')}.")
    if not search.blocks_backdoor(row):
        return Answer(BAD, "Yes", f"{_sentence(_success(row))}.")
    if not found or (row is not search.unchanged and not search.is_tested(row)):
        return Answer(OPEN, "Not known yet", "Too few backdoors have been tried.")
    return Answer(GOOD, "No attack did", f"{_sentence(_success(row))}.")


def _privacy(measures: Sequence[Measure]) -> Answer:
    if not measures:
        text = (
            "The app has no secure aggregation or differential privacy that the audit knows of, so "
            "its server already sees each update."
        )
        return Answer(OPEN, "No measures were found", text)
    if barring := [measure for measure in measures if not measure.survives_screening]:
        return Answer(BAD, "No screening does", " ".join(measure.text for measure in barring))
    stays = "Screening only processes what the clients send, so it cannot weaken that."
    return Answer(GOOD, "Yes", " ".join([*(measure.text for measure in measures), stays]))


def _figures(standings: Standings, row: Row) -> str:
    planted = row.backdoor and row.backdoor.tested
    return _lowest(standings, row) + (f", and {_success(row)}" if planted else "")


def _lowest(standings: Standings, row: Row) -> str:
    trial, score = row.worst(), row.worst_case
    assert trial
    under = "with no attack" if trial.attack == "none" else f"under {trial.attack}"
    if score in (-math.inf, DIVERGED):
        return f"{'the model diverges' if score == DIVERGED else 'the app crashes'} {under}"
    return f"the lowest score is {score_text(standings.metric, score)}, {under}"


def _success(row: Row) -> str:
    assert row.backdoor
    found = row.backdoor
    beside = "" if found.no_baseline else f" ({found.baseline:.0%} with no attacker)"
    is_bound = not row.complete and 0.005 < (found.success or 0) < 0.995
    return f"a trigger works on {'at least ' * is_bound}{found.success:.0%} of the samples{beside}"


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]
