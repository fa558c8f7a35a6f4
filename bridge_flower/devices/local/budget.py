"""Where a device keeps its ledger: beside its runs' folders, under its own name alone."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from bridge_flower.common import ConfigError, os_errors
from bridge_flower.devices.local.folder import DeviceFolder
from bridge_flower.privacy.accounting import PRIVACY
from bridge_flower.privacy.ledger import ledger_files
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.folder import exclusively
from bridge_flower.tasks.kinds.samples import SampleTask
from bridge_flower.tasks.private import sampling_rate

LEDGER = "ledger"
"""The entry of a summary that names the file from which its steps were paid."""


def ledger_path(out: Path, holder: object) -> Path:
    return out / f"privacy{_suffix(holder)}.json"


@contextmanager
def keeping_budget(plan: Plan, path: Path) -> Iterator[None]:
    """Open the plan's ledger. A node that has one, or has lost it, may not train without it."""
    [node], out = plan.nodes, path.parent
    if not plan.ledger:
        if any(map(Path.exists, ledger_files(path))) or _steps_shown(plan, path):
            raise ConfigError(
                f"This node has a privacy budget, in {path}, and the run has no epsilon. Set "
                "epsilon again or, to give up the privacy of its samples, choose another out."
            )
        yield
        return
    assert isinstance(plan.task, SampleTask)
    with os_errors(f"Cannot write in {out}", "Choose another out."):
        file = path.with_suffix(".lock").open("ab")
    with exclusively(file, f"Another process is spending the budget in {path}."):
        rate = sampling_rate(plan.task.trainer, node)
        with plan.ledger.opened(path, rate, _steps_shown(plan, path)):
            yield


def _steps_shown(plan: Plan, path: Path) -> int | None:
    """Return the most steps that any of the node's summaries has paid from this ledger."""
    runs = path.parent.glob(f"*{glob.escape(_suffix(plan.topology.names[plan.nodes[0]]))}/")
    summaries = (DeviceFolder(run).summary() for run in runs)
    return max((s[PRIVACY]["steps"] for s in summaries if s.get(LEDGER) == path.name), default=None)


def _suffix(name: object) -> str:
    return f"-node-{quote(str(name), safe='')}"
