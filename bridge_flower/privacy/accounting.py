"""What steps of DP-SGD cost, by the Rényi accountant of `dp-accounting`.

That library is imported only when it is needed, since a device may lack it.
"""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypedDict

import numpy as np

from bridge_flower.common import ConfigError, Vector

ORDERS = (*range(2, 13), 14, 16, 18, 20, 24, 28, 32, 40, 48, 64, 96, 128, 256)
"""A cost is the Rényi divergence at each of these orders, so costs add up. Ledgers store them."""

PRIVACY = "privacy"
"""The entry of a summary that holds a `Spent`."""
ALL_SPENT = "its budget is spent"


class Spent(TypedDict):
    epsilon: float
    budget: float
    delta: float
    steps: int
    stopped: str
    """Why the node no longer learns from its data, if so."""


def described_spending(spent: Spent) -> str:
    return "ε = {epsilon:.3g} of {budget:g} spent, at δ = {delta:g}".format_map(spent)


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float
    steps: int
    """How many it is to last for."""

    def noise(self, rate: float, orders: tuple[int, ...] = ORDERS) -> float:
        """Return the noise multiplier at which the steps, at this sampling rate, spend it all."""
        return _calibrated(self, rate, orders)

    @property
    def is_in_reach(self) -> bool:
        """Turning a cost into ε adds a term in δ, which no noise can lower."""
        return self.epsilon_of(np.full(len(ORDERS), self.epsilon / 10)) < self.epsilon

    @property
    def most_samples(self) -> int:
        return math.ceil(round(1 / self.delta, 6)) - 1

    def check_covers(self, samples: int) -> None:
        if samples > self.most_samples:
            raise ConfigError(
                f"epsilon cannot be honoured: a node may hold {samples:,} samples, and "
                f"delta={self.delta:g} would let one of them out whole. Lower it to well under "
                f"{1 / samples:.1g}."
            )

    def best_order(self, rate: float) -> int:
        cost = self.steps * cost_of(rate, self.noise(rate))
        return min(ORDERS, key=lambda order: self.epsilon_of(cost, (order,)))

    def epsilon_of(self, cost: Vector, orders: tuple[int, ...] = ORDERS) -> float:
        from dp_accounting.rdp import compute_epsilon

        return float(compute_epsilon(orders, cost[np.isin(ORDERS, orders)], self.delta)[0])

    def spent(self, epsilon: float, steps: int, stopped: str) -> Spent:
        return Spent(
            epsilon=epsilon, budget=self.epsilon, delta=self.delta, steps=steps, stopped=stopped
        )


@lru_cache(maxsize=4096)
def cost_of(rate: float, noise: float) -> Vector:
    """Return that of one step. It must not be written to."""
    from dp_accounting.rdp import RdpAccountant

    # Rounding can take a tiny divergence below 0, which the library would read as no cost at all.
    cost: Vector = RdpAccountant(ORDERS).compose(_steps(rate, 1, noise)).rdp.clip(min=0)
    return cost


@lru_cache(maxsize=4096)
def _calibrated(budget: Budget, rate: float, orders: tuple[int, ...]) -> float:
    from dp_accounting import LowerEndpointAndGuess, calibrate_dp_mechanism
    from dp_accounting.rdp import RdpAccountant

    noise = calibrate_dp_mechanism(
        partial(RdpAccountant, orders),
        partial(_steps, rate, budget.steps),
        budget.epsilon,
        budget.delta,
        LowerEndpointAndGuess(0.001, 1),
        tol=1e-5,
    )
    # With a margin, so that rounding in a sum of costs cannot refuse the last step.
    return float(math.ceil(noise * 1e4 + 0.5) / 1e4)


def _steps(rate: float, count: int, noise: float) -> Any:
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, SelfComposedDpEvent

    return SelfComposedDpEvent(PoissonSampledDpEvent(rate, GaussianDpEvent(noise)), count)
