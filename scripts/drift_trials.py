"""Compare how a fleet treats nodes whose digits change, with a fresh run on the final data.

    python scripts/drift_trials.py [CASE...]

Eight nodes on a complete graph run `robust` with b = 1, as in an unlimited run. The change comes in
round 1,000, and rounds are counted from it. The accuracy is on the changed digits alone.
"""

import sys
from dataclasses import replace

import numpy as np

from bridge_flower.common import Clock
from bridge_flower.data.datasets import load_dataset
from bridge_flower.data.samples import Dataset, Samples
from bridge_flower.defences.detector import GradingDetector, opinions
from bridge_flower.defences.records import standing_of
from bridge_flower.defences.robust import RECORD
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import plan_without_data

NODES, JUDGE, BEFORE, AFTER, EVERY = 8, 5, 1000, 3000, 10
KEYS = {"nodes": NODES, "topology": "complete", "b": 1, "model": "softmax"}
KEYS |= {"rounds": "unlimited", "overlay": "direct"}
NOISE = {"byzantine": "[7]", "attack": "gaussian"}
CASES = {
    "class-1": ("class", 1, {}),
    "class-1-noise": ("class", 1, NOISE),
    "class-2": ("class", 2, {}),
    "slide-1": ("slide", 1, {}),
    "slide-1-noise": ("slide", 1, NOISE),
    "slide-2": ("slide", 2, {}),
    "slide-2-exclude": ("slide", 2, {"detect": "exclude"}),
}
"""The nines begin, or the digits slide by a pixel, at so many nodes."""
DIGITS = load_dataset("digits")


def slid(x):
    return np.roll(x.reshape(-1, 8, 8), 1, axis=2).reshape(x.shape)


def plan_of(change: str, count: int, keys: dict):
    (x, y), test = (part.take(np.arange(len(part))) for part in (DIGITS.train, DIGITS.test))
    shares = np.array_split(np.random.default_rng(0).permutation(len(y)), NODES)
    if change == "class":
        shares[count:] = (share[y[share] < 9] for share in shares[count:])
        test = tuple(part[test[1] == 9] for part in test)
    else:
        for share in shares[:count]:
            x[share] = slid(x[share])
        test = slid(test[0]), test[1]
    rows = {str(node): share for node, share in enumerate(shares)}
    data = Dataset(Samples(x, y, 1), Samples(*test, 1), 10, rows)
    return replace(plan_without_data(make_config(KEYS, keys)), loaded=data)


def follow(plan, snapshot=None) -> str:
    """Tell what one node makes of node 0."""
    host, detector = plan.host(plan.nodes, snapshot), GradingDetector(1, 3.0, exclude=False)
    memory, discounted, flagged = detector.start(plan.task.trainer.layout, NODES - 1), 0, 0
    for round in range(EVERY, AFTER + 1, EVERY):
        for _ in range(EVERY):
            host.step({})
        state, inbox, turn = next(s for s in host.channel.deliver(host, {}) if s[2].node == JUDGE)
        memory = detector.combine(memory, inbox, turn.setting._replace(clock=Clock(round))).memory
        if standing_of(state[RECORD].T.copy(), 1)[0] < 0.5:
            discounted = round
        if opinions(memory)[0, 1]:
            flagged = round
    [accuracy] = plan.task.trainer.evaluate([state["w"]]).accuracies
    verdict = "clear" if flagged < AFTER else "unusual" if detector.mild(memory)[0] else "suspect"
    return f"{accuracy:.0%}, discounted until {discounted}, flagged until {flagged}, {verdict}"


for name in sys.argv[1:] or CASES:
    change, count, keys = CASES[name]
    first, final = plan_of(change, 0, keys), plan_of(change, count, keys)
    host = first.host(first.nodes)
    for _ in range(BEFORE):
        host.step({})
    print(
        f"{name}\n  changed: {follow(final, host.snapshot())}\n  fresh: {follow(final)}", flush=True
    )
