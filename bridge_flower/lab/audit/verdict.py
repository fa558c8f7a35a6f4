"""What an audit concludes, in words."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from bridge_flower.lab.audit.search import Search
from bridge_flower.lab.audit.standings import Row
from bridge_flower.lab.audit.trials import BACKDOOR, DIVERGED, LABEL_FLIP
from bridge_flower.runtime.planning.plan import format_score
from bridge_flower.tasks.app.privacy import Measure

_MOST_ARRAYS = 3
_GO_ON = "The audit was stopped early. The same command goes on with it."
_LOOK_FURTHER = "Add --thorough to search further."
_UNSCREENED = "But it does not screen, so one malformed reply may still stop it."


@dataclass(frozen=True)
class Verdict:
    kind: str
    """`defend`, `no-defence-holds`, `no-defence-needed` or `inconclusive`."""
    headline: str
    text: str
    recommended: Row | None = None
    provisional: bool = False
    """Whether more runs are needed before the recommendation can be relied on."""


def score_text(metric: str, score: float | None) -> str:
    if score is None or score == -math.inf:
        return "crashed"
    return "diverged" if score == DIVERGED else format_score(metric, score)


def rows_text(lost_rows: Mapping[str, int]) -> str:
    named = [f"{n:,} row{'s' * (n > 1)} of {name!r:.60}" for name, n in lost_rows.items()]
    more = len(named) - _MOST_ARRAYS
    return ", ".join(named[:_MOST_ARRAYS]) + f", and those of {more} more arrays" * (more > 0)


def verdict_of(search: Search, screens: bool = False, privacy: Sequence[Measure] = ()) -> Verdict:
    """`screens` says whether the app already has `Screened`. Good news comes with its caveats."""
    unchanged, advice = search.unchanged, search.advice
    recommended = None if advice is unchanged else advice
    flaw, mends = "Your app can be poisoned", "defends"
    if search.may_hold(unchanged):
        flaw = "No attack has harmed your app yet"
    elif search.withstands(unchanged):
        flaw, mends = "Your app discards what only a few clients train", "mends"
    if not search.is_decided or (advice and not search.is_tested(advice)):
        text = _LOOK_FURTHER if search.is_decided else _GO_ON
        if recommended:
            text = f"{recommended.defence.name} is the best guess so far. {text}"
        return Verdict("inconclusive", f"{flaw}: provisional advice", text, recommended, True)

    if search.may_hold(unchanged):
        return _when_unharmed(search, screens)
    if recommended and search.may_hold(recommended):
        if doubt := _when_no_loss_shows(search):
            return replace(doubt, text=f"{flaw}. {doubt.text}", recommended=recommended)
        text = f"{recommended.defence.name} withstood every attack that was tried on it."
        headline = f"{flaw}, and one change {mends} it"
        return Verdict("defend", headline, text + _caveat(search, recommended), recommended)
    if barring := [measure.name for measure in privacy if not measure.survives_screening]:
        text = f"A rule cannot be put in front of {' or '.join(barring)}."
        return Verdict("no-defence-holds", f"{flaw}, and no defence fits it as it is", text)
    return _when_nothing_holds(search, flaw, recommended)


def _when_unharmed(search: Search, screens: bool) -> Verdict:
    if not search.was_attacked:
        text = "Audit with more rounds, or give byzantine as a number."
        return Verdict("inconclusive", "The strategy never sampled an attacker", text)
    if doubt := _when_no_loss_shows(search):
        return doubt
    text = "It needs no other rule." if screens else _UNSCREENED
    headline = "Your app withstood every attack that was tried"
    return Verdict("no-defence-needed", headline, text + _caveat(search, search.unchanged))


def _when_no_loss_shows(search: Search) -> Verdict | None:
    if search.shows_losses:
        return None
    headline, more = "The app hardly learns", "more rounds, or with another metric"
    if search.gain > search.tolerance - (search.noise or 0):
        headline, more = "The app's score is too noisy", "more rounds, or with more test data"
    untrained = score_text(search.metric, search.clean.untrained)
    text = f"The untrained model scores {untrained}, so undoing the training would not show."
    return Verdict("inconclusive", headline, f"{text} Audit with {more}.")


def _when_nothing_holds(search: Search, flaw: str, recommended: Row | None) -> Verdict:
    text = "No defence did better than the app as it is."
    if recommended:
        text = f"{recommended.defence.name} limits the damage, but does not prevent it."
        if recommended.clean and recommended.clean.score < search.baseline - search.tolerance:
            score = score_text(search.metric, recommended.clean.score)
            text += f" Even with no attack, it scores only {score}."
    others = search.rows[1:]
    if barred := [row.defence.name for row in others if row.lost_rows and search.withstands(row)]:
        text += (
            " Some rules are not recommended whatever they score, since rows that only a few "
            f"clients train never learn under them: {', '.join(barred)}."
        )
    if open := [row.defence.name for row in others if search.may_hold(row)]:
        text += f" The trainings ran out before these were ruled out: {', '.join(open)}."
        headline = f"{flaw}, and no defence was found to hold"
        return Verdict("inconclusive", headline, f"{text} {_LOOK_FURTHER}", recommended)
    if obstacles := [row.obstacle for row in others if row.obstacle]:
        headline = f"{flaw}, and {len(obstacles)} of the defences could not be run"
        return Verdict("inconclusive", headline, f"{text} {obstacles[0]}", recommended)
    return Verdict("no-defence-holds", f"{flaw}, and no defence fully holds", text, recommended)


def _caveat(search: Search, row: Row) -> str:
    if LABEL_FLIP in search.skipped:
        return " Attacks on the training data were not tested."
    is_tested = BACKDOOR not in search.skipped and row.backdoor and row.backdoor.tested
    return "" if is_tested else " Backdoors were not tested."
