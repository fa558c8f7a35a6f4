"""Ordinary Flower apps, and copies of them with a few lines changed."""

import shutil
import warnings
from pathlib import Path

from repository import ROOT, TESTS

from bridge_flower import simulate

APPS = TESTS / "apps"
NUMPY, LEGACY, ADAM = (APPS / f"{name}-app" for name in ("numpy", "legacy", "adam"))
PYTORCH, SKLEARN = (ROOT / f"strategies/{n}-app" for n in ("pytorch", "sklearn"))

HOOK = {
    "from softmax.task": "from bridge_flower import poisoned\nfrom softmax.task",
    "    return x, y\n": "    return poisoned(x, y, classes=4)\n",
}


def changed(app=NUMPY, *, client=None, server=None, name="changed"):
    """Copy an app, and replace pieces of text in its client_app.py and server_app.py."""
    copy = Path(shutil.copytree(app, name, dirs_exist_ok=True)).absolute()
    for file, changes in (("client_app.py", client), ("server_app.py", server)):
        [path] = copy.glob(f"*/{file}")
        text = path.read_text()
        for old, new in (changes or {}).items():
            assert old in text, old
            text = text.replace(old, new)
        path.write_text(text)
    return copy


CLEAN = {"byzantine": 0, "attack": "none"}
FEDAVG = CLEAN | {"topology": "server", "algorithm": "dgd"}
DEFENDED = {"nodes": 7, "algorithm": "bridge-t", "b": 1, "byzantine": 1, "attack": "gaussian"}


def run(app=NUMPY, **keys):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return simulate(**{"app": app, "topology": "complete"} | DEFENDED | keys)
