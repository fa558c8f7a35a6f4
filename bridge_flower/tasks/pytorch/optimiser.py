"""A task's own torch optimiser. What it remembers is packed into each node's state."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.optimiser import Adaptive
from bridge_flower.common import ConfigError, State, Vector, users_code
from bridge_flower.common.gpu import as_tensor, held_as, is_tensor
from bridge_flower.common.layout import Layout
from bridge_flower.tasks.private import PrivateBatch
from bridge_flower.tasks.pytorch.module.model import STEPPING, Effects, TorchModel
from bridge_flower.tasks.pytorch.state.packing import packed, unpacked
from bridge_flower.tasks.pytorch.trainer import ModuleBatch
from bridge_flower.tasks.torch_state import seeded

LAYOUT, TENSORS = "optimizer.layout", "optimizer.tensors"
"""The optimiser's `state_dict` as JSON, and the bytes of its tensors. Both start empty."""

_TRIAL_STEPS = 12
"""Enough to show a counter such as Lookahead's, which acts at every fifth to tenth step."""


@dataclass(frozen=True)
class TasksOptimiser(Adaptive):
    """Makes the optimiser anew for each step, so that nothing passes from one node to another."""

    model: TorchModel = field(kw_only=True)

    @cached_property
    def averages(self) -> bool:
        groups = make_optimiser(self.model).param_groups
        return any(group.get("momentum") or group.get("betas") for group in groups)

    def start(self, w: Vector) -> State:
        return dict.fromkeys([LAYOUT, TENSORS], np.zeros(0, np.uint8))

    def descend(self, state: State, y: Vector, objective: Objective, rate: float) -> State:
        assert isinstance(objective, ModuleBatch | PrivateBatch)
        seed = self.model.seed_of(objective.draw, STEPPING)
        with seeded(seed, y.device if is_tensor(y) else None):  # type: ignore[arg-type]
            optimiser, pieces = self._restored(state, y, rate)

            def measure(batch: Objective, w: Vector | None = None) -> Tensor | None:
                gradient = batch.gradient(_joined(pieces, y) if w is None else w)
                # The loss, and which rows got a gradient, would tell of a private batch.
                effects = objective.effects if isinstance(objective, ModuleBatch) else Effects()
                _give(pieces, gradient, effects, self._takes_sparse)
                return effects.loss

            w = y if self.from_screened else state["w"]
            for step in range(self.local_steps):
                batch = objective.following(step) if step else objective
                with users_code("A step of the task's optimizer"):
                    _step(optimiser, partial(measure, batch), w)
                w = _joined(pieces, y)
            return {"w": w} | _entries(optimiser, y)

    def check(self, is_private: bool = False) -> None:
        """Refuse an optimiser that cannot step, or whose steps a `state_dict` cannot carry on."""
        if is_private and _needs_closure(make_optimiser(self.model)):
            raise ConfigError(
                "epsilon cannot be honoured: the task's optimizer needs the loss, by a closure. "
                "Choose one that needs only the gradient."
            )
        is_torchs = type(make_optimiser(self.model)).__module__.startswith("torch.optim")
        sparse = self._takes_sparse and not is_private  # the noise is dense
        rehearsed = partial(self._rehearsed, sparse, 1 if is_torchs else _TRIAL_STEPS)
        kept = rehearsed(rebuilt=False)
        if not (is_torchs or np.allclose(kept, rehearsed(rebuilt=True), 1e-5, 1e-7, True)):
            raise ConfigError(
                "The task's optimizer does not take the same steps when it is made again from its "
                "state_dict, which is all that a node keeps of it. Have it remember everything "
                "in self.state, and draw from torch's global generator."
            )

    @cached_property
    def _takes_sparse(self) -> bool:
        """Some need a sparse gradient as it is. Others, such as Adam, get it as a dense one."""
        if all(rows is None for rows in self.model.first_step.rows.values()):
            return False
        try:
            self._rehearsed(True, 1, rebuilt=False)
        except ConfigError:
            return False
        return True

    def _rehearsed(self, sparse: bool, steps: int, rebuilt: bool) -> Vector:
        """Return where some steps lead on the loss ‖w‖² / 2."""
        w, rate = self.model.initial(), float(make_optimiser(self.model).param_groups[0]["lr"])
        effects = Effects(rows=self.model.first_step.rows)

        def measure(at: Vector | None = None) -> Tensor:
            _give(pieces, now := _joined(pieces, w), effects, sparse)
            return torch.tensor(now @ now / 2)

        state = self.start(w)
        for step in range(steps):
            with seeded(step), users_code("A step of the task's optimizer"):
                if rebuilt or not step:
                    optimiser, pieces = self._restored(state, w, rate)
            with seeded(step), users_code("A step of the task's optimizer"):
                _step(optimiser, measure, w)
            w, state = _joined(pieces, w), _entries(optimiser, w)
        return w

    def _restored(self, state: State, y: Vector, rate: float) -> tuple[Any, list[Tensor]]:
        """Return the optimiser, and the float32 tensors that it steps in place of the module's."""
        optimiser, trained = make_optimiser(self.model), self.model.trained.values()
        parts = zip(trained, self.model.layout.split(as_tensor(y)), strict=True)
        twins = {p: part.clone().requires_grad_() for p, part in parts}
        for group in optimiser.param_groups:
            group["params"][:] = [twins[p] for p in group["params"] if p in twins]
            group.pop("param_names", None)
        entries = [(twins.get(key, key), value) for key, value in optimiser.state.items()]
        optimiser.state = defaultdict(
            dict, {key: value for key, value in entries if getattr(key, "requires_grad", True)}
        )
        rates = [float(group["lr"]) for group in optimiser.param_groups]
        layout = state[LAYOUT]
        saved = unpacked(layout, state[TENSORS]) if len(layout) else optimiser.state_dict()
        with users_code("Restoring the task's optimizer"):
            optimiser.load_state_dict(saved)
        for group, own in zip(optimiser.param_groups, rates, strict=True):
            group["lr"] = rate * (own / rates[0])
        return optimiser, list(twins.values())


def make_optimiser(model: TorchModel) -> Any:
    """A class is given the trainable parameters, and any other function is given the module."""
    make: Any = model.task.optimizer
    if isinstance(make.func if isinstance(make, partial) else make, type):
        given, argument = "parameters", list(model.trained.values())
    else:
        given, argument = "module", model.module  # type: ignore[assignment]
    with users_code(f"The task's optimizer, which is given the {given},"):
        made = make(argument)
        if isinstance(made, torch.optim.Optimizer) and float(made.param_groups[0]["lr"]) > 0:
            return made
    raise ConfigError("The task's optimizer must make a torch optimiser whose first lr is above 0.")


def _step(optimiser: Any, measure: Callable[..., object], w: Vector) -> None:
    """`measure` sets the gradients: at a vector, or else where the optimiser has got to."""
    if _needs_closure(optimiser):
        optimiser.step(measure)
    else:
        measure(w)
        optimiser.step()


def _needs_closure(optimiser: Any) -> bool:
    closure = inspect.signature(optimiser.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _give(pieces: list[Tensor], gradient: Vector, effects: Effects, sparse: bool) -> None:
    """Leave the tensors as `backward` would have left the module's own."""
    layout = Layout.of(piece.shape for piece in pieces)
    for piece, part in zip(pieces, layout.split(as_tensor(gradient)), strict=True):
        piece.grad = part
    for number, rows in effects.rows.items():
        dense: Any = (piece := pieces[number]).grad
        if rows is None:
            piece.grad = None  # so that it neither decays nor moves by momentum
        elif sparse:
            values = dense[tuple(rows)]
            piece.grad = torch.sparse_coo_tensor(rows, values, dense.shape, check_invariants=False)
    if effects.shift is not None:
        for piece, part in zip(pieces, layout.split(as_tensor(effects.shift)), strict=True):
            piece.data.add_(part)


def _joined(pieces: list[Tensor], like: Vector) -> Vector:
    return held_as(torch.cat([piece.detach().flatten() for piece in pieces]), like)


def _entries(optimiser: Any, like: Vector) -> State:
    with users_code("Saving the state of the task's optimizer"):
        return dict(zip((LAYOUT, TENSORS), packed(optimiser.state_dict(), like), strict=True))
