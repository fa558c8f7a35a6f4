"""An audit's page in a real browser, held against `audit.json`."""

import json
import re
import shutil
from datetime import date
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from sweeping import without_ray
from typer.testing import CliRunner
from users_apps import HOOK, changed

from bridge_flower.cli import app

WIDTH, HEIGHT = 1280, 720
PRINTED_WIDTH = 688
"""Of A4 within the page's margins, in pixels."""
OVERFLOWS = """[document.documentElement, ...document.querySelectorAll('.wide, pre')]
    .filter(each => each.scrollWidth > each.clientWidth).length"""


def shown(run):
    return "≤ " * run.get("upper_bound", False) + f"{run['score']:.1%}" if run else "–"


def first_lines(row):
    return [text.split("\n")[0] for text in row.locator("th, td").all_inner_texts()]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_page_shows_the_figures_of_the_json_file_and_fits_a_window_and_a_sheet(monkeypatch):
    without_ray(monkeypatch)
    arguments = ["audit", str(changed(client=HOOK)), "nodes=7", "rounds=3", "--out", "audit"]
    assert (done := CliRunner().invoke(app, arguments)).exit_code == 0, done.output
    found = json.loads(Path("audit/audit.json").read_text())
    alone, requests = Path(shutil.copy("audit/audit.html", "alone.html")).resolve().as_uri(), []

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"],
        )
        page = browser.new_page(offline=True, viewport={"width": WIDTH, "height": HEIGHT})
        page.on("request", lambda request: requests.append(request.url))
        page.goto(alone)
        assert requests == [alone]

        header = page.locator("header")
        box, text = header.bounding_box(), header.inner_text()
        assert (box["y"] + box["height"] <= HEIGHT, page.evaluate(OVERFLOWS)) == (True, 0)
        assert date.fromisoformat(found["date"]).year >= 2026
        for fact in (found["date"], "numpy-app 1.0.0", "14%, 1 of 7", found["share"]["text"]):
            assert fact in text
        assert re.findall(r"[^\n]+\?", text) == [q["question"] for q in found["questions"].values()]

        by_name = {defence["name"]: defence for defence in found["defences"]}
        answered = [found["defences"][0], by_name[found["recommendation"]["defence"]]]
        for place, defence in enumerate(answered):
            ruin, backdoor = (
                page.locator(f"#{name} .answer").nth(place).inner_text()
                for name in ("ruin", "backdoor")
            )
            figures = [defence["worst"]["score"], found["baseline"]]
            assert re.findall(r"[\d.]+%", ruin) == [f"{figure:.1%}" for figure in figures]
            figures = [defence["backdoor"][f"backdoor_{end}"] for end in ("success", "baseline")]
            assert re.findall(r"\d+%", backdoor) == [f"{figure:.0%}" for figure in figures]

        rows = page.locator("#defences tbody tr").all()
        for row, defence in zip(rows, found["defences"], strict=True):
            name, _, worst, _, _, backdoor, clean, *_ = first_lines(row)
            run = defence["backdoor"]
            assert (name, worst, clean) == (
                defence["name"],
                shown(defence["worst"]),
                shown(defence["clean"]),
            )
            assert backdoor == (f"≥ {run['backdoor_success']:.1%}" if run else "–")
        rows = page.locator("#attacks tbody tr").all()
        for row, name in zip(rows, found["attacks"], strict=True):
            runs = [defence["by_attack"][name] for defence in found["defences"] if defence["runs"]]
            assert first_lines(row) == [name, *map(shown, runs)]

        assert not page.locator("#signature").is_visible()
        page.emulate_media(media="print")
        page.set_viewport_size({"width": PRINTED_WIDTH, "height": HEIGHT})
        assert (page.locator("#signature").is_visible(), page.evaluate(OVERFLOWS)) == (True, 0)
        assert len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 3
