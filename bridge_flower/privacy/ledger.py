"""What a device has spent of its privacy budget, in all its runs."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bridge_flower.common import ConfigError, Vector, os_errors, parse_json
from bridge_flower.common.durable import write_whole
from bridge_flower.privacy.accounting import ALL_SPENT, ORDERS, Budget, Spent, cost_of

FORMAT = 1
_BLOCKS, _LEAST_BLOCK = 100, 16
"""A write pays ahead for at most a hundredth of the budget's steps, or for 16 if that is more."""


class _Terms(NamedTuple):
    """Those under which some steps are taken."""

    order: int
    """That of the first step."""
    delta: float
    """The lowest."""
    epsilon: float
    """It is 0 if the keys were not the same for all."""

    def joined(self, later: "_Terms") -> "_Terms":
        is_same = (self.delta, self.epsilon) == (later.delta, later.epsilon)
        return self if is_same else _Terms(self.order, min(self.delta, later.delta), 0)


class _Account(NamedTuple):
    steps: int = 0
    cost: Vector = np.zeros(len(ORDERS))
    terms: _Terms | None = None

    def after(self, steps: int, cost: Vector, terms: _Terms) -> "_Account":
        return _Account(self.steps + steps, self.cost + steps * cost, terms)

    def joined(self, other: "_Account") -> "_Account":
        """Either copy may lag behind the other."""
        if not (self.terms and other.terms):
            return self if self.terms else other
        cost = np.maximum(self.cost, other.cost)
        return _Account(max(self.steps, other.steps), cost, self.terms.joined(other.terms))


class Ledger:
    """A step is on the disk, in every copy, before it is taken. While closed, it allows none.

    Steps are paid for in blocks, and what is left of a block is given back at a clean end. So a
    crash can only overstate what was spent.

    The sampling rate and the keys may change from step to step. The budget is therefore held for
    good at one Rényi order, chosen before the first step, at which costs add up even if each step
    depends on what came before (Feldman and Zrnic, NeurIPS 2021).
    """

    def __init__(self, budget: Budget) -> None:
        self.budget, self.stopped = budget, ""
        self._files: Sequence[Path] = []
        self._spent = self._paid = _Account()
        self._terms = _Terms(0, budget.delta, budget.epsilon)
        self._block, self._is_lost = 1, False

    @contextmanager
    def opened(
        self,
        files: Sequence[Path],
        rate: float,
        shown: int | None = None,
        read_only: Sequence[Path] = (),
    ) -> Iterator[None]:
        """The caller holds the locks. `shown` is the most steps that a summary shows."""
        copies = {file: copy for file in (*read_only, *files) if (copy := _read(file))}
        is_new = shown is None and not read_only and not any(map(Path.exists, files))
        account = reduce(_Account.joined, copies.values(), _Account())
        self._is_lost = not is_new and (not copies or account.steps < (shown or 0))
        self._spent = self._paid = account._replace(steps=max(account.steps, shown or 0))
        if terms := account.terms:
            self._terms = terms.joined(self._terms)
        else:
            self._terms = self._terms._replace(order=self.budget.best_order(rate))
        self.budget = replace(self.budget, delta=self._terms.delta)
        self._files, self._block = files, 1
        try:
            if self._is_lost:
                self.stopped = (
                    f"its ledger {files[-1].name} is damaged or lost, and counts as spent"
                )
            elif not all(file in copies and copies[file].steps == account.steps for file in files):
                with os_errors("Cannot write the privacy ledger"):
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
        spent = self._spent.after(1, cost, self._terms)
        if spent.steps > self._paid.steps or (spent.cost > self._paid.cost).any():
            while not self._affords(self._block, rate):
                self._block //= 2
            paid = spent
            for _ in range(self._block - 1):  # one by one, to round as the steps will
                paid = paid.after(1, cost, self._terms)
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
        """Any thread may ask. Keys may be edited on seeing a result, and then one order holds."""
        budget, (steps, cost, terms) = self.budget, self._spent
        epsilon = budget.epsilon_of(cost, self._held_at if terms and not terms.epsilon else ORDERS)
        return budget.spent(max(epsilon, budget.epsilon * self._is_lost), steps, self.stopped)

    @property
    def _held_at(self) -> tuple[int]:
        return (self._terms.order,)

    def _noise(self, rate: float) -> float:
        return self.budget.noise(rate, self._held_at)

    def _affords(self, steps: int, rate: float) -> bool:
        budget, cost = self.budget, self._spent.cost
        # After an edit, no noise may be enough at this order.
        if cost.any() and budget.epsilon_of(cost, self._held_at) >= budget.epsilon:
            return False
        cost = cost + steps * cost_of(rate, self._noise(rate))
        return budget.epsilon_of(cost, self._held_at) <= budget.epsilon

    def _write(self, account: _Account) -> None:
        self._paid = self._spent  # if this fails halfway, the disk is sure to hold no less
        body = {
            "format": FORMAT,
            "steps": account.steps,
            "rdp": dict(zip(map(str, ORDERS), account.cost.tolist(), strict=True)),
            "terms": account.terms and account.terms._asdict(),
        }
        text = json.dumps(body | {"checksum": _checksum(body)}, indent=1)
        for file in self._files:
            try:
                file.parent.mkdir(exist_ok=True)
                write_whole(file, text.encode())
            except FileNotFoundError:  # an export may be replacing the data's folder
                if file == self._files[-1]:
                    raise
        self._paid = account


def _read(file: Path) -> _Account | None:
    """Return None if it is missing or damaged."""
    try:
        body = parse_json(file.read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(body, dict) or body.pop("checksum", None) != _checksum(body):
        return None
    if body["format"] != FORMAT:
        raise ConfigError(f"{file} is from a later version of bridge-flower. Upgrade this one.")
    cost = np.array([body["rdp"][str(order)] for order in ORDERS])
    return _Account(body["steps"], cost, body["terms"] and _Terms(**body["terms"]))


def _checksum(body: object) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()[:16]
