"""What an audit shows in the terminal."""

import math
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bridge_flower.cli.terminal import counted_lines, print_fields
from bridge_flower.lab.audit.document import Document
from bridge_flower.lab.audit.driver import Audit, Watch
from bridge_flower.lab.audit.page import JSON, PAGE, Scores, instruction
from bridge_flower.lab.audit.race import MOST_TRAININGS
from bridge_flower.lab.audit.subject import KEYS, Subject
from bridge_flower.lab.audit.thorough import typical_runs
from bridge_flower.lab.audit.trials import ABSENT, CLEAN, Outcome, Trial
from bridge_flower.lab.audit.verdict import rows_text, score_text
from bridge_flower.lab.sweep.cells import written
from bridge_flower.lab.sweep.hardware import default_jobs
from bridge_flower.lab.text import duration

_START_UP_SECONDS = 20
"""For each worker to start, and to import the app."""
_HARMLESS = {"none": "no attack", ABSENT: "the honest clients alone"}


def introduce(subject: Subject) -> None:
    keys = {key: value for key, value in (subject.keys | subject.goal).items() if key in KEYS}
    print(f"Auditing {subject.task.project.name} with {written(keys)}", flush=True)


@contextmanager
def progress(
    audit: Audit,
    round_seconds: float,
    run_seconds: float,
    jobs: int | None,
    address: str | None,
    budget: float | None,
) -> Iterator[Watch]:
    """Say how long the audit will take, and yield a watcher that prints a line for each run."""
    subject, search, request = audit.subject, audit.search(), audit.request
    done, rows = search.trainings if search else 0, 1 + len(subject.defences)
    whole = typical_runs(rows) if request.thorough else MOST_TRAININGS
    left = max(len(audit.wanted()), whole - done)
    at_once = jobs or default_jobs([audit.cell(CLEAN)])
    seconds = _START_UP_SECONDS + math.ceil(left / at_once) * run_seconds
    lines = [
        f"A round takes {round_seconds:.2g} s. "
        + f"{'About' if request.thorough else 'At most'} {left} trainings are needed"
        + f", after the {done} that are finished" * bool(done)
        + f". That will take about {duration(seconds)}, {at_once} at a time."
    ]
    if address and not jobs:
        lines.append("It is faster if the cluster has more cores.")
    if request.threshold is not None and not request.thorough:
        lines.append("To pass --fail-under, the app as it is needs about 130 more.")
    if budget and 60 * budget < seconds:
        lines.append("The budget may end first, and the advice is then provisional.")
    print(*lines, flush=True)

    with counted_lines(0, None) as show:

        def watch(trial: Trial, outcome: Outcome) -> None:
            attack = _HARMLESS.get(trial.attack, trial.attack)
            scale = f" at scale {trial.scale:g}" if trial.scale else ""
            scale += f", byzantine={trial.attackers}" * bool(trial.attackers)
            scale += ", at another seed" * bool(trial.repeat)
            score = score_text(subject.plan.metric, outcome.score)
            found = "not tested" if outcome.refusal else f"{score} {outcome.error}".strip()
            found += f", backdoor {outcome.backdoor.describe()}" if outcome.backdoor else ""
            show(f"{trial.defence.name}; {attack}{scale}: {found}")

        yield watch


def summarise(document: Document, folder: Path) -> None:
    scores, verdict, defences = Scores(document), document["verdict"], document["defences"]
    has_backdoor = not document["backdoor_untested"]
    heads = f"{'No attack':>10}{'Worst case':>12}{'Backdoor':>12}"
    print(f"\n{'':<32}{heads}" + f"{'Baseline':>10}" * has_backdoor)
    for defence in defences:
        figures = f"{scores.of(defence['clean']):>10}{scores.of(defence['worst']):>12}"
        figures += f"{scores.backdoor(defence):>12}"
        figures += f"{scores.baseline(defence):>10}" * has_backdoor
        print(f"{defence['name']:<32}{figures}  {scores.result(defence)}")
    if any(defence["worst"] and defence["worst"]["upper_bound"] for defence in defences):
        print("≤ marks an upper bound: an attack or a scale that was not tried may do worse.")
    for defence in defences:
        if lost := defence["lost_rows"]:
            print(f"{defence['name']} never learns {rows_text(lost)}, which few clients train.")
    text = textwrap.fill(f"{verdict['text']} {document['share']['text']}", 100)
    print(f"\n{verdict['headline']}.\n{text}\n")
    for each in document["questions"].values():
        print(each["question"])
        for label, key in (("As it is", "as_it_is"), ("Advised", "with_advice")):
            if answer := each[key]:
                _print_wrapped(
                    label * bool(each["as_it_is"]), f"{answer['short']}. {answer['text']}"
                )
    print()
    if advice := document["recommendation"]:
        edit = advice["edit"]
        print(textwrap.fill(instruction(edit), 100, break_on_hyphens=False))
        for mark, part in (("−", "remove"), ("+", "add"), (" ", "following")):
            for line in edit[part]:
                print(mark, line)
        print()
    if trusted := document["trusted"]["text"]:
        _print_wrapped("Trusted", f"The page shows how to give the server clean samples. {trusted}")
    _print_wrapped("Not tested", "; ".join(gap["topic"] for gap in document["not_tested"]))
    for warning in document["warnings"]:
        print_fields({"Warning": warning})
    print_fields({"Page": folder / PAGE, "JSON": folder / JSON})


def _print_wrapped(label: str, text: str) -> None:
    print(textwrap.fill(text, 100, initial_indent=f"{label:<11}", subsequent_indent=" " * 11))
