"""What a device has spent of its privacy budget, in all its runs."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bridge_flower.common import ConfigError, Vector, os_errors, parse_json
from bridge_flower.common.durable import write_whole
from bridge_flower.privacy.accounting import ALL_SPENT, ORDERS, Budget, Spent, cost_of

FORMAT = 1
_BLOCKS, _LEAST_BLOCK = 100, 16
"""A write pays ahead for at most a hundredth of the budget's steps, or for 16 if that is more."""


class _Account(NamedTuple):
    steps: int = 0
    cost: Vector = np.zeros(len(ORDERS))

    def after(self, steps: int, cost: Vector) -> "_Account":
        return _Account(self.steps + steps, self.cost + steps * cost)


class Ledger:
    """A step is on the disk, in two copies, before it is taken. While closed, it allows none.

    Steps are paid for in blocks, and what is left of a block is given back at a clean end. So a
    crash can only overstate what was spent.

    The sampling rate may change from step to step. The budget is therefore held at one Rényi order,
    chosen before the first step, at which costs add up even if each step depends on what came
    before (Feldman and Zrnic, NeurIPS 2021).
    """

    def __init__(self, budget: Budget) -> None:
        self.budget, self.stopped = budget, ""
        self._files: list[Path] = []
        self._spent = self._paid = _Account()
        self._order, self._block, self._is_lost = 0, 1, False

    @contextmanager
    def opened(self, path: Path, rate: float, shown: int | None = None) -> Iterator[None]:
        """The caller holds a lock. `shown` is the most steps that any summary of the node shows."""
        files = ledger_files(path)
        copies = [copy for file in files if (copy := _read(file))]
        is_new = shown is None and not any(map(Path.exists, files))
        account, orders = max(copies, key=lambda copy: copy[0].steps, default=(_Account(), {}))
        self._is_lost = not is_new and (not copies or account.steps < (shown or 0))
        self._spent = self._paid = account._replace(steps=max(account.steps, shown or 0))
        self._order = orders.get(self._terms) or self.budget.best_order(rate)
        self._files, self._block = files, 1
        try:
            if self._is_lost:
                self.stopped = f"its ledger {path.name} is damaged or lost, and counts as spent"
            elif is_new:
                with os_errors(f"Cannot write {path}", "Choose another out."):
                    self._write(account)
            self.is_spent(rate)
            yield
        finally:
            if self._paid.steps > self._spent.steps:
                with suppress(OSError):
                    self._write(self._spent)
            self._files = []

    def is_spent(self, rate: float) -> bool:
        """Say whether one more step at this sampling rate would exceed the budget."""
        if not self._files or self._is_lost:
            return self._is_lost
        if is_spent := not self._affords(1, rate):
            self.stopped = ALL_SPENT
        return is_spent

    def charge(self, rate: float) -> float | None:
        """Pay for a step, and return its noise multiplier, or None if it may not be taken."""
        if not self._files or self.is_spent(rate):
            return None
        cost = cost_of(rate, noise := self._noise(rate))
        spent = self._spent.after(1, cost)
        if spent.steps > self._paid.steps or (spent.cost > self._paid.cost).any():
            while not self._affords(self._block, rate):
                self._block //= 2
            paid = spent
            for _ in range(self._block - 1):  # one by one, to round as the steps will
                paid = paid.after(1, cost)
            try:
                self._write(paid)
            except OSError as error:
                self.stopped = f"it cannot write its ledger ({error.strerror})"
                return None
            # Blocks start small, so that a device which keeps crashing loses little.
            self._block = min(2 * self._block, max(_LEAST_BLOCK, self.budget.steps // _BLOCKS))
        self._spent, self.stopped = spent, ""
        self.is_spent(rate)
        return noise

    def spent(self) -> Spent:
        """Any thread may ask."""
        budget, (steps, cost) = self.budget, self._spent
        epsilon = max(budget.epsilon_of(cost), budget.epsilon * self._is_lost)
        return budget.spent(epsilon, steps, self.stopped)

    @property
    def _terms(self) -> str:
        return f"{self.budget.epsilon} {self.budget.delta}"

    def _noise(self, rate: float) -> float:
        return self.budget.noise(rate, (self._order,))

    def _affords(self, steps: int, rate: float) -> bool:
        cost = self._spent.after(steps, cost_of(rate, self._noise(rate))).cost
        return self.budget.epsilon_of(cost, (self._order,)) <= self.budget.epsilon

    def _write(self, account: _Account) -> None:
        self._paid = self._spent  # if this fails halfway, the disk is sure to hold no less
        body = {
            "format": FORMAT,
            "steps": account.steps,
            "rdp": dict(zip(map(str, ORDERS), account.cost.tolist(), strict=True)),
            "order": {self._terms: self._order},
        }
        for file in self._files:
            write_whole(file, json.dumps(body | {"checksum": _checksum(body)}, indent=1).encode())
        self._paid = account


def ledger_files(path: Path) -> list[Path]:
    return [path, path.with_name(f"{path.name}.copy")]


def _read(file: Path) -> tuple[_Account, dict[str, int]] | None:
    """Return the account, and the order for its ε and δ, or None if it is missing or damaged."""
    try:
        body = parse_json(file.read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(body, dict) or body.pop("checksum", None) != _checksum(body):
        return None
    if body["format"] != FORMAT:
        raise ConfigError(f"{file} is from a later version of bridge-flower. Upgrade this one.")
    cost = np.array([body["rdp"][str(order)] for order in ORDERS])
    return _Account(body["steps"], cost), body["order"]


def _checksum(body: object) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()[:16]
