"""Any scaled attack, with its scale searched against each receiver in each exchange."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from bridge_flower.attacks.base import Omniscient, View

_COARSE, _FINER = (1 / 16, 1 / 4, 1, 4, 16), (2, 2**0.5)


def adaptive(attack: Omniscient) -> Omniscient:
    def craft(view: View) -> Any:
        """shrink, or as adaptive+NAME another, at the scale that moves the receiver most."""
        unattacked = view.outcome(view.mean).astype(np.float64)

        @cache
        def harm(scale: float) -> float:
            updates = attack.craft(view._at_scale(scale))
            return float(np.linalg.norm(view.outcome(updates) - unattacked))

        best = max((view.scale * factor for factor in _COARSE), key=harm)
        for factor in _FINER:
            best = max((best / factor, best, best * factor), key=harm)
        updates = attack.craft(chosen := view._at_scale(best))
        view._notes.update(chosen._notes)
        return updates

    return replace(attack, craft=craft)
