"""What a screening server does with a round's models, under either of Flower's strategy APIs."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from bridge_flower.common import ConfigError
from bridge_flower.flower.dropin.server import detection
from bridge_flower.flower.dropin.server.weights import Weighted, checked_share
from bridge_flower.flower.grid import Sender, logger
from bridge_flower.flower.screening import (
    check_any_usable,
    checked_rule,
    least_sample,
    quorum,
    screen_models,
    well_formed,
)
from bridge_flower.flower.tally import USABLE, Tally, count
from bridge_flower.rules import Rule
from bridge_flower.rules.base import Who
from bridge_flower.rules.models.parts import Parts
from bridge_flower.rules.tolerance import tolerated
from bridge_flower.tasks.app.nesting import nested
from bridge_flower.tasks.app.reports.records import named

_MOST_WARNINGS = 100


class Screen:
    """A mixin for a strategy. All that it keeps between rounds is plain data, for checkpoints."""

    _warned_of: Sequence[str] = ()

    def _set_up(
        self,
        rule: Rule,
        max_share: float | None,
        detect: str,
        detect_window: int | None,
        detect_threshold: float | None,
    ) -> None:
        self.rule = checked_rule(rule)
        _refuse_trees(self)
        self._max_share = checked_share(max_share, rule)
        self._detector = detection.make_detector(detect, detect_window, detect_threshold)
        self._form: Parts | None = None
        self._forget()

    def _forget(self) -> None:
        self._tally: Tally = {}
        self._detector_scores: detection.Scores = {}
        self._malformed: set[Hashable] = set()
        self._most_faulty = 0

    @property
    def suspects(self) -> list[dict[str, Any]]:
        """The nodes that the detector has scored, with the most suspicious first."""
        return detection.suspects(self._detector_scores)

    def _screen_round(
        self, server_round: int, models: Mapping[Who, Any], claims: Mapping[Who, Any], asked: int
    ) -> tuple[Any | None, dict[Who, Parts]]:
        """Return the screened model, or None, and the models that it was made of.

        `claims` has each sender's `num-examples`. Call this while counting into `_tally`.
        """
        rule, share = self.rule._keyed([server_round]), self._max_share

        def weighted(senders: list[Who]) -> Rule:
            return Weighted(rule.b, rule, [claims[sender] for sender in senders], share or 0)

        kept, excluded = dict(models), dict[Who, Any]()
        if self._detector:
            kept, excluded = self._detect(server_round, models, asked)
        model, good = screen_models(
            rule,
            self._form,
            kept,
            asked,
            excluded=len(models) - len(kept),
            weighted=weighted if share else None,
        )
        malformed = [sender for sender in models if sender not in good and sender not in excluded]
        self._malformed.update(map(_node, malformed))
        if len(malformed) > tolerated(rule, asked):  # honest nodes too, so waiting will not help
            check_any_usable(self._tally)
        self._warn_of_faults(asked)
        return model, good

    def _detect(
        self, server_round: int, models: Mapping[Who, Any], asked: int
    ) -> tuple[dict[Who, Any], dict[Who, Any]]:
        """Score the models. Return the well-formed ones to screen, and those to exclude."""
        assert self._detector
        good = well_formed(self._form, models)
        malformed = [_node(sender) for sender in models if sender not in good]
        # A score is relative, so it says nothing when the attackers could be the majority.
        enough = len(good) >= quorum(self.rule, asked, len(malformed))
        judged = [(_node(sender), parts) for sender, parts in good.items() if enough]
        self._detector_scores = detection.scored(
            self._detector, self._detector_scores, server_round, judged, malformed
        )
        count(USABLE, len(good))
        sources = {sender: parts.source for sender, parts in good.items()}
        kept = self._not_excluded(sources)
        return kept, {sender: model for sender, model in sources.items() if sender not in kept}

    def _flagged(self) -> set[Hashable]:
        return {entry["node"] for entry in self.suspects if entry["flagged_by"]}

    def _not_excluded(self, replies: Mapping[Who, Any]) -> dict[Who, Any]:
        excluded = self._flagged() if self._detector and self._detector.exclude else set()
        return {sender: reply for sender, reply in replies.items() if _node(sender) not in excluded}

    def _warn_of_faults(self, asked: int) -> None:
        faulty, b = self._malformed | self._flagged(), tolerated(self.rule, asked)
        if len(faulty) > max(b, self._most_faulty):
            self._most_faulty = len(faulty)
            logger.warning(
                "More nodes look faulty than the %d that the rule tolerates: %d were flagged or "
                "sent malformed models (%.400s). The model may be poisoned. Raise b, or remove "
                "those nodes.",
                *(b, len(faulty), ", ".join(sorted(map(str, faulty)))),
            )

    def _warn_of_changes(self, keys: Iterable[Hashable]) -> None:
        """Say, once for each key, that the strategy got other values than were sent."""
        new = [key for key in keys if named([key]) not in self._warned_of]
        if new := new[: _MOST_WARNINGS - len(self._warned_of)]:
            self._warned_of = [*self._warned_of, *(named([key]) for key in new)]
            logger.warning(
                "Screening changed what some nodes sent as %s, before the strategy aggregated the "
                "models. For a true maximum or total, use the function that aggregates metrics.",
                named(new),
            )

    def _holder_of(self, setting: str) -> Any | None:
        """Return the strategy that has one of `FedAvg`'s settings, however deeply it is wrapped."""
        return next((each for each in nested(self) if setting in vars(each)), None)

    def _setting(self, setting: str, default: Any) -> Any:
        return getattr(self._holder_of(setting), setting, default)

    def _sampling_enough(self, minimum: str, available: int) -> AbstractContextManager[None]:
        """Raise the strategy's smallest sample to what the rule needs, where there are so many.

        It is lowered again afterwards, or else Flower would wait for ever for a node that has left.
        """
        least = min(least_sample(self.rule), available)
        return self._with_setting(minimum, max(self._setting(minimum, 0), least))

    @contextmanager
    def _with_setting(self, setting: str, value: Any) -> Iterator[None]:
        holder = self._holder_of(setting)
        if holder is None:
            yield
            return
        usual = getattr(holder, setting)
        setattr(holder, setting, value)
        try:
            yield
        finally:
            setattr(holder, setting, usual)


class Wrapper:
    """Lets a wrapper stand in for its `strategy` wherever the app uses that one's attributes."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "strategy":  # as when unpickling
            raise AttributeError(name)
        return getattr(self.strategy, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name in ("strategy", "rule") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.strategy, name, value)


def _refuse_trees(strategy: object) -> None:
    for kind in (kind for each in nested(strategy) for kind in type(each).__mro__):
        if kind.__name__.startswith("FedXgb"):
            raise ConfigError(
                f"{kind.__name__} takes each client's trees whole, as bytes, so they cannot be "
                "screened. A rule needs a model of arrays that have the same shapes at every node."
            )


def inherited(method: Any, usual: Any) -> bool:
    """Say whether a bound method is a base class's own, so that no logic is lost without it."""
    return getattr(method, "__func__", None) is usual


def _node(sender: Hashable) -> Hashable:
    return sender.node_id if isinstance(sender, Sender) else sender
