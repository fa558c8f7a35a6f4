"""Ordinary Flower apps, and copies of them with a few lines changed."""

import shutil
from pathlib import Path

APPS = Path(__file__).parent / "apps"
NUMPY, LEGACY, ADAM = (APPS / f"{name}-app" for name in ("numpy", "legacy", "adam"))
PYTORCH, SKLEARN = (APPS.parent.parent / f"strategies/{n}-app" for n in ("pytorch", "sklearn"))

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
