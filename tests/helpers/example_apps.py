"""The apps under `strategies/`, changed by the diffs that docs/drop-in.md shows."""

import re
import shutil
from pathlib import Path

from repository import ROOT

ATTACK, KEEP_SERVER, DROP_SERVER = re.findall(
    r"```diff\n(.*?)```", (ROOT / "docs/drop-in.md").read_text(), re.DOTALL
)[:3]


def changed_app(name, *diffs):
    """Copy an app and apply diffs to it. A second list of mods is joined to the first."""
    app = Path(f"app{len(list(Path().iterdir()))}").absolute()
    shutil.copytree(ROOT / f"strategies/{name}-app", app)
    for file, changes in re.findall(r"--- (.*)\n((?:(?!---).*\n)+)", "".join(diffs)):
        path = app / f"digits_{name}" / file
        text = path.read_text()
        for old, added in re.findall(r"^-(.*\n)((?:\+.*\n)+)", changes, re.MULTILINE):
            new = re.sub(r"^\+", "", added, flags=re.MULTILINE)
            if mods := re.search(r"app = ClientApp\(mods=\[(.*)\]\)\n", text):
                old, new = mods[0], new.replace("mods=[", f"mods=[{mods[1]}, ")
            assert text.count(old) == 1
            text = text.replace(old, new)
        path.write_text(text)
    return app


def printed_accuracy(output):
    return float(re.search(r"Test accuracy: ([\d.]+)%", output)[1])
