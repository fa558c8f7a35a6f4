"""Prints the peak memory of two short rounds: python strategies/lora/memory.py NODES [BASE]"""

import resource
import sys
import tempfile
from dataclasses import replace

import reviews

from bridge_flower import simulate


def data():
    train, test = reviews.data()
    return train, test[:2]


task = replace(reviews.task, data=data)
nodes, reviews.BASE, *_ = [*sys.argv[1:], reviews.BASE]
keys = {"algorithm": "robust", "optimizer": "adamw", "topology": "ring-lattice", "degree": 8}
with tempfile.TemporaryDirectory() as out:
    simulate(task="__main__:task", nodes=int(nodes), rounds=2, batch_size=2, out=out, **keys)
unit = 1 if sys.platform == "darwin" else 1024
print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6:.0f} MB")
