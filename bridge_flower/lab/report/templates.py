"""Filling in an HTML page, in which every value is escaped."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from bridge_flower.common.durable import write_whole


def write_page(path: Path, package: str, **values: Any) -> None:
    """Write a page from the template `page.html` of a package."""
    templates = Environment(
        loader=PackageLoader(package, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(version=version("bridge-flower"), **values)
    write_whole(path, page.encode(errors="replace"))
