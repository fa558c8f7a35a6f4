"""Where a device keeps its ledger: beside its runs' folders, under the node's name alone."""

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


@contextmanager
def keeping_budget(plan: Plan, out: Path) -> Iterator[None]:
    """Open the plan's ledger. A node that has one may not train without it."""
    [node] = plan.nodes
    suffix = f"-node-{quote(str(plan.topology.names[node]), safe='')}"
    path = out / f"privacy{suffix}.json"
    if not plan.ledger:
        if any(map(Path.exists, ledger_files(path))):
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
        summaries = [DeviceFolder(run).summary() for run in out.glob(f"*{glob.escape(suffix)}/")]
        shown = max((each[PRIVACY]["steps"] for each in summaries if PRIVACY in each), default=None)
        with plan.ledger.opened(path, sampling_rate(plan.task.trainer, node), shown):
            yield
