"""`FedAvg` with screening built in."""

from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

from bridge_flower.defences.base import Defence
from bridge_flower.flower.dropin.server.message_screen import MessageScreen
from bridge_flower.rules import Rule


class ScreenedFedAvg(MessageScreen, FedAvg):
    """`FedAvg`, with `rule` in place of the weighted mean. It takes `FedAvg`'s arguments.

    It does what `Screened(FedAvg(...), rule)` does, and can be subclassed as `FedAvg` can.

    Args:
        *args: As for Flower's `FedAvg`.
        rule: The aggregation rule, such as `Robust(b=2)`.
        keep_local: As for `Screened`.
        max_share: As for `Screened`.
        detect: As for `Screened`.
        detect_window: As for `Screened`.
        detect_threshold: As for `Screened`.
        **kwargs: As for Flower's `FedAvg`.
    """

    def __init__(
        self,
        *args: Any,
        rule: Rule | Defence,
        keep_local: str | Iterable[str] = (),
        max_share: float | None = None,
        detect: str = "off",
        detect_window: int | None = None,
        detect_threshold: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_up(rule, max_share, detect, detect_window, detect_threshold)
        self._set_up_messages(keep_local)

    @property
    def _inner(self) -> Any:
        return super(MessageScreen, self)  # FedAvg, unless a subclass has mixed in another

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        rest = initial_arrays, num_rounds, timeout, train_config, evaluate_config, evaluate_fn
        result: Result = self._start_screened(
            lambda verified: self._inner.start(verified, *rest), grid, initial_arrays
        )
        return result
