"""Poisoning an app's training and measuring a backdoor in its evaluation, with proof of both."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import numpy as np

from bridge_flower.attacks.base import Labelled, Poison
from bridge_flower.attacks.poison import FITTED_NUMBERS, Poisoner, fitted_rows
from bridge_flower.attacks.triggers import main_array
from bridge_flower.common import AppError, ConfigError
from bridge_flower.common.gpu import as_numpy
from bridge_flower.tasks.app.hook import Evaluation, Training, Use, current
from bridge_flower.tasks.base import BackdoorUntested

_HOW_TO_ADD = (
    "Add `x, y = bridge_flower.poisoned(x, y, classes=N)` where the app's train and evaluate take "
    "a batch or their data, and outside any cache. It changes nothing in an ordinary run."
)


@dataclass
class Poisoning:
    """What is known of an app's data. It is the same for all the attackers and for the test."""

    by_call: bool | None = None
    """Whether the app's training calls `poisoned`, once it has been reached in either way."""
    samples: Labelled | None = None
    """What triggers are fitted to."""
    classes: int | None = None
    _poisoners: dict[Poison, Poisoner] = field(default_factory=dict)

    def rehearse(
        self, attacks: Sequence[Poison], trainings: Sequence[Callable[[], object]]
    ) -> None:
        """Fit the attacks to the batches of the first of these trainings that has any."""
        batches: list[tuple[Labelled, int]] = []

        def keep(batch: Labelled, classes: int) -> None:
            if sum(main_array(x)[1].size for (x, _), _ in batches) < FITTED_NUMBERS:
                batches.append((_kept(batch), classes))

        for train in trainings:
            use = Training(None, any(map(_has_trigger, attacks)), None, None, keep)
            try:
                with using(use):
                    train()
            except AppError as error:
                train()  # a fault of its own is to be reported as such
                raise _unreached(
                    f"it fails while its batches are watched. {_line(error)}"
                ) from None
            if batches or use.passes:
                break
        if not batches:
            raise _unreached(_why(use))
        self.by_call, self.classes = use.by_call, max(classes for _, classes in batches)
        self.samples = _joined([batch for batch, classes in batches if classes == self.classes])
        for attack in attacks:
            self.fitted(attack)

    @contextmanager
    def training(self, attack: Poison, place: tuple[int, int] = (0, 1)) -> Iterator[Training]:
        """Poison the training within the block, or refuse it. `place` is from `place_of`.

        Without a rehearsal, the trigger is fitted to the first batch that is trained on.
        """

        def poisoner(batch: Labelled, classes: int | None) -> Poisoner:
            if self.samples is None:
                return _fitted(attack, _unlabelled(batch), classes).of_attacker(*place)
            return self.fitted(attack).of_attacker(*place)

        def keep(batch: Labelled, classes: int) -> None:
            if self.samples is None and (classes or not attack.aim):
                self.samples, self.classes = _unlabelled(batch), classes

        fitted_to = self.samples and self.samples[0]
        with using(use := Training(self.by_call, _has_trigger(attack), fitted_to, poisoner, keep)):
            yield use
        if self.by_call is False and not use.passes:
            raise ConfigError("An attacker has no batch to poison. Make other nodes the attackers.")
        if not (use.calls or use.reached):
            raise _unreached(_why(use))
        self.by_call = use.by_call

    def success(
        self, attack: Poison, evaluations: Sequence[Callable[[], float]], metric: str
    ) -> float:
        """Return the mean of a backdoor's success in each evaluation, which returns `metric`."""
        assert self.samples
        poisoner = self.fitted(attack)
        uses = [
            Evaluation(self.by_call, _has_trigger(attack), self.samples[0], poisoner)
            for _ in evaluations
        ]
        try:
            measure = _reported if self.by_call else _counted
            rates = [rate for rate in measure(uses, evaluations, metric) if not math.isnan(rate)]
        except ConfigError as error:
            raise BackdoorUntested(
                f"The evaluation with the trigger failed. {_line(error)}"
            ) from None
        if not rates:
            raise BackdoorUntested("No test sample is of a class that the backdoor would change.")
        return float(np.mean(rates))

    def fitted(self, attack: Poison) -> Poisoner:
        assert self.samples
        if attack not in self._poisoners:
            self._poisoners[attack] = _fitted(attack, self.samples, self.classes)
        return self._poisoners[attack]


def _counted(
    uses: Sequence[Evaluation], evaluations: Sequence[Callable[[], float]], metric: str
) -> Iterator[float]:
    """Count the classes that the module gives, whatever the app goes on to report."""
    for use, evaluate in zip(uses, evaluations, strict=True):
        _evaluated(use, evaluate)
        if batches := use.scored or use.compared:
            guesses, labels = map(np.concatenate, zip(*batches, strict=True))
            if len(counted := guesses[use.poisoner.counts(labels)]):
                yield float(np.mean(counted == use.poisoner.target))
    if not any(use.scored or use.compared for use in uses):
        raise BackdoorUntested(
            "The trigger did not reach the app's evaluation. That must run a torch module in eval "
            "mode or without gradients, and set its outputs against the labels by one of torch's "
            f"losses or by ==. {_HOW_TO_ADD}"
        )


def _reported(
    uses: Sequence[Evaluation], evaluations: Sequence[Callable[[], float]], metric: str
) -> list[float]:
    """Return the app's own accuracy on samples that have the trigger and the target's label."""
    if "acc" not in metric.lower() or metric.startswith("-"):
        raise BackdoorUntested(
            f"Through `poisoned`, its success is the app's accuracy, and metric={metric} is none."
        )
    clean, rates = [], []
    for use, evaluate in zip(uses, evaluations, strict=True):
        use.only_looks = True
        clean.append(_evaluated(use, evaluate))
        use.only_looks = False
        rates += [_evaluated(use, evaluate)] if use.spare else []
    if not any(use.calls for use in uses):
        raise BackdoorUntested(
            f"The app calls `poisoned` in its training, but not in its evaluation. {_HOW_TO_ADD}"
        )
    in_percent = any(accuracy > 1 for accuracy in clean + rates)
    return [rate / 100 if in_percent else rate for rate in rates]


def _evaluated(use: Evaluation, evaluate: Callable[[], float]) -> float:
    with using(use):
        return evaluate()


@contextmanager
def using(use: Use) -> Iterator[None]:
    """Give `use` the app's batches within the block."""
    with ExitStack() as stack:
        stack.callback(current.reset, current.set(use))
        if not use.by_call and "torch" in sys.modules:
            from bridge_flower.tasks.app.interception import intercepted

            stack.enter_context(intercepted(use))
        yield


def _has_trigger(attack: Poison) -> bool:
    return "trigger" in attack.goal_keys


def _fitted(attack: Poison, samples: Labelled, classes: int | None) -> Poisoner:
    poisoner = Poisoner.fitted(attack, samples, classes)
    if (trigger := poisoner.trigger) is not None:
        plain, marked = (main_array(x)[1] for x in (samples[0], trigger.marked(samples[0])))
        if np.array_equal(plain, marked):
            raise ConfigError(
                f"trigger={trigger.name} changes none of the app's samples. Choose another."
            )
    return poisoner


def _kept(batch: Labelled) -> Labelled:
    """Copy what a trigger is fitted to. The name of the inputs tells tokens from columns."""
    path, inputs = main_array(batch[0])
    x, y = as_numpy(inputs), np.atleast_1d(batch[1])
    rows = fitted_rows(len(x), x.shape[1:])
    return {"input_ids" if "input_ids" in path else "x": x[rows]}, y[rows]


def _unlabelled(batch: Labelled) -> Labelled:
    """A trigger that is fitted before the labels are seen must not change when they are."""
    inputs, labels = _kept(batch)
    return inputs, np.zeros(len(labels), int)


def _joined(batches: Sequence[Labelled]) -> Labelled:
    """Join those that have the shape of the first."""
    [(name, first)] = batches[0][0].items()
    alike = [(x[name], y) for x, y in batches if name in x and x[name].shape[1:] == first.shape[1:]]
    return {name: np.concatenate([x for x, _ in alike])}, np.concatenate([y for _, y in alike])


def _why(use: Training) -> str:
    if use.by_call:
        return "it gives `poisoned` no samples in some of its calls."
    if not use.passes:
        return "it ran no torch module on a batch with gradients."
    return (
        "it took no gradient of one of torch's usual losses, such as cross_entropy, between such "
        "a batch's outputs and one label for each sample."
    )


def _unreached(why: str) -> ConfigError:
    return ConfigError(f"This attack cannot reach the app's training data: {why} {_HOW_TO_ADD}")


def _line(error: Exception) -> str:
    return str(error).partition("\n")[0]
