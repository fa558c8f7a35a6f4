"""What a screening strategy keeps between rounds, under either of Flower's strategy APIs."""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from flwr.app import ArrayRecord

from bridge_flower.common import ConfigError
from bridge_flower.defences.base import Defence
from bridge_flower.defences.detector import opinions
from bridge_flower.defences.robust import as_defence
from bridge_flower.defences.trusted import TrustedObjective
from bridge_flower.flower.dropin.options import config_of, detector_of
from bridge_flower.flower.dropin.server.last_round import LastRound
from bridge_flower.rules import Rule
from bridge_flower.rules.base import Who
from bridge_flower.rules.models.parts import Parts
from bridge_flower.rules.tolerance import tolerated
from bridge_flower.server.draws import NO_DRAW, Draw, Instruction, ask, note_stall, sample_of
from bridge_flower.server.forms import form_of, shared_form
from bridge_flower.server.models import Memory, models_like, screen_models
from bridge_flower.server.reports.records import named
from bridge_flower.server.sampling import Sample
from bridge_flower.server.screening import Screening, checked_rule
from bridge_flower.server.step import Round
from bridge_flower.server.strategies import refuse_trees
from bridge_flower.server.tally import Tally, check_any_usable, logger
from bridge_flower.server.weights import checked_share
from bridge_flower.tasks.app.trusted import TrustedFunction

_MOST_WARNINGS = 100


class Screen(LastRound):
    """A mixin for a strategy. All that it keeps between rounds is plain data, for checkpoints."""

    _warned_of: Sequence[str] = ()
    _draw: Draw = NO_DRAW
    """The one that the nodes last asked came from."""
    _shared = 0
    """How many arrays a reply holds, once a round has been screened."""
    _takes_lists = False
    """Whether a model is a list of arrays."""

    def _set_up(
        self,
        rule: Rule | Defence,
        trusted: Callable[..., Any] | None,
        max_share: float | None,
        detect: str,
        detect_window: int | None,
        detect_threshold: float | None,
    ) -> None:
        self.rule = rule if isinstance(rule, Defence) else checked_rule(rule)
        refuse_trees(self)
        if trusted is not None:
            if not as_defence(self.rule).takes_trusted:
                raise ConfigError(f"{rule!r} has no use for trusted. Leave it out, or use Robust.")
            self._trusted = TrustedFunction.of(trusted, self._takes_lists)
        self._max_share = checked_share(max_share, rule)
        tuning = {"detect_window": detect_window, "detect_threshold": detect_threshold}
        self._detector = detector_of(config_of({"detect": detect, **tuning}))
        self._form = None
        self._forget()

    def _forget(self) -> None:
        self._tally: Tally = {}
        self._detector_scores: Memory = {}
        """It has the defence's memory too. Checkpoints know it by this name."""
        self._malformed: set[Hashable] = set()
        self._most_faulty = 0
        vars(self).pop("_shared", None)
        self._forget_repair()

    @property
    @abstractmethod
    def _inner(self) -> Any:
        """What has the strategy's own methods: a wrapped strategy, or the next base class."""

    @property
    def _screening(self) -> Screening:
        return Screening(as_defence(self.rule), self._detector)

    def _screening_of(self, server_round: int, senders: Iterable[Hashable]) -> Screening:
        """Return the screening of a round, whose b is that of its sample."""
        return self._screening.on(sample_of(self._draw, senders, server_round, self._rounds))

    @property
    def suspects(self) -> list[dict[str, Any]]:
        """The nodes that the detector has scored, with the most suspicious first."""
        if not (self._detector and (memory := self._detector_scores)):
            return []
        verdicts = zip(memory["nodes"], opinions(memory).tolist(), strict=True)
        ranking = [  # as in a run's summary, with the server as the only judge
            {"node": node, "score": score, "flagged_by": int(flagged), "judges": 1}
            for node, (score, flagged) in verdicts
            if not math.isnan(score)
        ]
        return sorted(ranking, key=lambda entry: -entry["score"])

    def _expect(self, server_round: int, model: Any) -> None:
        """Note the model that is sent. A faulty trusted function shows before any node trains."""
        self._form = form_of(model)
        if self._trusted and self._form and not self._tally:
            self._trusted.check(model, server_round)
        self._announce_repair()

    def _trusted_loss(self, server_round: int, form: Parts) -> TrustedObjective:
        assert self._trusted
        return self._trusted.loss(server_round, models_like(form))

    def _screen_round(
        self, server_round: int, models: Mapping[Who, Any], claims: Mapping[Who, Any], asked: int
    ) -> tuple[Round | None, dict[Who, Parts]]:
        """Return the round, unless too few replies were usable, and the models that were used.

        `claims` has each node's `num-examples`. Call this while counting into `_tally`.
        """
        screening = self._screening_of(server_round, models)
        form = self._form and self._form_of_replies(self._form, models, asked, screening)
        model, good, malformed, faulty, self._detector_scores = screen_models(
            *(screening, form, models, asked, server_round),
            memory=self._detector_scores,
            share=self._max_share,
            claims=claims,
            trusted=partial(self._trusted_loss, server_round) if self._trusted else None,
        )
        self._malformed.update(malformed)
        if len(malformed) > tolerated(screening.rule, asked):
            check_any_usable(self._tally)  # honest nodes too, so waiting will not help
        self._warn_of_faults(tolerated(self._screening.rule, max(asked, self._draw[0])))
        if model is None:
            note_stall(self, screening, asked)
            return None, good
        self._shared = len(model)
        # The older API's list of arrays becomes a record with the keys "0", "1" and so on.
        exempt = frozenset(map(str, form.exempt if form else ()))
        record = ArrayRecord(model) if isinstance(model, list) else model
        rule, attackers = screening.rule, screening.attackers
        return Round(server_round, rule, asked, faulty, record, exempt, attackers), good

    def _form_of_replies(
        self, sent: Parts, models: Mapping[Who, Any], asked: int, screening: Screening
    ) -> Parts:
        """Clients may keep a part, such as a head. The first round that is screened says which."""
        if self._shared == len(sent.specs):
            return sent
        least = max(asked // 2, tolerated(screening.rule, asked)) + 1
        form = shared_form(sent, models.values(), least)
        if not self._shared and form is not sent:
            self._detector_scores = {}  # any that a stalled round left are of the whole model
        return form if self._shared in (0, len(form.specs)) else sent

    def _flagged(self) -> set[Hashable]:
        return {entry["node"] for entry in self.suspects if entry["flagged_by"]}

    def _not_excluded(self, replies: Mapping[Who, Any]) -> list[Any]:
        excluded = self._flagged() if self._detector and self._detector.exclude else set()
        return [reply for node, reply in replies.items() if node not in excluded]

    def _warn_of_faults(self, b: int) -> None:
        faulty = self._malformed | self._flagged()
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

    def _sampled(
        self,
        server_round: int,
        minimum: str,
        available: int,
        configure: Callable[[], Iterable[Instruction]],
    ) -> list[Instruction]:
        """Configure a round on a sample that is large enough, and note how it was drawn."""
        everyone = Sample(available, available, server_round, self._rounds)
        instructions, self._draw = ask(self, self._screening, minimum, everyone, configure)
        return instructions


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
