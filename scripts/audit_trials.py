"""Hold the default audit against `--thorough`, on unlike apps. It takes about an hour of one core.

Usage: python scripts/audit_trials.py DIR [APP ...]
"""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMMAND = Path(sys.executable).with_name("bridge-flower")
APPS = {
    "shards": ["scripts/audit_apps/shards"],
    "clinics": ["scripts/audit_apps/clinics", "metric=-loss"],
    "median": ["scripts/audit_apps/median"],
    "skewed": ["scripts/audit_apps/skewed"],
    "sklearn-app": ["strategies/sklearn-app"],
    "pytorch-app": ["strategies/pytorch-app"],
}


def audit(name: str, out: Path, *flags: str) -> dict:
    """The two audits have a folder each, or a repeated default one would know the other's runs."""
    app, *keys = APPS[name]
    command = [COMMAND, "audit", ROOT / app, *keys, *flags, "--out", out]
    subprocess.run(command, check=True, capture_output=True)
    return json.loads((out / "audit.json").read_text())


def advised(found: dict, by: dict) -> str:
    """Return what one audit advises, and the worst case that another found for that."""
    advice = found["recommendation"]
    name = advice["defence"] if advice else found["defences"][0]["name"]
    worst = next(each["worst"] for each in by["defences"] if each["name"] == name)
    return f"{name} {'≤' * worst['upper_bound']}{worst['score']:.3f}"


def main() -> None:
    folder, *names = sys.argv[1:]
    for name in names or APPS:
        quick = audit(name, Path(folder, name, "quick"))
        thorough = audit(name, Path(folder, name, "thorough"), "--thorough")
        print(f"{name}: baseline {quick['baseline']:.3f}, noise {quick['noise']:.3f}")
        for label, found in (("default", quick), ("thorough", thorough)):
            kind, trainings = found["verdict"]["kind"], found["trainings"]
            print(f"  {label}: {trainings} trainings, {kind}, {advised(found, found)}")
        print(f"  the default's advice, as searched: {advised(quick, thorough)}", flush=True)


if __name__ == "__main__":
    main()
