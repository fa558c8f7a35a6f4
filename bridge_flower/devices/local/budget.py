"""Where a device keeps its ledger: with its samples, by their path, and beside its runs' folders.

Any of the copies may be wiped or left behind, as a container's home is, and the others still count.
"""

import glob
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from bridge_flower.common import ConfigError, os_errors
from bridge_flower.common.durable import make_folder, state_home
from bridge_flower.data.datasets import DATASETS
from bridge_flower.devices.local.folder import DeviceFolder
from bridge_flower.privacy.accounting import PRIVACY
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.folder import exclusively
from bridge_flower.tasks.kinds.samples import SampleTask
from bridge_flower.tasks.private import sampling_rate

LEDGER = "ledger"
"""The entry of a summary that lists the copies from which its steps were paid."""


def ledger_files(plan: Plan, out: Path, holder: object) -> list[Path]:
    """Return the places of a node's ledger. The last is in `out`."""
    config, node, files = plan.config, _suffix(holder), []
    if isinstance(plan.task, SampleTask):
        if plan.task.has_public_data:  # a trial on it must not spend the budget of real samples
            return [out.absolute() / f"privacy-public{node}.json"]
        share, sources = "" if plan.own_data else node, [config.task]  # which may bring the samples
        if plan.own_data or config.dataset not in DATASETS:
            given = os.path.abspath(plan.own_data or config.dataset)  # noqa: PTH100 (it keeps links)
            data = Path(plan.own_data or config.dataset).resolve()
            sources = [given, str(data)]  # a link may lead to another file tomorrow
            folder, name = (data, "all") if data.is_dir() else (data.parent, data.name)
            files.append(folder / ".privacy" / f"{name}{share}.json")
        for source in dict.fromkeys(sources):
            label = hashlib.sha256(os.fsencode(source)).hexdigest()[:16]
            files.append(state_home() / "privacy" / f"{label}{share}.json")
    return [*files, out.absolute() / f"privacy{node}.json"]


@contextmanager
def keeping_budget(plan: Plan, files: list[Path]) -> Iterator[None]:
    """Open the plan's ledger. A node that has one, or has lost it, may not train without it."""
    [node], shown = plan.nodes, _steps_shown(plan, files[-1])
    found = [file for file in files if os.path.exists(file)]  # noqa: PTH110 (it may be closed to us)
    if not plan.ledger:
        if found or shown:
            mend = "".join(f"delete {file}, and " for file in found if file != files[-1])
            raise ConfigError(
                "This node's samples have a privacy budget, and the run has no epsilon. Set it "
                f"again or, to give up their privacy, {mend}choose another out."
            )
        yield
        return
    assert isinstance(plan.task, SampleTask)
    with ExitStack() as locks:
        kept = [file for file in files[:-1] if _can_write(file)]
        if files[:-1] and not kept:
            raise ConfigError(
                f"Cannot write the privacy ledger {files[-2]}. Point XDG_STATE_HOME at a folder "
                "that you can write to, and that lasts."
            )
        for file in (kept := [*kept, files[-1]]):
            with os_errors(f"Cannot write in {file.parent}, which has the privacy ledger"):
                lock = file.with_suffix(".lock").open("ab")
            locks.enter_context(
                exclusively(lock, f"Another process is spending the budget in {file}.")
            )
        rate = sampling_rate(plan.task.trainer, node)
        with plan.ledger.opened(kept, rate, shown, [file for file in found if file not in kept]):
            yield


def _can_write(file: Path) -> bool:
    with suppress(OSError):
        if file.is_absolute():  # which it is not for a user with no home
            make_folder(file.parent)
    return file.is_absolute() and os.access(file.parent, os.W_OK)


def _steps_shown(plan: Plan, path: Path) -> int | None:
    """Return the most steps that any of the node's summaries has paid from this ledger."""
    runs = path.parent.glob(f"*{glob.escape(_suffix(plan.topology.names[plan.nodes[0]]))}/")
    summaries = (DeviceFolder(run).summary() for run in runs)
    ours = (s for s in summaries if LEDGER in s and Path(s[LEDGER][-1]).name == path.name)
    return max((summary[PRIVACY]["steps"] for summary in ours), default=None)


def _suffix(name: object) -> str:
    return f"-node-{quote(str(name), safe='')}"
