"""What the kinds share whose nodes take gradients on samples that the run has read."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.optimiser import ADAM, ADAM_RATE, ADAMW, SGD, Adam, Optimiser
from bridge_flower.attacks.base import Poison, Query
from bridge_flower.attacks.poison import Poisoner, trigger_version
from bridge_flower.attacks.triggers import Tokens
from bridge_flower.common import AUTO, ConfigError, Indices, Purpose, State, Vector, require, stream
from bridge_flower.common.gpu import download, open_gpu, upload
from bridge_flower.data.datasets import DATASETS
from bridge_flower.data.samples import Dataset, Samples
from bridge_flower.data.trusted import OWN, TrustedSamples, set_aside
from bridge_flower.privacy.accounting import ALL_SPENT, Budget, Spent, cost_of
from bridge_flower.tasks.base import (
    BackdoorUntested,
    Job,
    Scores,
    States,
    Task,
    Unrepairable,
    check_same_on_devices,
)
from bridge_flower.tasks.models.rates import private_rate
from bridge_flower.tasks.private import PrivateBatch, counted, sampling_rate, steps_in
from bridge_flower.tasks.trainer import Trainer

ATTACKERS_BATCH = 128
"""How many of the honest nodes' samples give a white-box attack its gradient."""
TEXTS_BATCH = 32
"""That number for a backdoor in text, where it would cost more than all the honest training."""


class SampleTask(Task):
    """A subclass gives the model."""

    @cached_property
    def trainer(self) -> Trainer:
        config, data = self.config, self.data
        shards, trusted = self._apart(self.split(data))
        shards = shards * (config.nodes if self.own_data else 1)
        batch_size = config.batch_size
        if self.algorithm.pools_data:
            honest = [rows for node, rows in enumerate(shards) if node not in self.adversary.faulty]
            shards = [np.concatenate(honest)] * config.nodes
            batch_size *= len(honest)  # as many samples a round as they would see together
        decay = config.weight_decay if config.optimizer in (SGD, ADAM) else 0.0
        parts = shards, batch_size, decay, config.seed, config.local_steps, config.metric
        trainer = self._trainer_class()(data, self.model, *parts, trusted)
        if trusted and trainer.layout.shapes[-1] != (data.classes,):
            trusted.check_has_classes(data)
        if config.budget:
            self._check_private(config.budget, max(map(len, shards)))
        return trainer

    @property
    def shards(self) -> Sequence[Indices] | Mapping[int, Indices]:
        return self.trainer.shards

    def usual_keys(self) -> dict[str, object]:
        if self.config.learning_rate != AUTO:
            return {}
        if self.config.optimizer in (ADAM, ADAMW):
            return {"learning_rate": ADAM_RATE}
        if self.config.optimizer != SGD:
            return {}
        if budget := self.config.budget:
            rate: float | None = private_rate(budget, self.config.clip_norm)
        else:
            rate = self._usual_rate()
        return {"learning_rate": self._for_algorithm(rate)} if rate else {}

    def untrained(self) -> Vector:
        for attack in self.adversary.poisons:  # one that does not suit the data stops the run early
            self.poisoner(attack)
        return self.trainer.initial()

    def poisoner(self, attack: Poison) -> Poisoner:
        if attack not in self._poisoners:
            self._poisoners[attack] = self.trainer.poisoner(attack)
        return self._poisoners[attack]

    def objective(self, node: int, round: int) -> Objective:
        attack, trainer = self.adversary.attack_of(node, round), self.trainer
        if isinstance(attack, Poison):
            poisoner, place = self.poisoner(attack), self.adversary.place_of(node)
            trainer = trainer.poisoned(node, lambda: poisoner.of_attacker(*place))
        batch = trainer.objective(node, round)
        if not (budget := self.config.budget):
            return batch
        assert self.ledger or self.device_node is None
        return PrivateBatch(trainer, node, batch, budget, self.config.clip_norm, self.ledger)

    def completed(self, state: State) -> State:
        return (counted(0) if self.config.budget else {}) | state

    def spent(self, states: States) -> Spent:
        if self.ledger:
            return self.ledger.spent()
        budget, each = self.config.budget, []
        assert budget
        for node in states.keys() - self.adversary.faulty - {self.server}:
            rate, steps = sampling_rate(self.trainer, node), steps_in(states[node])
            each.append((budget.epsilon_of(steps * cost_of(rate, budget.noise(rate))), steps))
        epsilon, steps = max(each)
        return budget.spent(epsilon, steps, ALL_SPENT * (steps >= budget.steps))

    def optimiser(self) -> Optimiser:
        config = self.config
        if config.optimizer == SGD:
            return Optimiser(*self._optimiser_keys)
        return Adam(*self._optimiser_keys, config.weight_decay * (config.optimizer == ADAMW))

    def attackers_gradient(self, query: Query) -> Vector:
        """Take it on a random batch of all the honest nodes' samples."""
        poison = self.poisoner(query.poison).with_trigger(query.trigger) if query.poison else None
        rows = self._attackers_rows(poison, query.rng)
        w = upload(query.w, open_gpu(self.config.device))
        trainer = self.trainer.at({query.attacker: dict(query.state)})
        return download(trainer.gradient_on(rows, w, poison, (query.attacker, query.round)))

    def attackers_trigger(self, query: Query) -> Vector:
        """It is tuned on the same samples for every receiver, so that their triggers stay alike."""
        from bridge_flower.tasks.pytorch.data.stream import batch_of
        from bridge_flower.tasks.torch_state import seeded
        from bridge_flower.tasks.tuning import tuned

        assert query.poison
        poison, train = self.poisoner(query.poison).with_trigger(query.trigger), self.data.train
        assert poison.trigger
        rng = stream(self.config.seed, Purpose.TRIGGER, round=query.round)
        rows, seed = self._attackers_rows(poison, rng)[::2], int(rng.integers(2**31))
        trainer = self.trainer.at({query.attacker: dict(query.state)})
        module, batch = trainer.module_of(query.w, query.attacker), batch_of(train, rows, seed)
        with seeded(seed):
            values = tuned(poison.trigger, poison.target, module, batch, train.white)
        return values.ravel().astype(query.w.dtype)

    def with_members(self, names: Sequence[Hashable]) -> Self:
        """Nodes beyond those of the config take the founders' shares of a data set in turn."""
        shards = [self.shards[node % self.config.nodes] for node in range(len(names))]
        moved = super().with_members(names)
        vars(moved).update(trainer=replace(self.trainer, shards=shards))
        return moved

    def with_samples(self, data: Dataset) -> Self:
        return replace(self, loaded=data).with_members(self.names)

    def evaluate(self, states: States, round: int) -> Scores:
        """Until the last round, only on a fixed sample of the test set."""
        nodes, trainer = self.reported(states), self.trainer.at(states)
        ws = [states[node]["w"] for node in nodes]
        if self._has_no_score:  # its loss only says whether it has diverged
            losses = [0 if np.isfinite(download(w)).all() else np.nan for w in ws]
            return Scores(np.array(losses, float), np.full(len(ws), np.nan), [])
        is_last = round == self.config.rounds
        with np.errstate(all="ignore"):
            return trainer.evaluate(ws, 0 if is_last else self.config.eval_samples, nodes, is_last)

    def backdoor_success(self, attack: Poison, states: States, of: States | None = None) -> float:
        if self._has_no_score:
            raise BackdoorUntested("Under epsilon, only a test file is tested on.")
        tuned, of = self.adversary.tuned_trigger(attack, states), of or states
        poisoner = self.poisoner(attack).with_trigger(tuned)
        if self.own_data:
            check_same_on_devices(poisoner)
        elif poisoner.source is not None and self.adversary.active:
            attackers = [n for n in self.adversary.order if self.adversary.attack_of(n) == attack]
            labels = self.data.train.labels
            if not any(poisoner.source in labels[self.shards[n]] for n in attackers):
                raise BackdoorUntested("No attacker has a sample of the class `source`.")
        nodes = self.reported(of)
        return self.trainer.at(of).success_of(poisoner, [of[n]["w"] for n in nodes], nodes)

    def repair_job(self, node: int, states: States) -> Job[State]:
        if not self.data.classes:
            raise Unrepairable("The repair needs classes, one for each sample.")
        from bridge_flower.tasks.pytorch.data.stream import batch_of
        from bridge_flower.tasks.pytorch.module.copying import vector_of

        trainer, w, seed = self.trainer.at(states), states[node]["w"], self.config.seed
        trusted = trainer.trusted
        assert trusted
        samples = [batch_of(trusted.samples, rows, seed) for rows in trusted.batches(seed, node)]
        module = trainer.module_of(upload(w, open_gpu(self.config.device)), node)
        rest = states[node] | trainer.fixed_state(w, node)
        return Job(module, samples, lambda new: rest | {"w": vector_of(new).astype(w.dtype)})

    @property
    def identity(self) -> dict[str, Any]:
        is_users = self.own_data or (self.loaded and self.reads_users_data)
        identity: dict[str, Any] = {"data": self.data.train.digest()} if is_users else {}
        if self.loaded and self.device_node is None:
            identity |= trigger_version(map(self.poisoner, self.adversary.backdoors))
        return identity | ({"trusted": file.digest()} if (file := self._trusted_file) else {})

    @property
    def trusted(self) -> int | str:
        return len(file) if (file := self._trusted_file) else super().trusted

    @property
    def has_public_data(self) -> bool:
        config = self.config
        return config.dataset in DATASETS and not (self.own_data or self.own_reader(config))

    @property
    def legend(self) -> dict[str, Any]:
        return dict(self.data.legend)

    @property
    @abstractmethod
    def data(self) -> Dataset: ...

    @property
    @abstractmethod
    def model(self) -> Any: ...

    @property
    def _has_no_score(self) -> bool:
        return bool(self.config.budget) and self.data.test is self.data.train

    def _check_private(self, budget: Budget, most_samples: int) -> None:
        require("dp_accounting", "epsilon")
        config, data = self.config, self.data
        is_public, is_apart = self.has_public_data, self.own_data or data.owners
        budget.check_covers(most_samples)
        if not budget.is_in_reach:
            reason = f"the accountant cannot show so little at delta={budget.delta:g}. Raise either"
        elif config.trusted == OWN or (config.trusted and not (data.trusted or is_public)):
            reason = (
                f"trusted={config.trusted} uses a node's samples without noise. Name a file of "
                "trusted samples that need no privacy"
            )
        elif self.ledger and config.partition != "iid" and not (is_public or is_apart):
            reason = f"partition={config.partition} shares the samples out by their labels. Use iid"
        else:
            return
        raise ConfigError(f"epsilon cannot be honoured: {reason}.")

    def _attackers_rows(self, poison: Poisoner | None, rng: np.random.Generator) -> Indices:
        pool, is_text = self._honest_rows, poison and isinstance(poison.trigger, Tokens)
        return pool[rng.integers(len(pool), size=TEXTS_BATCH if is_text else ATTACKERS_BATCH)]

    def _trainer_class(self) -> type[Trainer]:
        return Trainer

    @abstractmethod
    def _usual_rate(self) -> float | None:
        """Return SGD's learning rate, unless it depends on the data."""

    def _apart(self, shards: list[Indices]) -> tuple[list[Indices], TrustedSamples | None]:
        """Return the rows that each node trains on, and the samples that it trusts."""
        data, count = self.data, self.config.trusted
        if data.trusted:
            return shards, TrustedSamples(data.trusted, [np.arange(len(data.trusted))])
        if count == OWN:
            return shards, TrustedSamples(data.train, shards)
        if not count:
            return shards, None
        rows = set_aside(data, shards, int(count), self.config.seed)
        rest = [shard[~np.isin(shard, rows)] for shard in shards]
        return rest, TrustedSamples(data.train, [rows])

    @property
    def _trusted_file(self) -> Samples | None:
        """None until it is loaded, which on the server of real devices is never."""
        return self.loaded.trusted if self.loaded else None

    def _for_algorithm(self, rate: float) -> float:
        return float(f"{rate * self.algorithm.rate_factor:.3g}")

    def _described(self, model: str, source: str = "") -> str:
        config, data = self.config, self.loaded
        if self.own_data or (config.data_schema and not data):
            return f"{model} on {Path(self.own_data).name or 'the data of each device'}"
        notes = [config.partition]
        if data:
            kind = f"{data.classes} classes" if data.classes else config.problem
            by_file = data.owners and "sites" not in data.legend
            notes = [kind] * (kind != AUTO) + (["a file for each node"] if by_file else notes)
        return f"{model} on {source or Path(config.dataset).name} ({', '.join(notes)})"

    @property
    def _optimiser_keys(self) -> tuple[float, bool, int, float, bool]:
        config, on_star = self.config, self.server is not None
        return config.momentum, config.nesterov, config.local_steps, config.l1, on_star

    @cached_property
    def _poisoners(self) -> dict[Poison, Poisoner]:
        return {}

    @cached_property
    def _honest_rows(self) -> Indices:
        honest = sorted(set(range(self.config.nodes)) - self.adversary.faulty)
        return np.concatenate([self.shards[node] for node in honest])
