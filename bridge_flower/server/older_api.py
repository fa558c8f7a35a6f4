"""What a strategy of Flower's older API may see of the results, once the models are screened.

`strategy` has the settings. `method` is its own way to aggregate, which screening has replaced.
"""

from collections.abc import Callable, Sequence
from typing import Any

from flwr.app import Array, ArrayRecord
from flwr.common import Code, EvaluateRes, FitRes, Parameters, Status
from flwr.server.client_proxy import ClientProxy

from bridge_flower.rules import Rule
from bridge_flower.server.reports.barring import barred
from bridge_flower.server.reports.records import Key, Report
from bridge_flower.server.reports.round import Reports
from bridge_flower.server.step import Round, Step, in_form
from bridge_flower.server.strategies import is_fedavgs, setting, with_setting

Result = tuple[ClientProxy, Any]
Method = Callable[[int, list[Result], Any], Any]
Pairs = Sequence[tuple[int, Any]]
"""Each client's `num_examples` and `metrics`."""

_SAMPLES, _LOSS = Key("", "num_examples"), Key("", "loss")
"""Where a report has these fields. A metric's key is its name, so none clashes."""
_OK = Status(Code.OK, "")
"""A status has a text of the client's, which the strategy could read."""
FIT, _EVALUATE = "fit_metrics_aggregation_fn", "evaluate_metrics_aggregation_fn"


def aggregate_fit(
    strategy: object, method: Method, round: Round, results: list[Result], failures: Any
) -> Step:
    """Run the method as if each good client had sent the screened model."""
    sent, metrics_of = _pairs(results), _metrics(strategy, FIT, round.rule)
    if is_fedavgs(method):  # a mean of copies would only add rounding errors
        return Step(round.model, metrics_of(sent))
    safe, unscreened, changed = _reports(sent, round.rule).screened(bool(round.attackers))
    copies = []
    for (client, _), report in zip(results, safe, strict=True):
        own = parameters_of(round.model), report[_SAMPLES], barred(_metrics_in(report), unscreened)
        copies.append((client, FitRes(_OK, *own)))
    with with_setting(strategy, FIT, lambda _: metrics_of(sent)):
        stepped, metrics = method(round.number, copies, failures)
    return in_form(Step(stepped and _record_of(stepped), metrics, changed), round)


def aggregate_evaluate(
    strategy: object, method: Method, number: int, rule: Rule, results: list[Result], failures: Any
) -> tuple[float | None, dict[str, Any]]:
    """Run the method on the true reports."""
    sent = [(res.num_examples, {**res.metrics, _LOSS: res.loss}) for _, res in results]
    reports, metrics_of = _reports(sent, rule), _metrics(strategy, _EVALUATE, rule)
    if is_fedavgs(method):
        return reports.medians().get(_LOSS), metrics_of(_pairs(results))

    def aggregate(given: list[Report]) -> Report:
        copies = [
            (client, EvaluateRes(res.status, report[_LOSS], report[_SAMPLES], _metrics_in(report)))
            for (client, res), report in zip(results, given, strict=True)
        ]
        loss, metrics = method(number, copies, failures)
        return {**(metrics or {}), _LOSS: loss}

    with with_setting(strategy, _EVALUATE, metrics_of):
        result = reports.aggregated(aggregate)
    return result[_LOSS], _metrics_in(result)


def reported(result: Result) -> str:
    """Return what orders results, where their models do not. It owes nothing to arrival or ids."""
    _, res = result
    return repr((res.num_examples, getattr(res, "loss", 0), sorted(res.metrics.items())))


def parameters_of(model: ArrayRecord) -> Parameters:
    kind = next((array.stype for array in model.values()), "numpy.ndarray")
    return Parameters([array.data for array in model.values()], kind)


def _record_of(parameters: Parameters) -> ArrayRecord:
    arrays = (Array("", (), parameters.tensor_type, tensor) for tensor in parameters.tensors)
    return ArrayRecord({str(place): array for place, array in enumerate(arrays)})


def _metrics(strategy: object, function: str, rule: Rule) -> Callable[[Pairs], dict[str, Any]]:
    """Return what aggregates metrics in the place of one of the strategy's two functions."""
    own = setting(strategy, function, None)

    def aggregate(given: list[Report]) -> Any:
        return own([(report[_SAMPLES], _metrics_in(report)) for report in given])

    def metrics_of(pairs: Pairs) -> Any:
        reports = _reports(pairs, rule)
        return reports.medians() if own is None else reports.aggregated(aggregate)

    return metrics_of


def _pairs(results: list[Result]) -> Pairs:
    return [(res.num_examples, res.metrics) for _, res in results]


def _reports(pairs: Pairs, rule: Rule) -> Reports:
    return Reports([{**metrics, _SAMPLES: count} for count, metrics in pairs], rule, _SAMPLES)


def _metrics_in(report: Report) -> dict[str, Any]:
    return {key: value for key, value in report.items() if not isinstance(key, Key)}
