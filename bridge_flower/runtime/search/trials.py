"""The runs that `attack-scale=worst` needs, and which of them is the worst."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Self

import networkx as nx

from bridge_flower.runtime.config.keys import Config
from bridge_flower.runtime.config.values import AUTO, WORST
from bridge_flower.runtime.planning.adversary import searched_attacks
from bridge_flower.runtime.planning.make import plan_without_data
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.backdoor.figures import SUCCESS, Backdoor
from bridge_flower.runtime.results.scores import SCORES
from bridge_flower.runtime.search.ladder import scale_steps

ENTRY = "scale_search"
"""The search's entry in a summary."""

Scale = float | str
"""A value of `attack-scale`: a number, or one for each attack with commas between."""
Summary = Mapping[str, Any]
_Scales = tuple[float | None, ...]


class ScaleSearch:
    """The caller runs what is `wanted`, and puts each run's summary in `tried`, until none is.

    What is wanted follows from those summaries alone, so a search resumes from its finished runs.
    Several attacks are searched in turn, each with the others at their worst scales so far.
    """

    def __init__(self, config: Config, plan: Plan, searched: list[int]) -> None:
        self.at_defaults = _at_defaults(config)
        """The config with the default in place of each scale that is searched."""
        self._names = config.attack.split(",")
        self.tried: dict[Scale, Summary] = {}
        self._searched, attacks = searched, plan.adversary.attacks
        self._defaults: _Scales = tuple(attack.scale if attack else None for attack in attacks)

    @classmethod
    def of(cls, config: Config, graph: nx.Graph | None = None) -> Self | None:
        """Return the search that a config asks for, unless one run will do."""
        if WORST not in str(config.attack_scale):
            return None
        plan = plan_without_data(_at_defaults(config), graph)
        searched = searched_attacks(config, plan.adversary, plan.algorithm)
        return cls(config, plan, searched) if searched else None

    def requested(self) -> str:
        """Return `attack-scale` in one form for all the ways to write this search."""
        pieces = str(_written(self._defaults)).split(",")
        scales = [
            WORST if place in self._searched or default is None else piece
            for place, (piece, default) in enumerate(zip(pieces, self._defaults, strict=True))
        ]
        return WORST if set(scales) == {WORST} else ",".join(scales)

    def wanted(self) -> list[Scale]:
        """Return the runs that can be made now, in any order."""
        return [scale for scale in map(_written, self._due()) if scale not in self.tried]

    def worst(self) -> Scale:
        """Return the most harmful of the runs so far. Of equals, it is the first that was due."""
        return _written(max(self._finished(), key=self._harm))

    def summary(self) -> dict[str, Any]:
        """Return the worst run's summary, with what the finished search adds to it."""
        worst = self.tried[self.worst()]
        return {**worst, "warnings": [*worst["warnings"], *self._warnings()], ENTRY: self.entry()}

    def entry(self) -> dict[str, Any]:
        order = sorted(self._finished(), key=lambda scales: [scale or 0 for scale in scales])
        tested = any(_excess(self.tried[scale]) is not None for scale in map(_written, order))
        return {
            "requested": self.requested(),
            "goal": SUCCESS if tested else "accuracy",
            "scale": self.worst(),
            "trials": [_figures(scale, self.tried[scale]) for scale in map(_written, order)],
        }

    def _due(self) -> list[_Scales]:
        """Return the search's runs in their order, as far as the finished ones decide them."""
        base, due = self._defaults, list[_Scales]()
        for place in self._searched:
            start, harm = len(due), partial(self._harm_at, base, place)
            for step in scale_steps(self._names[place], harm):
                due += [_replaced(base, place, scale) for scale in step]
                if any(_written(scales) not in self.tried for scales in due):
                    return due
            base = max(due[start:], key=self._harm)
            if self._harm(base) == math.inf:
                break
        return due

    def _finished(self) -> list[_Scales]:
        return [scales for scales in dict.fromkeys(self._due()) if _written(scales) in self.tried]

    def _harm_at(self, base: _Scales, place: int, scale: float) -> float:
        return self._harm(_replaced(base, place, scale))

    def _harm(self, scales: _Scales) -> float:
        summary = self.tried[_written(scales)]
        if summary["status"] == "diverged":
            return math.inf
        excess = _excess(summary)
        return -float(summary["accuracy"]["mean"]) if excess is None else excess

    def _warnings(self) -> Iterator[str]:
        finished = self._finished()
        worst = max(finished, key=self._harm)
        for place in self._searched if self._harm(worst) < math.inf else ():
            ranked = sorted(scales[place] or 0 for scales in finished)
            for end, word in ((ranked[0], "smallest"), (ranked[-1], "largest")):
                if worst[place] == end:
                    yield (
                        f"{self._names[place]} did most harm at the {word} scale that was tried, "
                        f"{end:g}. It may do more beyond that."
                    )


def _at_defaults(config: Config) -> Config:
    return config.model_copy(update={"attack_scale": str(config.attack_scale).replace(WORST, AUTO)})


def _replaced(scales: _Scales, place: int, scale: float) -> _Scales:
    return (*scales[:place], scale, *scales[place + 1 :])


def _written(scales: _Scales) -> Scale:
    if len(scales) == 1:
        return scales[0] or 0.0
    return ",".join(AUTO if scale is None else repr(scale) for scale in scales)


def _excess(summary: Summary) -> float | None:
    """Where a backdoor was tested, the harm is how far its success is above the baseline."""
    return backdoor.excess if (backdoor := Backdoor.worst_in(summary)) else None


def _figures(scale: Scale, summary: Summary) -> dict[str, Any]:
    kept = ("status", "accuracy", SCORES, "backdoor", "repair")
    return {"scale": scale} | {name: summary[name] for name in summary if name.startswith(kept)}
