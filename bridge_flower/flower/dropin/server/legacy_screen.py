"""Screening in front of a strategy of Flower's older API."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from flwr.common import (
    Code,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetParametersIns,
    Parameters,
    Scalar,
    Status,
    ndarrays_to_parameters,
)
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg, Strategy
from numpy.typing import NDArray

from bridge_flower.common.npy import MalformedError, view_npy
from bridge_flower.flower import tally
from bridge_flower.flower.casting import in_form_of
from bridge_flower.flower.client_metrics import enough
from bridge_flower.flower.dropin.privacy import check_privacy
from bridge_flower.flower.dropin.server.screen import Screen, inherited
from bridge_flower.flower.grid import log_dropped, logger, printable
from bridge_flower.flower.screening import (
    check_any_usable,
    form_of,
    quorum,
    well_formed,
)
from bridge_flower.rules.models.parts import Parts
from bridge_flower.rules.tolerance import tolerated
from bridge_flower.tasks.app.reports.records import Report
from bridge_flower.tasks.app.reports.round import Reports
from bridge_flower.tasks.app.reports.training import LOSS, SAMPLES, metrics_in, safe_metrics

Res = TypeVar("Res", FitRes, EvaluateRes)
Pairs = list[tuple[int, dict[str, Scalar]]]
"""Each client's `num_examples` and `metrics`."""

_OK = Status(Code.OK, "")
"""A status has a text of the client's, which the strategy could read."""
_FIT, _EVALUATE = "fit_metrics_aggregation_fn", "evaluate_metrics_aggregation_fn"
_ROUNDS_WITHOUT_A_REPLY = 3
"""The older API never tells a strategy that the run is over, so it gives up in this round."""


class LegacyScreen(Screen, Strategy):
    """Screens the results, and then lets `_inner` aggregate copies of the screened model."""

    @property
    @abstractmethod
    def _inner(self) -> Any:
        """What has the strategy's own methods: a wrapped strategy, or the next base class."""

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """Without `initial_parameters` Flower would trust one client. Ask several instead."""
        check_privacy(self)
        self._forget()
        if (given := self._inner.initialize_parameters(client_manager)) is not None:
            return given  # type: ignore[no-any-return]
        logger.warning("The first model comes from a client. Set initial_parameters to be safe.")
        client_manager.wait_for(self._setting("min_available_clients", 1), timeout=86400)
        offers: dict[str, Any] = {}
        faults = tolerated(self.rule, client_manager.num_available())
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
        self._form = form_of(decoded(parameters))
        with self._sampling_enough("min_fit_clients", client_manager.num_available()):
            return list(self._inner.configure_fit(server_round, parameters, client_manager))

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        replies = _one_each(results)
        models = {name: decoded(res.parameters) for name, (_, res) in replies.items()}
        claims = {name: res.num_examples for name, (_, res) in replies.items()}
        with tally.counting_replies(self._tally):
            for failure in failures:
                tally.count(_reason(failure))
            arrays, good = self._screen_round(
                server_round, models, claims, len(replies) + len(failures)
            )
        if server_round >= _ROUNDS_WITHOUT_A_REPLY:
            check_any_usable(self._tally)
        if arrays is None:
            return None, {}
        if failures and not self._setting("accept_failures", True):
            logger.warning("Kept the last model: a client failed, and accept_failures is off.")
            return None, {}
        parameters = ndarrays_to_parameters(arrays)
        kept = [replies[name] for name in good]
        sent, metrics_of = _pairs(kept), self._metrics(_FIT)
        if inherited(self._inner.aggregate_fit, FedAvg.aggregate_fit):
            # A mean of copies would only add rounding errors.
            return parameters, metrics_of(sent)
        safe, changed = safe_metrics(sent, self.rule)
        self._warn_of_changes(changed)
        copies = []
        for (client, _), (count, report) in zip(kept, safe, strict=True):
            own = replace(parameters, tensors=list(parameters.tensors))
            copies.append((client, FitRes(_OK, own, count, report)))
        with self._with_setting(_FIT, lambda _: metrics_of(sent)):
            stepped, metrics = self._inner.aggregate_fit(server_round, copies, failures)
        if stepped and not isinstance(found := decoded(stepped), MalformedError):
            exempt = self._form.exempt if self._form else frozenset()
            model = in_form_of(replace(Parts.of(arrays), exempt=exempt), found)
            stepped = None if model is None else ndarrays_to_parameters(model)
        return stepped, metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        with self._sampling_enough("min_evaluate_clients", client_manager.num_available()):
            return list(self._inner.configure_evaluate(server_round, parameters, client_manager))

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        replies = _one_each(results)
        kept = list(self._not_excluded(replies).values())
        least = quorum(self.rule, len(replies) + len(failures), len(replies) - len(kept))
        refused = failures and not self._setting("accept_failures", True)
        if refused or not enough(len(kept), least):
            return None, {}
        sent = [{**res.metrics, SAMPLES: res.num_examples, LOSS: res.loss} for _, res in kept]
        reports, metrics_of = Reports(sent, self.rule, SAMPLES), self._metrics(_EVALUATE)
        if inherited(self._inner.aggregate_evaluate, FedAvg.aggregate_evaluate):
            return reports.medians().get(LOSS), metrics_of(_pairs(kept))

        def aggregate(given: list[Report]) -> Any:
            copies = [
                (client, EvaluateRes(res.status, report[LOSS], report[SAMPLES], metrics_in(report)))
                for (client, res), report in zip(kept, given, strict=True)
            ]
            return self._inner.aggregate_evaluate(server_round, copies, failures)

        with self._with_setting(_EVALUATE, metrics_of):
            loss, metrics = reports.given_to(aggregate)
        result = {**(metrics or {}), LOSS: loss}
        reports.bound_means(result)
        return result[LOSS], metrics_in(result)

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        return self._inner.evaluate(server_round, parameters)  # type: ignore[no-any-return]

    def _metrics(self, function: str) -> Callable[[Pairs], dict[str, Scalar]]:
        """Return what aggregates metrics in the place of one of the strategy's two functions."""
        aggregator = self._setting(function, None)

        def aggregate(given: list[Report]) -> Any:
            return aggregator([(report[SAMPLES], metrics_in(report)) for report in given])

        def metrics_of(pairs: Pairs) -> dict[str, Scalar]:
            reports = Reports([{**each, SAMPLES: n} for n, each in pairs], self.rule, SAMPLES)
            if aggregator is None:
                return reports.medians()
            metrics: dict[str, Scalar] = reports.given_to(aggregate)
            reports.bound_means(metrics)
            return metrics

        return metrics_of


def _pairs(results: Sequence[tuple[ClientProxy, Res]]) -> Pairs:
    return [(res.num_examples, res.metrics) for _, res in results]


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
    return dict(sorted(replies.items(), key=lambda reply: _reported(reply[1][1])))


def _reported(res: FitRes | EvaluateRes) -> str:
    return repr((res.num_examples, getattr(res, "loss", 0), sorted(res.metrics.items())))


def _reason(failure: tuple[ClientProxy, FitRes] | BaseException) -> str:
    text = failure if isinstance(failure, BaseException) else failure[1].status.message
    return f"it is an error ({printable(text)})"


def _size(model: Parts) -> float:
    return sum(float(np.abs(layer).sum(dtype=np.float64)) for layer in model.layers)
