"""Filling in an HTML page, in which every value is escaped."""

from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from bridge_flower.common.durable import write_whole


def write_page(path: Path, package: str, **values: Any) -> None:
    """Write a page from the template `page.html` of a package."""
    write_whole(path, _template(package).render(**values).encode(errors="replace"))


@cache
def _template(package: str) -> Template:
    templates = Environment(
        loader=PackageLoader(package, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html", globals={"version": version("bridge-flower")})
