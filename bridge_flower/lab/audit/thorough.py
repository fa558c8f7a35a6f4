"""The whole search: every attack on every defence, and its worst scale where that counts."""

from itertools import zip_longest

from bridge_flower.lab.audit.standings import Row, Standings, Steps
from bridge_flower.lab.audit.trials import ATTACKS, Attack, Outcome, Trial
from bridge_flower.runtime.search.ladder import scale_steps

TYPICAL_SEARCH = 8
"""Runs for one attack."""
_FURTHER = 4
"""The factor by which a scale grows past the end of its search."""


def search_all(standings: Standings) -> Steps:
    """Search the app as it is, the first defence that still holds, and any that looks better."""
    rows = standings.rows
    yield [Trial(row.defence) for row in rows]
    searches = {row.defence: search_row(standings, row) for row in rows if not row.obstacle}
    yield [trial for search in searches.values() for trial in next(search)]
    yield from searches[standings.unchanged.defence]
    for row in rows:
        while row.defence in searches and standings.may_hold(row) and not row.complete:
            yield next(searches[row.defence], [])
        if standings.may_hold(row):
            break
    while (best := standings.best(rows)) and not best.complete:
        yield next(searches[best.defence], [])


def search_row(standings: Standings, row: Row) -> Steps:
    """Each attack is tried once before any is tried again, so that a weakness shows early."""
    by_attack = [
        [Trial(row.defence, attack.name, scale) for scale in attack.scales]
        or [Trial(row.defence, attack.name)]
        for attack in standings.attacks
    ]
    yield [trial for trials in zip_longest(*by_attack) for trial in trials if trial]
    attacks = [attack for attack in standings.attacks if attack.name not in row.refused]
    for steps in zip_longest(*(_scales(standings, row, each) for each in attacks), fillvalue=[]):
        yield [trial for step in steps for trial in step]
    row.complete = True


def typical_runs(rows: int) -> int:
    """Return about how many runs it needs: one defence and the app are searched in full."""
    attacks = ATTACKS.values()
    first = 1 + sum(len(attack.scales) or 1 for attack in attacks)
    whole = 1 + sum(TYPICAL_SEARCH if attack.scales else 1 for attack in attacks)
    return (rows - 2) * first + 2 * whole


def _scales(standings: Standings, row: Row, attack: Attack) -> Steps:
    """Search for the scale of the lowest score, and for a backdoor that of most success too."""

    def trial(scale: float) -> Trial:
        return Trial(row.defence, attack.name, scale)

    def outcome(scale: float) -> Outcome:
        return standings.outcomes[trial(scale)]

    if attack.has_goal:
        for step in scale_steps(attack.name, lambda scale: outcome(scale).success or 0, 1):
            yield list(map(trial, step))
    for step in scale_steps(attack.name, lambda scale: -outcome(scale).score, -standings.floor):
        yield list(map(trial, step))
    # Follow a score that still falls, until all training is undone.
    ruined = min(standings.clean.untrained, standings.baseline - standings.tolerance)
    while (worst := row.worst(attack.name)) and standings.still_falls(row, worst):
        further = trial(_FURTHER * (worst.scale or 0))
        if row.outcomes[worst].score < ruined or further in standings.outcomes:
            break
        yield [further]
    row.searched.add(attack.name)
