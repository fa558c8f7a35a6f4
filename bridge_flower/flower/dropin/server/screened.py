"""Screening for any strategy of Flower's Message API."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from flwr.app import ArrayRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from bridge_flower.common import ConfigError
from bridge_flower.defences.base import Defence
from bridge_flower.flower.dropin.graph.decentralised import Decentralised
from bridge_flower.flower.dropin.server.message_screen import MessageScreen
from bridge_flower.flower.dropin.server.screen import Wrapper
from bridge_flower.flower.grid import VerifiedGrid
from bridge_flower.rules import Rule
from bridge_flower.server.privacy import check_privacy
from bridge_flower.server.strategies import nested

_STEPS = ["configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate"]


class Screened(Wrapper, MessageScreen):
    """Puts an aggregation rule in front of any Flower strategy, such as `FedAdam` or your own.

    Malformed replies are dropped, and `rule` makes one model of the rest. The strategy then gets
    the good replies, each holding that model, with their other records screened too. With too few
    good replies, the round keeps the last model. Evaluation, and the functions that aggregate
    metrics, get the true reports. The strategy's other attributes can be read and set through the
    wrapper.

    Args:
        strategy: The strategy. For `flwr.server.strategy`, use `bridge_flower.legacy.Screened`.
        rule: The aggregation rule, such as `Robust(b=2)`, or a `Defence`, which can remember.
        keep_local: Keys of the model, with wildcards if you like, for which each node gets back
            its own last values and not the aggregate.
        max_share: Weight the nodes by their `num-examples`, capped so that any b of them hold at
            most this share of the total. It must be below 0.5. By default the weights are equal.
        detect: `"rank"` scores the nodes and lists them in `suspects`. `"exclude"` also leaves
            out those that are flagged. The default is `"off"`.
        detect_window: The rounds over which the detector averages, by default 1.
        detect_threshold: The mean score above which a window counts against a node, by default 3.

    Raises:
        ConfigError: If an option is not valid, or the strategy adds noise for central
            differential privacy, or aggregates trees.
    """

    def __init__(
        self,
        strategy: Strategy,
        rule: Rule | Defence,
        *,
        keep_local: str | Iterable[str] = (),
        max_share: float | None = None,
        detect: str = "off",
        detect_window: int | None = None,
        detect_threshold: float | None = None,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise ConfigError(
                f"strategy must be one of flwr.serverapp.strategy, such as FedAvg(); got "
                f"{strategy!r:.60}. For flwr.server.strategy, use bridge_flower.legacy.Screened."
            )
        if any(isinstance(each, Decentralised) for each in nested(strategy)):
            raise ConfigError("A graph strategy screens at its nodes. Do not wrap it in Screened.")
        check_privacy(strategy)
        self.strategy = strategy
        self._own_steps: SimpleNamespace | None = None
        self._set_up(rule, max_share, detect, detect_window, detect_threshold)
        self._set_up_messages(keep_local)

    @property
    def _inner(self) -> Any:
        return self._own_steps or self.strategy

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **kwargs: Any) -> Result:
        """Run the wrapped strategy's `start`, with its replies screened.

        Args:
            grid: The ServerApp's grid.
            initial_arrays: The first model.
            *args: As for the strategy's `start`.
            **kwargs: As for the strategy's `start`.

        Returns:
            The strategy's result, with the further attribute `suspects`.

        Raises:
            ConfigError: If no round could be screened, if the strategy reads text or bytes that
                cannot be, or if its `start` trained without calling its `aggregate_train`.
        """

        def start(verified: VerifiedGrid) -> Result:
            if getattr(self.strategy.start, "__func__", None) == Strategy.start:
                return Strategy.start(self, verified, initial_arrays, *args, **kwargs)
            with self._intercepting():
                result = self.strategy.start(verified, initial_arrays, *args, **kwargs)
            if verified.trained and not self._tally:
                raise ConfigError(
                    f"The start method of {type(self.strategy).__name__} never called "
                    "self.aggregate_train, so nothing was screened. Aggregate the replies there."
                )
            return result

        result: Result = self._start_screened(start, grid, initial_arrays)
        return result

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        """Make the strategy's own `start` call our steps, while ours still call its own."""
        own = SimpleNamespace(**{n: getattr(self.strategy, n) for n in [*_STEPS, "summary"]})
        ours = {name: getattr(self, name) for name in _STEPS}
        with patch.object(self, "_own_steps", own), patch.multiple(self.strategy, **ours):
            yield
