"""The docs' shell examples run, and the tutorial prints what it shows."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from doc_pages import PAGES, TUTORIAL, blocks
from repository import ROOT

NUMBER = r"\d+(?:\.\d+)?"


@pytest.mark.parametrize("code", blocks("sh"))
def test_shell_examples_run(code):
    Path("strategies").symlink_to(ROOT / "strategies")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["bash", "-ec", code], check=True, env=os.environ | {"PATH": path})


def test_the_tutorial_prints_what_it_shows_and_makes_its_pictures(tmp_path):
    script = runpy.run_path(ROOT / "scripts/docs_pictures.py")
    outputs = script["follow_tutorial"](tmp_path)
    assert len(outputs) == TUTORIAL.read_text().count("```text")
    for shown, printed in outputs:
        real = dict(map(words_and_numbers, printed.splitlines()))
        for words, numbers in map(words_and_numbers, shown.splitlines()):
            # Another processor rounds differently.
            assert real.get(words) == pytest.approx(numbers, rel=0.05), printed

    script["save_pictures"](tmp_path, tmp_path / "images")
    made = {picture.name for picture in (tmp_path / "images").iterdir()}
    used = {name for page in PAGES for name in re.findall(r"images/(\S+\.png)", page.read_text())}
    assert made | {script["AUDIT"], script["WATCH"]} == used  # these two are too slow to repeat


def words_and_numbers(line):
    return re.sub(NUMBER, "#", line), [float(number) for number in re.findall(NUMBER, line)]
