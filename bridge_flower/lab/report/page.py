"""Writes a report's folder: the page, the figures and the tables in Markdown."""

import base64
import io
import json
import re
import warnings
from collections import Counter
from pathlib import Path

import matplotlib.style
import numpy as np

from bridge_flower.common import ConfigError
from bridge_flower.common.durable import write_whole
from bridge_flower.common.text import read_json
from bridge_flower.lab.report.sections import Picture, Section, sections_of
from bridge_flower.lab.report.study import Study
from bridge_flower.lab.report.style import PAPER
from bridge_flower.lab.report.templates import write_page
from bridge_flower.lab.table import Table

FORMAT = 1
PAGE, MARKDOWN, FIGURES, CONTENTS = "report.html", "results.md", "figures", "report.json"
_DPI, _PIXELS_AN_INCH = 220, 130


def claim(out: Path) -> None:
    """Make the folder of a report. One that holds anything else is refused."""
    out.mkdir(parents=True, exist_ok=True)
    if not (out / CONTENTS).exists():
        if any(out.iterdir()):
            raise ConfigError(f"{out} holds files, but no report. Choose another --out.")
        _list_figures(out, [])


def write_report(study: Study, out: Path) -> None:
    earlier = _listed_figures(out)
    (out / FIGURES).mkdir(exist_ok=True)
    # Diverged runs hold infinities, and names may hold letters that the font lacks.
    with matplotlib.style.context(PAPER), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        sections = sections_of(study)
        images = {p.name: _save(p, out / FIGURES) for s in sections for p in s.pictures}
    write_page(
        out / PAGE,
        __package__,
        study=study,
        statuses=Counter(run.status for run in study.runs),
        warnings=dict.fromkeys(w for run in study.runs for w in run.summary.get("warnings", [])),
        sections=sections,
        images=images,
        format=FORMAT,
    )
    write_whole(out / MARKDOWN, _markdown(study, sections).encode(errors="replace"))
    for name in set(earlier) - set(images):  # only now does no page link to them
        for suffix in ("png", "pdf"):
            (out / FIGURES / f"{Path(name).name}.{suffix}").unlink(missing_ok=True)
    _list_figures(out, list(images))


def _save(picture: Picture, folder: Path) -> tuple[str, int]:
    """Write a figure's files, and return it as the page embeds it, with its width in pixels."""
    figure, png = picture.draw(), io.BytesIO()
    figure.savefig(png, format="png", dpi=_DPI)
    figure.set_layout_engine("none")  # it is laid out now, and that takes half the time
    figure.savefig(folder / f"{picture.name}.pdf", metadata={"CreationDate": None})
    (folder / f"{picture.name}.png").write_bytes(png.getvalue())
    return base64.b64encode(png.getvalue()).decode(), round(figure.get_figwidth() * _PIXELS_AN_INCH)


def _markdown(study: Study, sections: list[Section]) -> str:
    blocks = [f"<!-- format {FORMAT} -->", f"# {_escaped(study.title)}"]
    blocks += map(_escaped, [*study.findings, *study.notes])
    for section in sections:
        if section.tables:
            blocks += [f"## {section.title}", *map(_markdown_table, section.tables)]
            blocks.append(_escaped(section.text))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown_table(table: Table) -> str:
    rule = ["---" if place < table.words else "--:" for place in range(len(table.header))]
    header, *rows = ([*map(_escaped, row)] for row in [table.header, *table.rows])
    lines = [f"| {' | '.join(row)} |" for row in [header, rule, *rows]]
    return "\n".join([_escaped(table.caption), "", *lines])


def _escaped(text: str) -> str:
    """Return text that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))


def _list_figures(out: Path, names: list[str]) -> None:
    write_whole(out / CONTENTS, json.dumps({"format": FORMAT, "figures": names}).encode() + b"\n")


def _listed_figures(out: Path) -> list[str]:
    try:
        return [str(name) for name in read_json(out / CONTENTS)["figures"]]
    except (KeyError, TypeError, ValueError):
        raise ConfigError(
            f"{out / CONTENTS} is not as a report wrote it. Choose another --out."
        ) from None
