"""The docs' examples run, their links lead somewhere, and what is generated is up to date."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from bridge_flower import simulate
from bridge_flower.algorithms.catalogue import ALGORITHMS
from bridge_flower.attacks import ATTACKS
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.config.reading import read_keys
from bridge_flower.runtime.planning.make import plan_without_data

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
NUMBER = r"\d+(?:\.\d+)?"
OWN = {"my_attack": "attack", "Winsorised": "algorithm", "Choosy": "algorithm"}


def blocks(language):
    """Return the examples that stand alone. The tutorial's build on each other."""
    return [
        pytest.param(code, id=f"{page.name}:{number}")
        for page in PAGES
        if page != TUTORIAL
        for number, code in enumerate(
            re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code):
    names = {"__name__": __name__}
    Path("strategies").symlink_to(ROOT / "strategies")
    exec(code, names)
    for name, key in OWN.items():
        if name in names:
            Path(f"docs_{key}.py").write_text(code)
            assert simulate(**{key: f"docs_{key}:{name}"}, rounds=5).summary["loss"] < 10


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_generated_files_are_up_to_date():
    for path, text in runpy.run_path(ROOT / "scripts/generate.py")["generated"]().items():
        assert path.read_text() == text, "Run `make generated`."


def test_each_algorithm_has_a_preset():
    presets = (ROOT / "strategies").glob("*.toml")
    named = {p.stem: plan_without_data(make_config(read_keys(p))).config.algorithm for p in presets}
    assert named == {name: name for name in ALGORITHMS}


def test_each_attack_is_described():
    page = (ROOT / "docs/attacks.md").read_text()
    assert [name for name in ATTACKS if f"`{name}`" not in page] == []


def test_each_method_is_described():
    pages = (ROOT / "docs/methods.md").read_text() + (ROOT / "docs/rules.md").read_text()
    assert [name for name in ALGORITHMS if f"`{name}`" not in pages] == []
