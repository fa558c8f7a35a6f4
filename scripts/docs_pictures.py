"""Remake the pictures in docs/images/, from the tutorial, a live federation and an audit.

    python scripts/docs_pictures.py

The audit takes several minutes, and the pictures of pages need `chromium` on PATH.
tests/test_docs.py follows the tutorial with the same functions.
"""

import csv
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from matplotlib.figure import Figure
from PIL import Image
from playwright.sync_api import sync_playwright

DOCS = Path(__file__).parent.parent / "docs"
INTERPRETERS = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}

COMMAND = Path(sys.executable).with_name("bridge-flower")

SCREENING, AUDIT, WATCH = "screening.png", "audit.png", "watch.png"
PICTURES = {
    SCREENING: (SCREENING, 700),
    "tutorial-attacked.png": ("runs/attacked/curves.png", 1100),
    "tutorial-defended.png": ("runs/defended/curves.png", 1100),
    "tutorial-accuracy.png": ("runs/compare/report/figures/accuracy-by-round.png", 900),
    "tutorial-heat-map.png": ("runs/compare/report/figures/heat-map-2.png", 520),
}
"""For each picture, its source in the tutorial's folder and its width in pixels."""


def follow_tutorial(folder: Path) -> list[tuple[str, str]]:
    """Run the examples in order. Pair each output that the page shows with the real one."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    page = (DOCS / "tutorial.md").read_text()
    outputs, printed = [], ""
    for language, block in re.findall(r"```(\w*)\n(.*?)```", page, re.S):
        if language in INTERPRETERS:
            command = [*INTERPRETERS[language], block]
            printed = subprocess.check_output(
                command, cwd=folder, env=os.environ | {"PATH": path}, text=True
            )
        elif language == "text":
            outputs.append((block, printed))
    return outputs


def accuracy_by_round(run: Path) -> tuple[list[int], list[float]]:
    rows = list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))
    return [int(row["round"]) for row in rows], [100 * float(row["accuracy"]) for row in rows]


def draw_screening(folder: Path) -> None:
    """Draw the README's plot: the same attack with and without screening."""
    figure = Figure(figsize=(7, 2.5), layout="constrained")
    axes = figure.subplots()
    for run, label, colour in (
        ("defended", "With screening\n(bridge-t)", "#332288"),
        ("attacked", "Without screening\n(dgd)", "#B8405A"),
    ):
        rounds, accuracy = accuracy_by_round(folder / "runs" / run)
        axes.plot(rounds, accuracy, color=colour, linewidth=2.2)
        axes.text(rounds[-1] + 2, accuracy[-1], label, color=colour, verticalalignment="center")
    axes.set_title("The same attack: 3 of 30 nodes send noise", loc="left")
    axes.set(xlabel="Round", ylabel="Test accuracy (%)", xlim=(0, rounds[-1]), ylim=(0, 100))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(folder / SCREENING, dpi=200)


def save_pictures(folder: Path, target: Path) -> None:
    """Save the pictures of a finished tutorial."""
    draw_screening(folder)
    target.mkdir(exist_ok=True)
    for name, (source, width) in PICTURES.items():
        save_small(folder / source, target / name, width)


def save_small(source: Path, target: Path, width: int) -> None:
    """Scale a picture down, and give it a palette."""
    with Image.open(source) as original:
        picture = original.convert("RGB")
    picture.thumbnail((width, picture.height), Image.Resampling.LANCZOS)
    picture.quantize(method=Image.Quantize.MAXCOVERAGE).save(target, optimize=True)


def save_page(address: str, last: str, width: int, target: Path) -> None:
    """Save a picture of a page, down to the end of the element that `last` selects."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"],
        )
        size = {"width": width, "height": 1200}
        page = browser.new_page(viewport=size, device_scale_factor=2)
        page.goto(address)
        page.locator(last).wait_for()
        box = page.locator(last).bounding_box()
        size["height"] = box["y"] + box["height"] + 4
        page.screenshot(path=target, clip={"x": 0, "y": 0, **size})
    save_small(target, target, 1200)


def save_audit(folder: Path, target: Path) -> None:
    app = DOCS.parent / "strategies/pytorch-app"
    subprocess.run([COMMAND, "audit", app, "--out", folder / "audit"], check=True)
    save_page((folder / "audit/audit.html").as_uri(), "#defences table", 1200, target / AUDIT)


def save_watch(folder: Path, target: Path) -> None:
    """Watch seven peers, of which one lies and one is switched off. Print their status too."""
    names = ["ann", "bob", "cy", "di", "eve", "flo", "gus"]
    (folder / "federation.toml").write_text(
        'run = "clinics"\nalgorithm = "bridge-t"\ntopology = "complete"\nb = 1\n'
        'byzantine = "eve"\ndetect = "rank"\n'
        'rounds = "unlimited"\nround-interval = 0.5\neval-every = 1\n[addresses]\n'
        + "".join(f'{name} = "127.0.0.1:{7100 + at}"\n' for at, name in enumerate(names))
    )
    subprocess.run([COMMAND, "certs", "certs", *names], cwd=folder, check=True)
    with ExitStack() as stack:

        def start(verb: str, *flags: str) -> subprocess.Popen[bytes]:
            process = subprocess.Popen([COMMAND, verb, "federation.toml", *flags], cwd=folder)
            stack.callback(stack.enter_context(process).kill)
            return process

        start("watch", "--interval", "1")
        peers = [start("peer", "--certs", f"certs/node-{name}") for name in names]
        while not any(len(f.read_text().split()) > 100 for f in folder.glob("runs/clinics*/*.csv")):
            time.sleep(1)
        peers[-1].kill()
        time.sleep(20)
        start("status").wait()
        save_page("http://127.0.0.1:8765/", "#graph-card", 1100, target / WATCH)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        follow_tutorial(Path(scratch))
        save_pictures(Path(scratch), DOCS / "images")
        save_watch(Path(scratch), DOCS / "images")
        save_audit(Path(scratch), DOCS / "images")
