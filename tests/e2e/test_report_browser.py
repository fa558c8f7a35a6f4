"""A report's page in a real browser."""

import csv
import shutil
from pathlib import Path

import networkx as nx
import pytest
from playwright.sync_api import sync_playwright
from reports import (
    report_fixture,  # noqa: F401
)
from sweeping import swept

SCRIPT = "<script>alert(1)</script>"


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_page_opens_alone_in_a_browser_and_names_stay_text(report):
    names = [SCRIPT, "=1+1", "$x^$", "d", "e", "f", "g"]
    with Path("g.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("source", "target"), *nx.complete_graph(names).edges])
    folder = swept(
        f'title = "{SCRIPT}"\ntopology = "g.csv"\nbyzantine = "{SCRIPT},=1+1"\nrounds = 2\n'
        'algorithm = "bridge-t"\ndetect = "rank"\n[grid]\nattack = ["gaussian", "uniform"]'
    )
    assert report(folder).exit_code == 0
    alone = Path(shutil.copy(folder / "report/report.html", "alone.html")).resolve()

    requests, complaints = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"],
        )
        page = browser.new_page(offline=True)
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.goto(alone.as_uri())

        assert (requests, complaints) == ([alone.as_uri()], [])
        assert page.locator("script").count() == 0
        assert page.title() == page.locator("h1").inner_text() == SCRIPT
        cells = set(page.locator("td").all_inner_texts())
        assert {SCRIPT, "=1+1", "learning alone", "fault-free DGD"} <= cells
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == len(list(folder.glob("report/figures/*.png"))) >= 5
        assert min(widths) > 500
