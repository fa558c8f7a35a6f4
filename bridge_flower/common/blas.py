"""NumPy's products of matrices, made to repeat bit for bit on any host."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread() -> Iterator[None]:
    """The last bits of a product of matrices depend on how many threads share it."""
    with _blas().limit(limits=1):
        yield
