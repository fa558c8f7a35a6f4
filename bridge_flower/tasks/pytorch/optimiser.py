"""A task's own torch optimiser. What it remembers is packed into each node's state."""

import inspect
import json
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.optimiser import Adaptive, State
from bridge_flower.common import ConfigError, Vector, users_code
from bridge_flower.gpu import as_tensor, download, held_as, is_tensor
from bridge_flower.tasks.pytorch.model import STEPPING, TorchModel
from bridge_flower.tasks.task import Batch
from bridge_flower.tasks.torch_state import repeatable

LAYOUT, TENSORS = "optimizer.layout", "optimizer.tensors"
"""The optimiser's `state_dict` as JSON, and the bytes of its tensors. Both start empty."""


@dataclass(frozen=True)
class TasksOptimiser(Adaptive):
    """Makes the optimiser anew for each step, so that nothing passes from one node to another."""

    model: TorchModel = field(kw_only=True)

    @cached_property
    def _averages(self) -> bool:
        groups = make_optimiser(self.model).param_groups
        return any(group.get("momentum") or group.get("betas") for group in groups)

    def start(self, w: Vector) -> State:
        return dict.fromkeys([LAYOUT, TENSORS], np.zeros(0, np.uint8))

    def descend(self, state: State, y: Vector, objective: Objective, rate: float) -> State:
        assert isinstance(objective, Batch)
        seed = self.model.seed_of(objective.draw, STEPPING)
        with repeatable(seed, y.device if is_tensor(y) else None):  # type: ignore[arg-type]
            optimiser, pieces = self._restored(state, y, rate)

            def measure(objective: Objective, w: Vector) -> None:
                gradient = as_tensor(objective.gradient(w)).split([p.numel() for p in pieces])
                for piece, part in zip(pieces, gradient, strict=True):
                    piece.grad = part.view(piece.shape)

            def reached() -> Vector:
                return held_as(torch.cat([piece.detach().flatten() for piece in pieces]), y)

            def closure(objective: Objective) -> float:
                measure(objective, w := reached())
                return objective.loss(w)

            w = y if self.from_screened else state["w"]
            for step in range(self.local_steps):
                batch = objective.following(step)
                with users_code("A step of the task's optimizer"):
                    if _needs_closure(optimiser):
                        optimiser.step(partial(closure, batch))
                    else:
                        measure(batch, w)
                        optimiser.step()
                w = reached()
            return {"w": w} | _packed(optimiser.state_dict(), y)

    def _restored(self, state: State, y: Vector, rate: float) -> tuple[Any, list[Tensor]]:
        """Return the optimiser, and the float32 tensors that it steps in place of the module's."""
        optimiser, trained = make_optimiser(self.model), self.model.trained.values()
        parts = zip(trained, as_tensor(y).split([p.numel() for p in trained]), strict=True)
        twins = {p: part.view(p.shape).clone().requires_grad_() for p, part in parts}
        for group in optimiser.param_groups:
            group["params"][:] = [twins[p] for p in group["params"] if p in twins]
            group.pop("param_names", None)
        entries = [(twins.get(key, key), value) for key, value in optimiser.state.items()]
        optimiser.state = defaultdict(
            dict, {key: value for key, value in entries if getattr(key, "requires_grad", True)}
        )
        rates = [float(group["lr"]) for group in optimiser.param_groups]
        saved = _unpacked(state) if len(state[LAYOUT]) else optimiser.state_dict()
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


def _needs_closure(optimiser: Any) -> bool:
    closure = inspect.signature(optimiser.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _packed(saved: dict[str, Any], like: Vector) -> State:
    chunks = [torch.zeros(0, dtype=torch.uint8, device=like.device)]

    def described(value: Any) -> Any:
        if isinstance(value, Tensor):
            dtype = str(value.dtype).removeprefix("torch.")
            if not value.ndim:
                return ["number", dtype, value.item()]
            chunks.append(value.detach().contiguous().view(-1).view(torch.uint8))
            return ["tensor", dtype, value.shape, len(chunks[-1])]
        if isinstance(value, dict):
            return ["dict", [[key, described(each)] for key, each in value.items()]]
        if isinstance(value, list | tuple):
            return ["list" if isinstance(value, list) else "tuple", list(map(described, value))]
        return value

    with users_code("Saving the state of the task's optimizer"):
        layout: Any = np.frombuffer(json.dumps(described(saved)).encode(), np.uint8)
    return {LAYOUT: layout, TENSORS: held_as(torch.cat(chunks), like)}


def _unpacked(state: State) -> Any:
    rest = as_tensor(state[TENSORS])

    def rebuilt(value: Any) -> Any:
        nonlocal rest
        match value:
            case ["number", dtype, number]:
                return torch.tensor(number, dtype=getattr(torch, dtype))
            case ["tensor", dtype, shape, size]:
                chunk, rest = rest[:size], rest[size:]
                return chunk.clone().view(getattr(torch, dtype)).view(shape)
            case ["dict", pairs]:
                return {key: rebuilt(each) for key, each in pairs}
            case [kind, members]:
                return (list if kind == "list" else tuple)(map(rebuilt, members))
        return value

    return rebuilt(json.loads(download(state[LAYOUT]).tobytes()))
