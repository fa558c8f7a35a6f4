"""The docs' examples run, their links lead somewhere, and what is generated is up to date."""

import re
import runpy
from pathlib import Path

import pytest
from doc_pages import PAGES, blocks
from repository import ROOT

from bridge_flower import simulate
from bridge_flower.algorithms.catalogue import ALGORITHMS
from bridge_flower.attacks import ATTACKS
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.config.reading import read_keys
from bridge_flower.runtime.planning.make import plan_without_data

OWN = {"my_attack": "attack", "Winsorised": "algorithm", "Choosy": "algorithm"}


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code):
    names = {"__name__": __name__}
    Path("strategies").symlink_to(ROOT / "strategies")
    exec(code, names)
    for name, key in OWN.items():
        if name in names:
            Path(f"docs_{key}.py").write_text(code)
            assert simulate(**{key: f"docs_{key}:{name}"}, rounds=5).summary["loss"] < 10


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
    page = (ROOT / "docs/methods.md").read_text()
    assert [name for name in ALGORITHMS if f"`{name}`" not in page] == []
