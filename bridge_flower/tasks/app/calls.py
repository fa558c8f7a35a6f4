"""Calling the user's code: seeded, and with errors that say where they arose."""

import hashlib
import logging
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum

from bridge_flower.common import users_code
from bridge_flower.tasks.generators import seed_from, seed_from_entropy


class Phase(IntEnum):
    """Each has random streams of its own. The numbers are part of every seeded result."""

    START = 0
    CONFIGURE = 1
    TRAIN = 2
    AGGREGATE = 3
    EVALUATE = 4
    LOOP = 5


def seed_generators(seed: int | None, phase: Phase, node: int = 0, round: int = 0) -> None:
    """A device has no `seed`: its neighbours know the run's, and could subtract its noise."""
    if seed is None:
        seed_from_entropy()
    else:
        key = struct.pack("<4I", seed, phase, node, round)
        seed_from(int.from_bytes(hashlib.blake2s(key, digest_size=4).digest()))


def app_code(what: str) -> AbstractContextManager[None]:
    return users_code(what, is_app=True)


@contextmanager
def quiet_strategy() -> Iterator[None]:
    """Hide the lines that Flower's strategies log in every round, but not their warnings."""

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    logging.getLogger("flwr").addFilter(is_warning)
    try:
        yield
    finally:
        logging.getLogger("flwr").removeFilter(is_warning)
