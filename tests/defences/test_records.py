"""What `robust` makes of its memory and of trusted samples, behind a server on plain losses."""

from itertools import pairwise

import numpy as np
import pytest
from hosts import trained

from bridge_flower.common import Clock
from bridge_flower.common.layout import Layout
from bridge_flower.data.datasets import load_dataset
from bridge_flower.defences import records
from bridge_flower.defences.base import Setting
from bridge_flower.defences.inbox import Inbox
from bridge_flower.defences.robust import RECORD, SPREAD, as_defence
from bridge_flower.defences.trusted import TrustedGradient, TrustedLoss
from bridge_flower.rules import Robust
from bridge_flower.rules.kernels.weights import ordered
from bridge_flower.rules.stacks.backends import stack_of

COUNT, B, SIZE, RATE = 15, 3, 60, 0.02
RNG = np.random.default_rng(0)
CENTRES = 1 + RNG.standard_normal((COUNT, SIZE))
"""Client i has the loss |w − centre i|² / 2."""
BEST = CENTRES[B:].mean(axis=0)


class Server:
    def __init__(self, trusted=None):
        self.defence, self.layout, self.trusted = as_defence(Robust(B)), Layout(), trusted
        self.memory, self.w, self.round = self.defence.start(self.layout, COUNT), np.zeros(SIZE), 0

    def run(self, rounds, attack=lambda steps: steps[:B], heard=lambda: np.arange(COUNT), width=1):
        for _ in range(rounds):
            steps, rows = RATE * (CENTRES - self.w + (width - 1) * (CENTRES - BEST)), heard()
            steps[:B] = attack(steps)
            stack = stack_of([self.w + step] for step in steps[rows])
            inbox = Inbox(stack.take(rows[:0]), stack, rows, np.ones(len(rows)), rows[:0])
            setting = Setting(Clock(self.round), self.layout, trusted=self.trusted)
            [self.w], changes, _ = self.defence.combine(self.memory, inbox, setting)
            self.memory, self.round = self.memory | changes, self.round + 1
        return self

    @property
    def standing(self):
        return records.standing_of(self.memory[RECORD].T.copy(), B)

    @property
    def error(self):
        """As a share of the way from the start to the honest clients' best model."""
        return np.linalg.norm(self.w - BEST) / np.linalg.norm(BEST)


def held_back(steps):
    """Under a plain mean the model never moves. Each attacker also sends noise of its own."""
    noise = 0.3 * RATE * np.random.default_rng(1).standard_normal((B, SIZE))
    return -steps[B:].sum(axis=0) / B + noise - noise.mean(axis=0)


def pushed_back(steps):
    """A steady push, which is as long as an honest offset."""
    return steps[B:].mean(axis=0) - 1.2 * RATE + 0 * steps[:B]


def test_work_is_how_much_further_a_senders_loss_fell_than_the_median_ones():
    """Between the model's first and last place, for vectors that nothing clips."""
    path = np.linspace(np.zeros(SIZE), 0.1 * BEST, 6)
    record, ones = np.zeros((3, COUNT)), np.ones(COUNT)
    for start, end in pairwise(path):
        steps = CENTRES - (start + end) / 2
        sent = end + steps - steps.mean(axis=0)
        distances = (np.linalg.norm(sent - point, axis=1) for point in (end, start))
        records.add_work(record, ones, ones, ones, *distances, 1.0)
    fall = ((CENTRES - path[0]) ** 2 - (CENTRES - path[-1]) ** 2).sum(axis=1) / 2
    np.testing.assert_allclose(record[0], fall - np.median(fall), rtol=0.02)


@pytest.mark.parametrize("attack", [held_back, pushed_back])
def test_the_record_halves_the_harm_and_the_honest_keep_their_standing(attack):
    server, forgetful = Server().run(240, attack), Server()
    for _ in range(240):
        forgetful.run(1, attack).memory[RECORD][:] = 0
    assert server.standing[:B].max() < 0.5
    assert server.standing[B:].min() == 1
    assert server.error < forgetful.error / 2 < 0.1


def test_with_no_attack_nobody_is_discounted_however_long_it_has_converged():
    server = Server().run(1500)
    assert server.standing.min() == 1


def test_nodes_that_behave_for_long_lose_standing_once_they_attack():
    server = Server().run(300)
    assert server.standing[:B].min() > 0.9
    assert server.run(120, pushed_back).standing[:B].max() < 0.85


def test_the_memory_works_for_senders_that_are_heard_now_and_then():
    rng = np.random.default_rng(0)
    server = Server().run(120, held_back, lambda: np.sort(rng.permutation(COUNT)[:9]))
    assert server.standing[:B].max() < 0.5 < server.standing[B:].min()


@pytest.mark.parametrize("shares_of_progress", [-2, 0.6])
def test_a_sender_that_was_wrongly_discounted_recovers(shares_of_progress):
    server = Server().run(30)
    record = server.memory[RECORD]
    record[7, records.WORK] = shares_of_progress * record[7, records.WORK + 1]
    assert server.standing[7] < 0.1
    assert server.run(900).standing[7] == 1


def test_one_round_cannot_widen_the_spread_by_more_than_half():
    server = Server().run(5)
    before, rows = server.memory[SPREAD], np.arange(COUNT)
    stack = stack_of([1e6 * centre] for centre in CENTRES)
    inbox = Inbox(stack.take(rows[:0]), stack, rows, np.ones(COUNT), rows[:0])
    after = server.defence.combine(server.memory, inbox, Setting(Clock(5), Layout())).memory
    assert after[SPREAD] == pytest.approx(1.5 * before)


@pytest.mark.parametrize("count", [0, 1, 7, 128, 129])
def test_the_kernels_order_values_as_numpy_does(count):
    values = np.random.default_rng(count).choice([-np.inf, -1, 0, 1e-300, 2, np.inf, np.nan], count)
    np.testing.assert_equal(ordered(values), np.sort(values))


WIDE = {"the first": [100], "a later one": [1] * 30 + [5], "several": [1] * 30 + [100] * 6}


@pytest.mark.parametrize("widths", WIDE.values(), ids=WIDE)
def test_the_filter_works_again_after_unusually_wide_rounds(widths):
    def pushed(server):
        """How far a joint push moves the model in one round, against the honest mean."""
        server.memory[RECORD][:] = 0
        return (server.w + RATE * (BEST - server.w) - server.run(1, pushed_back).w).mean()

    server = Server()
    for width in widths:
        server.run(1, width=width)
    usual = Server().run(len(widths) + 20)
    assert server.run(20).memory[SPREAD] == pytest.approx(usual.memory[SPREAD], rel=0.05)
    assert pushed(server) == pytest.approx(pushed(usual), rel=0.1)


def test_little_is_left_of_a_wide_round_that_a_running_mean_of_steps_draws_out():
    server = Server()
    for round in range(40):
        server.run(1, width=1 + 30 * 0.85**round)
    assert server.memory[SPREAD] < 1.6 * Server().run(40).memory[SPREAD]


def test_a_spread_that_has_lasted_is_kept_however_far_the_updates_shrink():
    server = Server().run(20)
    before = server.memory[SPREAD]
    assert server.run(40, width=0.01).memory[SPREAD] == pytest.approx(before, rel=0.01)


def test_consensus_steps_do_not_make_a_round_seem_unusually_wide():
    server, rows = Server().run(1), np.arange(COUNT)
    before, stack = server.memory[SPREAD], stack_of([1e-6 * centre] for centre in CENTRES)
    inbox = Inbox(stack.take(rows[:0]), stack, rows, np.ones(COUNT), rows[:0])
    for exchange in range(1, 9):
        setting = Setting(Clock(0, exchange), Layout())
        server.memory |= server.defence.combine(server.memory, inbox, setting).memory
    assert server.memory[SPREAD] == before


TRUSTED = {
    "gradient": TrustedGradient(lambda w: w - BEST),
    "loss": TrustedLoss(lambda layers: ((layers[0] - BEST) ** 2).sum() / 2),
}


@pytest.mark.parametrize("trusted", TRUSTED.values(), ids=TRUSTED)
def test_trusted_samples_expose_clients_with_wrong_data(trusted):
    """They are like any other client but for where their loss is least, so no work shows them."""

    def wrong(steps):
        return steps[:B] + RATE * (CENTRES[0] + 0.5 * np.resize([1, -1], SIZE) - CENTRES[:B])

    alone, helped = (Server(each).run(300, wrong).error for each in (None, trusted))
    assert helped < alone / 2


def test_a_trusted_loss_that_is_not_finite_is_reported_and_stops_no_round(caplog):
    assert (Server(TrustedLoss(lambda layers: np.nan)).run(3).w == Server().run(3).w).all()
    assert "judges nobody" in caplog.text


def test_returning_clients_are_not_discounted_for_being_among_new_ones():
    server = Server().run(20)
    server.memory[RECORD][4:] = 0
    assert server.standing.min() == 1


def softmax_on(labels):
    """The model is only a bias for each of 5 classes, after some values that it does not use."""
    shares = np.bincount(labels, minlength=5) / len(labels)

    def logs(w):
        return w[-5:] - np.logaddexp.reduce(w[-5:])

    gradient = TrustedGradient(lambda w: np.r_[w[:-5] * 0, np.exp(logs(w)) - shares])
    return gradient, TrustedLoss(lambda layers: -shares @ logs(layers[-1]))


@pytest.mark.parametrize("labels", [[0, 1, 2, 3, 4], [0, 0, 0, 2, 3], [1] * 99 + [4]])
def test_the_classes_that_trusted_samples_lack_are_found_and_teaching_them_is_no_harm(labels):
    model = [np.linspace(-1, 1, 8)]
    teachers = stack_of([model[0] + step] for step in np.eye(8)[-5:])
    for trusted in softmax_on(labels):
        lacking = trusted.lacking(model, 5)
        assert lacking.tolist() == [label not in labels for label in range(5)]
        assert (trusted.rises(model, teachers)[lacking] > 0).all()
        assert (trusted.rises(model, teachers, lacking)[lacking] < 1e-12).all()


def test_the_biases_of_a_regression_are_left_alone():
    for trusted in TRUSTED.values():
        assert not trusted.lacking([np.zeros(SIZE)], 5).any()


def worst_recall(**keys):
    usual = {"topology": "server", "model": "mlp", "nodes": 10, "partition": "one-class"}
    plan, host = trained(usual | {"rounds": 200, "learning_rate": 0.3} | keys)
    return plan.task.evaluate(host.states, 200).metrics[0]["worst_recall"]


def test_a_class_that_one_node_holds_is_not_starved():
    assert worst_recall() > worst_recall(algorithm="dgd") - 0.1 > 0.5


def test_trusted_samples_that_lack_a_class_do_not_erase_it(monkeypatch):
    data = load_dataset("digits", "", False)
    x, test_x = (each.take(np.arange(len(each)))[0] for each in (data.train, data.test))
    np.savez(
        "all.npz", x_train=x, y_train=data.train.labels, x_test=test_x, y_test=data.test.labels
    )
    rows = np.flatnonzero(data.train.labels != 8)[:100]
    np.savez("trusted.npz", x=x[rows], y=data.train.labels[rows])
    assert worst_recall(dataset="all.npz", trusted="trusted.npz") > 0.6
    monkeypatch.setattr("bridge_flower.defences.trusted.LOWERING", 0)
    assert worst_recall(dataset="all.npz", trusted="trusted.npz") < 0.4
