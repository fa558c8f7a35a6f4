"""Which method of a sweep did best, in words."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from bridge_flower.lab.report.entry import Entry
from bridge_flower.lab.report.matrix import Matrix
from bridge_flower.lab.report.panels import NO_ATTACK, NO_FAULTS
from bridge_flower.lab.table import NONE
from bridge_flower.runtime.results.backdoor.figures import NOT_TESTED


def leaders(entries: Mapping[str, Entry]) -> list[str]:
    """Return the methods with the highest figure. One that lacks a run cannot be among them."""
    final = {label: entry.value for label, entry in entries.items() if entry.is_final}
    top = max(final.values(), default=-math.inf)
    return [label for label, value in final.items() if value == top > -math.inf]


def findings(matrices: Sequence[Matrix]) -> list[str]:
    """Return a sentence or two for each setting that compares methods, after a tally of them."""
    compared = [matrix for matrix in matrices if len(matrix.methods) > 1]
    found = [f"With {m.setting}: " * bool(m.setting) + _finding(m) for m in compared]
    if len(compared) < 2:
        return found
    wins = Counter(label for matrix in compared for label in leaders(_worst_cases(matrix)))
    tally = ", ".join(f"{label} in {count}" for label, count in wins.most_common())
    return [f"Of the {len(compared)} settings, the best method was {tally}."] * bool(wins) + found


def _worst_cases(matrix: Matrix) -> dict[str, Entry]:
    return {label: entries[-1] for label, entries in matrix.methods.items()}


def _finding(matrix: Matrix) -> str:
    entries = _worst_cases(matrix)
    if not (best := leaders(entries)):
        return "No method has a result for every run, so none can be called the best."
    top, unit = entries[best[0]], "%" * matrix.metric.is_share
    text = f"{' and '.join(best)} did {'equally well' if len(best) > 1 else 'best'}, "
    text += f"with {matrix.metric.name} {top.full}{unit}{_circumstances(matrix, best)}."
    if behind := [label for label in entries if entries[label].is_final and label not in best]:
        second = entries[behind[0]]
        text += f" Next is {behind[0]}, with {second.full}{unit}."
        if top.value - second.value < max(top.deviation, second.deviation):
            text += " The gap is smaller than the variation over the seeds."
    text += "".join(_backdoor(matrix, label) for label in dict.fromkeys([*best, *_safest(matrix)]))
    if lacking := [label for label, entry in entries.items() if not entry.is_final]:
        text += (
            f" Left out, for runs that are missing, failed or are unfinished: {', '.join(lacking)}."
        )
    return text


def _safest(matrix: Matrix) -> list[str]:
    """A backdoor leaves the accuracy alone, so the most accurate method may well let it in."""
    found = {label: worst.backdoor for label, worst in matrix.worst_cases.items()}
    known = [label for label in found if found[label].is_known]
    return sorted(known, key=lambda label: found[label].excess.value)[:1]


def _backdoor(matrix: Matrix, label: str) -> str:
    found = matrix.worst_cases[label].backdoor
    if not found.is_known:
        return f" A backdoor was not tested against {label}." * (found.success.full == NOT_TESTED)
    baseline = found.baseline.full
    beside = "no baseline" if baseline == NONE else f"a baseline of {baseline}%"
    return f" A backdoor's success against {label} is {found.success.full}%, with {beside}."


def _circumstances(matrix: Matrix, best: Sequence[str]) -> str:
    attacks = [attack for attack in matrix.attacks if attack not in (NO_ATTACK, NO_FAULTS)]
    if not attacks:
        return " when nobody attacks"
    if len(matrix.attacks) == 1:
        text = f" under {attacks[0]}"
    else:
        text = f" under {'their' if len(best) > 1 else 'its'} worst attack"
    return text + ", at scales that were not searched" * matrix.fixed_scales
