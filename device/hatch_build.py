"""Builds the device install from the main project, so that the two cannot drift apart."""

import tomllib
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent


class Metadata(MetadataHookInterface):
    def update(self, metadata):
        full = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        metadata.update({key: full[key] for key in metadata["dynamic"]})
        kept = {_label(line): line for line in full["dependencies"]}
        extras = {
            extra: [kept.pop(label) for label in labels]
            for extra, labels in self.config["left-out"].items()
        }
        # Of a dependency such as flwr[simulation], only what its own extra adds is left out.
        for line in (line for lines in extras.values() for line in lines):
            if (requirement := Requirement(line)).extras:
                requirement.extras = set()
                kept[requirement.name] = str(requirement)
        metadata.update({"dependencies": list(kept.values()), "optional-dependencies": extras})


class Package(BuildHookInterface):
    def initialize(self, version, build_data):
        if version != "editable":
            build_data["force_include"][str(ROOT / "bridge_flower")] = "bridge_flower"


def _label(line):
    """Return a dependency's name, with its extras."""
    requirement = Requirement(line)
    return requirement.name + "".join(f"[{extra}]" for extra in sorted(requirement.extras))
