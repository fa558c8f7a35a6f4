"""Calling the user's code: seeded, and with errors that say where they arose."""

import hashlib
import logging
import struct
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path

import flwr

from bridge_flower.common import AppError, ConfigError, refuse_if_not_installed
from bridge_flower.tasks.generators import seed_from, seed_from_entropy

_NOT_THE_USERS = (
    str(Path(__file__).parents[2]),
    str(Path(flwr.__file__).parent),
    str(Path(traceback.__file__).with_name("contextlib.py")),
    str(Path(traceback.__file__).with_name("pkgutil.py")),
    str(Path(traceback.__file__).with_name("importlib")),
    "<frozen",
)


class Phase(IntEnum):
    """Each has random streams of its own. The numbers are part of every seeded result."""

    START = 0
    CONFIGURE = 1
    TRAIN = 2
    AGGREGATE = 3
    EVALUATE = 4


def seed_generators(seed: int | None, phase: Phase, node: int = 0, round: int = 0) -> None:
    """A device has no `seed`: its neighbours know the run's, and could subtract its noise."""
    if seed is None:
        seed_from_entropy()
    else:
        key = struct.pack("<4I", seed, phase, node, round)
        seed_from(int.from_bytes(hashlib.blake2s(key, digest_size=4).digest()))


@contextmanager
def app_code(what: str) -> Iterator[None]:
    """Turn whatever the block raises into an `AppError` that begins with `what`."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        refuse_if_not_installed(error, "The app")
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        lines = [f"{what} ({reason:.200}).\n", "Traceback (most recent call last):\n"]
        lines += traceback.format_list(theirs or frames[-1:])
        raise AppError("".join(lines + traceback.format_exception_only(error)).rstrip()) from error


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
