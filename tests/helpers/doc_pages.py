"""The manual's pages, and the examples in them."""

import re

import pytest
from repository import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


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
