"""Write the files that are made from the config. A test fails if they are out of date."""

import re
from pathlib import Path

import tomli_w

from bridge_flower.flower.bundled.pyproject import pyproject_text
from bridge_flower.runtime.config.keys import DEMO, FIELDS, make_config

ROOT = Path(__file__).parent.parent


def key_table() -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in FIELDS.items():
        default = tomli_w.dumps({key: field.default}).partition("= ")[2].strip()
        lines.append(f"| `{key}` | `{default}` | {field.description} |")
    return "\n".join(lines) + "\n"


def generated() -> dict[Path, str]:
    page = ROOT / "docs/reference.md"
    text = re.sub(r"\| Key \| Default .*\n(\|.*\n)*", lambda _: key_table(), page.read_text())
    return {ROOT / "simulations/pyproject.toml": pyproject_text(make_config(DEMO)), page: text}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
