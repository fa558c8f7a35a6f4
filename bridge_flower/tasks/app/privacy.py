"""The privacy measures of a user's app, and what putting `Screened` around its strategy does."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from bridge_flower.server.privacy import TO_SCREEN_A_SUM, adds_central_noise, within_reach
from bridge_flower.tasks.app.app import App
from bridge_flower.tasks.app.mods import mods_of
from bridge_flower.tasks.app.project import Project

_DP_SGD = {"opacus": "Opacus", "tensorflow_privacy": "TensorFlow Privacy"}


@dataclass(frozen=True)
class Measure:
    name: str
    survives_screening: bool
    text: str
    """What it does, and what screening would require if it does not survive."""


def measures_of(app: App) -> list[Measure]:
    """Return those of Flower, and DP-SGD by a library. Noise that an app adds itself is missed."""
    found = []
    if app.server.secure:
        found.append(Measure("secure aggregation", False, TO_SCREEN_A_SUM))
    if wrapper := next(filter(adds_central_noise, within_reach(app.server.strategy)), None):
        text = (
            f"{type(wrapper).__name__} sizes its noise for a mean, and one client can move a "
            "screened model farther than a mean, so Screened refuses it. Screening would require "
            "the clients to add the noise themselves, as with DP-SGD, which costs more accuracy."
        )
        found.append(Measure("central differential privacy", False, text))
    kinds = [kind for mod in mods_of(app.server.clients.app) for kind in type(mod).__mro__]
    if any(kind.__name__ == "LocalDpMod" for kind in kinds):
        text = (
            "LocalDpMod adds noise before an update leaves the client, though it spends its "
            "epsilon again in every round."
        )
        found.append(Measure("local differential privacy", True, text))
    if libraries := sorted({_DP_SGD[name] for name in _imports(app.project) if name in _DP_SGD}):
        text = f"The app imports {' and '.join(libraries)}, which adds noise as a client trains."
        found.append(Measure("DP-SGD", True, text))
    return found


def _imports(project: Project) -> Iterator[str]:
    for file in project.sources():
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    yield str(node.module).partition(".")[0]
