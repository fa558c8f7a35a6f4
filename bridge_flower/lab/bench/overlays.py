"""A round on real SuperNodes, directly and through the relay."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

from bridge_flower.devices.trust.authority import write_federation
from bridge_flower.flower.bundled.launcher import flwr_run
from bridge_flower.flower.bundled.pyproject import pyproject_text
from bridge_flower.flower.direct_setup import free_addresses
from bridge_flower.lab.bench.timing import Contests, Cost
from bridge_flower.runtime.config.keys import DEMO, make_config
from bridge_flower.runtime.results.folder import RunFolder

NODES = 7
_DIRECT_ROUNDS, _RELAYED_ROUNDS = 500, 3


def bench_overlays() -> Contests:
    """Yield the time of a round of the digits task, on SuperNodes that are started for it."""
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        list(write_federation(home / "certs", [str(node) for node in range(NODES)], [], days=1))
        _run(home, "direct", rounds=_DIRECT_ROUNDS, certs=home / "certs/watcher")
        # The devices' own clocks start once they have all joined.
        direct = [RunFolder(folder).summary()["seconds"] for folder in home.glob("devices/*")]
        relayed = _run(home, "relay", rounds=_RELAYED_ROUNDS)["seconds"]
    yield (
        "A round",
        {
            "direct": Cost(statistics.median(direct) / _DIRECT_ROUNDS),
            "relay": Cost(relayed / (_RELAYED_ROUNDS + 1)),  # one more fetches the first vectors
        },
    )


def _run(home: Path, overlay: str, **keys: Any) -> dict[str, Any]:
    shared = {"nodes": NODES, "topology": "complete", "b": 1, "byzantine": 1, "overlay": overlay}
    config = make_config(DEMO, shared, keys, {"out": home / overlay})
    (home / "app").mkdir(exist_ok=True)
    (home / "app/pyproject.toml").write_text(pyproject_text(config), encoding="utf-8")
    node_configs = [
        f"partition-id={n} address='{at}' certs='{home}/certs/node-{n}' out='{home}/devices'"
        for n, at in enumerate(free_addresses(NODES))
    ]
    with (home / "log").open("wb") as log, flwr_run([f"{home}/app"], log, node_configs) as flower:
        flower.wait()
    summary = RunFolder(home / overlay).summary()
    if summary.get("status") != "completed":
        raise RuntimeError(f"The {overlay} run failed:\n{(home / 'log').read_text()[-2000:]}")
    return summary
