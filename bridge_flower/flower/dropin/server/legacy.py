"""`Screened` and `ScreenedFedAvg` for Flower's older strategy API."""

from typing import Any

from flwr.server.strategy import FedAvg, Strategy

from bridge_flower.common import ConfigError
from bridge_flower.defences.base import Defence
from bridge_flower.flower.dropin.server.legacy_screen import LegacyScreen, decoded
from bridge_flower.flower.dropin.server.screen import Wrapper
from bridge_flower.rules import Rule
from bridge_flower.server.forms import form_of
from bridge_flower.server.privacy import check_privacy


class Screened(Wrapper, LegacyScreen):
    """Puts an aggregation rule in front of any strategy of `flwr.server.strategy`.

    It treats replies and metrics as `bridge_flower.Screened` does.

    Args:
        strategy: The strategy, such as `FedAdam(...)` or your own.
        rule: The aggregation rule, such as `Robust(b=2)`.
        max_share: As for `bridge_flower.Screened`.
        detect: As for `bridge_flower.Screened`.
        detect_window: As for `bridge_flower.Screened`.
        detect_threshold: As for `bridge_flower.Screened`.

    Raises:
        ConfigError: If an option is not valid, or the strategy adds noise for central
            differential privacy.
    """

    def __init__(
        self,
        strategy: Strategy,
        rule: Rule | Defence,
        *,
        max_share: float | None = None,
        detect: str = "off",
        detect_window: int | None = None,
        detect_threshold: float | None = None,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise ConfigError(
                f"strategy must be one of flwr.server.strategy, such as FedAvg(); got "
                f"{strategy!r:.60}. For flwr.serverapp.strategy, use bridge_flower.Screened."
            )
        check_privacy(strategy)
        self.strategy = strategy
        self._set_up(rule, max_share, detect, detect_window, detect_threshold)

    def __repr__(self) -> str:
        return f"Screened({self.strategy!r}, {self.rule!r})"

    @property
    def _inner(self) -> Any:
        return self.strategy


class ScreenedFedAvg(LegacyScreen, FedAvg):
    """`FedAvg`, with `rule` in place of the weighted mean. It takes `FedAvg`'s arguments.

    It treats replies and metrics as `bridge_flower.ScreenedFedAvg` does.

    Args:
        rule: The aggregation rule, such as `Robust(b=2)`.
        max_share: As for `bridge_flower.Screened`.
        detect: As for `bridge_flower.Screened`.
        detect_window: As for `bridge_flower.Screened`.
        detect_threshold: As for `bridge_flower.Screened`.
        **kwargs: As for `flwr.server.strategy.FedAvg`.
    """

    def __init__(
        self,
        *,
        rule: Rule | Defence,
        max_share: float | None = None,
        detect: str = "off",
        detect_window: int | None = None,
        detect_threshold: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._set_up(rule, max_share, detect, detect_window, detect_threshold)
        if self.initial_parameters:
            self._form = form_of(decoded(self.initial_parameters))

    def __repr__(self) -> str:
        return f"ScreenedFedAvg(rule={self.rule!r}, accept_failures={self.accept_failures})"

    @property
    def _inner(self) -> Any:
        return super(LegacyScreen, self)  # FedAvg, unless a subclass has mixed in another

    def num_fit_clients(self, num_available_clients: int) -> tuple[int, int]:
        return self._floor(super().num_fit_clients(num_available_clients), num_available_clients)

    def num_evaluation_clients(self, num_available_clients: int) -> tuple[int, int]:
        usual = super().num_evaluation_clients(num_available_clients)
        return self._floor(usual, num_available_clients)

    def _floor(self, usual: tuple[int, int], available: int) -> tuple[int, int]:
        """A subclass that samples by itself asks the methods above for the size."""
        return max(usual[0], min(self._screening.least_sample, available)), usual[1]
