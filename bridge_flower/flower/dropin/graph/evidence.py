"""What the nodes' reports say about faults. Any one report may be false."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import ArrayRecord

from bridge_flower.common import ConfigError
from bridge_flower.flower.dropin.graph.choice import Choice
from bridge_flower.flower.grid import logger, printable
from bridge_flower.flower.protocol import AppReport
from bridge_flower.runtime.results.findings import suspects
from bridge_flower.tasks.repair.final import Repairs
from bridge_flower.topology.graph import Topology

_VARIANCES = ("running_var", "moving_variance")
"""What PyTorch and Keras call BatchNorm's variances."""


def warn_of_negative_variances(model: ArrayRecord) -> None:
    """Such a model is finite, and so passes every check, but all that it predicts is NaN."""
    keys = [k for k in model if k.endswith(_VARIANCES) and (model[k].numpy() < 0).any()]
    if keys:
        logger.warning(
            "The variances %s of the median model are negative, so it cannot predict. Unless an "
            "attack did this, name BatchNorm's statistics in keep_local.",
            keys,
        )


class Evidence:
    def __init__(self, choice: Choice) -> None:
        self._choice = choice
        self.opinions: dict[int, Any] = {}
        """Each node's last, with a row for each neighbour that it has in the present graph."""
        self.repairs: dict[int, Repairs | None] = {}
        """What each node's last reply said of its repair."""
        self._overrun: set[int] = set()
        self._problems = Counter[str]()
        self._trained = False

    def add(
        self, topology: Topology, reports: Mapping[int, AppReport], failures: Iterable[str]
    ) -> None:
        self.opinions |= {node: r.opinions for node, r in reports.items() if r.opinions is not None}
        self.repairs |= {node: report.repairs for node, report in reports.items()}
        self._trained |= any(report.trained for report in reports.values())
        if not self._trained:
            self._problems.update(printable(r.problem) for r in reports.values() if r.problem)
            self._problems.update(failures)
        choice, degrees = self._choice, topology.degrees
        overrun = {
            node
            for node, report in reports.items()
            if report.faulty > (choice.b or choice.tolerated(degrees[node] + 1))
        }
        # It is said again as more nodes say so, or a false alarm would silence a true one.
        if overrun - self._overrun:
            self._overrun |= overrun
            self._warn(topology)

    def suspects(self, topology: Topology) -> list[dict[str, Any]]:
        return suspects(topology, self.opinions)

    def check_something_was_trained(self) -> None:
        if self._problems and not self._trained:
            [(reason, count)] = self._problems.most_common(1)
            raise ConfigError(
                "No node's training ever gave a usable model. The commonest reason, in "
                f"{count} of {self._problems.total()} replies: {reason}."
            )

    def _warn(self, topology: Topology) -> None:
        names = [topology.names[node] for node in sorted(self._overrun)]
        few = len(names) <= self._choice.tolerated(len(topology))
        logger.warning(
            "More than b=%d nodes seem to be faulty: nodes %s have each flagged, or dropped as "
            "malformed, more neighbours than they tolerate. %s",
            self._choice.b,
            names,
            "So few could all be Byzantine, and raising a false alarm."
            if few
            else "The models may be poisoned. Raise b, or remove the faulty nodes.",
        )
