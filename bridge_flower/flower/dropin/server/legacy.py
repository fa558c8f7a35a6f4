"""`Screened` and `ScreenedFedAvg`: screening in front of a strategy of Flower's older API."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetParametersIns,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
)
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg, Strategy
from numpy.typing import NDArray

from bridge_flower.common import ConfigError
from bridge_flower.common.npy import MalformedError, view_npy
from bridge_flower.defences.base import Defence
from bridge_flower.flower.dropin.server.screen import Screen, Wrapper
from bridge_flower.flower.grid import printable
from bridge_flower.rules import Rule
from bridge_flower.rules.models.parts import Parts
from bridge_flower.rules.tolerance import tolerated
from bridge_flower.server import older_api, tally
from bridge_flower.server.forms import form_of, well_formed
from bridge_flower.server.privacy import check_privacy
from bridge_flower.server.reports.round import enough
from bridge_flower.server.screening import quorum
from bridge_flower.server.strategies import setting
from bridge_flower.server.tally import log_dropped, logger

Res = TypeVar("Res", FitRes, EvaluateRes)

_ROUNDS_WITHOUT_A_REPLY = 3
"""The older API never tells a strategy that the run is over, so it gives up in this round."""


class LegacyScreen(Screen, Strategy):
    """Screens the results, and then lets `_inner` aggregate copies of the screened model."""

    _takes_lists, _is_configuring = True, False

    def _end_in(self, num_rounds: int | None) -> None:
        """The older API tells a strategy nothing of the run's length, so the user has to."""
        if num_rounds is not None:
            if not isinstance(num_rounds, Integral) or num_rounds < 1:
                raise ConfigError(f"num_rounds is {num_rounds!r:.60}. Give that of ServerConfig.")
            self._rounds = int(num_rounds)
        elif self._trusted and not self._trusted.obstacle:
            raise ConfigError(
                "The model is repaired in the last round, and this API does not say which that is. "
                "Give the strategy the num_rounds of ServerConfig, or give Trusted repair=False."
            )

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """Without `initial_parameters` Flower would trust one client. Ask several instead."""
        check_privacy(self)
        self._forget()
        if (given := self._inner.initialize_parameters(client_manager)) is not None:
            return given  # type: ignore[no-any-return]
        logger.warning("The first model comes from a client. Set initial_parameters to be safe.")
        client_manager.wait_for(setting(self, "min_available_clients", 1), timeout=86400)
        offers: dict[str, Any] = {}
        faults = tolerated(self._screening.rule, client_manager.num_available())
        for client in client_manager.sample(2 * faults + 1):
            try:
                offer = client.get_parameters(GetParametersIns({}), timeout=None, group_id=0)
                offers[client.cid] = decoded(offer.parameters)
            except Exception as error:  # Flower raises whatever reading a hostile reply causes
                log_dropped(client.cid, f"{error!r:.200}")
        # One whole model of a middling size: an average of random ones would be too small.
        good = sorted(well_formed(None, offers).values(), key=_size)
        return ndarrays_to_parameters(good[len(good) // 2].source if good else [])

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        check_privacy(self)
        self._expect(server_round, decoded(parameters))
        method = self._inner.configure_fit
        return self._configured(method, "min_fit_clients", server_round, parameters, client_manager)

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        replies = _one_each(results)
        models = {name: decoded(res.parameters) for name, (_, res) in replies.items()}
        claims = {name: res.num_examples for name, (_, res) in replies.items()}
        asked = len(replies) + len(failures)
        with tally.counting_replies(self._tally):
            for failure in failures:
                tally.count(_reason(failure))
            round, good = self._screen_round(server_round, models, claims, asked)
        if server_round >= _ROUNDS_WITHOUT_A_REPLY:
            tally.check_any_usable(self._tally)
        if round and failures and not setting(self, "accept_failures", True):
            logger.warning("Kept the last model: a client failed, and accept_failures is off.")
            round = None
        kept, method = [replies[name] for name in good], self._inner.aggregate_fit
        aggregate = partial(older_api.aggregate_fit, self, method, results=kept, failures=failures)
        step = self._stepped(server_round, round, aggregate)
        self._warn_of_changes(step.changed)
        model = None if step.model is None else older_api.parameters_of(step.model)
        return model, step.metrics if round else {}

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        method, minimum = self._inner.configure_evaluate, "min_evaluate_clients"
        return self._configured(method, minimum, server_round, parameters, client_manager)

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        replies = _one_each(results)
        rule = self._screening_of(server_round, replies).rule
        kept, method = self._not_excluded(replies), self._inner.aggregate_evaluate
        least = quorum(rule, len(replies) + len(failures), len(replies) - len(kept))
        refused = failures and not setting(self, "accept_failures", True)
        if refused or not enough(len(kept), least):
            return None, {}
        return older_api.aggregate_evaluate(self, method, server_round, rule, kept, failures)

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        return self._inner.evaluate(server_round, parameters)  # type: ignore[no-any-return]

    def _configured(
        self,
        method: Callable[..., Any],
        minimum: str,
        number: int,
        parameters: Parameters,
        clients: ClientManager,
    ) -> list[Any]:
        with patch.object(self, "_is_configuring", True):
            return self._sampled(
                number,
                minimum,
                clients.num_available(),
                lambda: method(number, parameters, clients),
            )


def decoded(parameters: Parameters) -> list[NDArray[Any]] | MalformedError:
    try:
        return [view_npy(tensor) for tensor in parameters.tensors]
    except MalformedError as error:
        return MalformedError(f"an array is unusable: {error}")


def _one_each(results: list[tuple[ClientProxy, Res]]) -> dict[str, tuple[ClientProxy, Res]]:
    """Return each client's first result, in an order that owes nothing to arrival or ids."""
    replies: dict[str, tuple[ClientProxy, Res]] = {}
    for place, (client, res) in enumerate(results):
        name = str(client.cid if client else place)
        if name in replies:
            log_dropped(name, "it is the node's second")
        replies.setdefault(name, (client, res))
    return dict(sorted(replies.items(), key=lambda reply: older_api.reported(reply[1])))


def _reason(failure: tuple[ClientProxy, FitRes] | BaseException) -> str:
    text = failure if isinstance(failure, BaseException) else failure[1].status.message
    return f"it is an error ({printable(text)})"


def _size(model: Parts) -> float:
    return sum(float(np.abs(layer).sum(dtype=np.float64)) for layer in model.layers)


class Screened(Wrapper, LegacyScreen):
    """Puts an aggregation rule in front of any strategy of `flwr.server.strategy`.

    It treats replies and metrics as `bridge_flower.Screened` does.

    Args:
        strategy: The strategy, such as `FedAdam(...)` or your own.
        rule: The aggregation rule, such as `Robust(b=2)`.
        trusted: As for `bridge_flower.Screened`, but the model is a list of arrays.
        num_rounds: That of `ServerConfig`. A `Trusted` needs it, to repair the last model.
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
        trusted: Callable[..., Any] | None = None,
        num_rounds: int | None = None,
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
        self._set_up(rule, trusted, max_share, detect, detect_window, detect_threshold)
        self._end_in(num_rounds)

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
        trusted: As for `bridge_flower.Screened`, but the model is a list of arrays.
        num_rounds: That of `ServerConfig`. A `Trusted` needs it, to repair the last model.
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
        trusted: Callable[..., Any] | None = None,
        num_rounds: int | None = None,
        max_share: float | None = None,
        detect: str = "off",
        detect_window: int | None = None,
        detect_threshold: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._set_up(rule, trusted, max_share, detect, detect_window, detect_threshold)
        self._end_in(num_rounds)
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
        """A subclass that samples by itself asks the methods above. Its draw goes unseen."""
        least = 0 if self._is_configuring else min(self._screening.least_sample, available)
        return max(usual[0], least), usual[1]
