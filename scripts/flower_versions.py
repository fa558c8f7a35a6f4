"""Run the tests of the drop-ins, users' apps and the bundled app on other versions of Flower.

Each version is installed without its dependencies into a folder of its own, and is put ahead of
the environment's own on the path. No test that starts a Flower process is run.
Usage: flower_versions.py [--folder DIR] [VERSION | nightly ...]
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
VERSIONS = [f"1.{minor}.0" for minor in range(34, 42)]
TESTS = [
    "decentralised",
    "flower_internals",
    "flower_version",
    "graph_strategies",
    "legacy",
    "own_app",
    "placement",
    "privacy",
    "protocol",
    "publishing",
    "real_models",
    "screened",
    "screened_fedavg",
    "should_stop",
    "weights",
]
# That leaves out the trial of every rule on every bad reply. The rules do not depend on Flower.
SELECTION = ["-m", "not flower and not slow", "-k", "not eleven"]


def passes(version, folder):
    target = folder.absolute() / f"flwr-{version}"
    if (nightly := version == "nightly") or not target.exists():
        package = "flwr-nightly" if nightly else f"flwr=={version}"
        install = ["install", "--quiet", "--no-deps", "--upgrade", "--target", target, package]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(target), str(ROOT)])}
    options = {"cwd": ROOT, "env": environment}
    check = f"import flwr; assert flwr.__file__.startswith({str(target)!r}), flwr.__file__"
    subprocess.run([sys.executable, "-c", check], check=True, **options)
    print(f"Flower {version}", flush=True)
    files = [next(ROOT.glob(f"tests/**/test_{name}.py")) for name in TESTS]
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", *SELECTION, *files]
    return subprocess.run(pytest, **options).returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", default=VERSIONS)
    parser.add_argument("--folder", type=Path, default=ROOT / "build")
    arguments = parser.parse_args()
    failed = [version for version in arguments.versions if not passes(version, arguments.folder)]
    sys.exit(f"Failed on {', '.join(failed)}." if failed else 0)
