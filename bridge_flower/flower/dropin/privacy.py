"""The privacy wrappers that screening would break."""

import inspect
from collections.abc import Iterator

from flwr.server.workflow import SecAggPlusWorkflow

from bridge_flower.common import ConfigError
from bridge_flower.tasks.app.privacy import ADVICE, refuse_central_noise, within_reach


def check_privacy(strategy: object) -> None:
    """Refuse central differential privacy or secure aggregation, inside or around a strategy.

    Call it whenever the strategy configures a round, which is before any node has trained.
    """
    around = [*within_reach(strategy), *_callers()]
    refuse_central_noise(around)
    for other in around:
        if isinstance(other, SecAggPlusWorkflow):
            raise ConfigError(
                f"{type(other).__name__} shows the server only the sum of the models, so nothing "
                f"could be screened. Remove either it or the screening. {ADVICE}"
            )


def _callers() -> Iterator[object]:
    """Yield each object whose method is running. Flower tells no strategy what has wrapped it."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
        frame = frame.f_back
