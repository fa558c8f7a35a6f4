"""Rules whose screening ends in a trimmed mean, which a host takes for all its nodes at once."""

from abc import abstractmethod
from collections.abc import Sequence

from bridge_flower.rules.base import Case, Rule
from bridge_flower.rules.stack import Layers, Stack, Trim, trimmed_means


class Trimming(Rule):
    @abstractmethod
    def _trim(self, own: Stack, neighbours: Stack, b: int) -> Trim: ...

    def _screen(self, own: Stack, neighbours: Stack, b: int) -> Layers:
        return trimmed_means([self._trim(own, neighbours, b)])[0]

    def _screen_all(self, cases: Sequence[Case]) -> list[Layers]:
        if type(self)._screen is not Trimming._screen:  # a subclass has a formula of its own
            return super()._screen_all(cases)
        return trimmed_means([self._trim(*case) for case in cases])
