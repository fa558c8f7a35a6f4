"""Numba's compiler, with a cache on disk wherever one can be written."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

from numba import njit
from numba.core.caching import FunctionCache
from numba.core.dispatcher import Dispatcher

Function = TypeVar("Function", bound=Callable[..., Any])


class _Cache(FunctionCache):
    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)  # type: ignore[no-untyped-call]
        except OSError:  # a kernel may be first needed in mid-run, when the disk has filled
            _warn_once()


def compiled(function: Function, **options: Any) -> "Dispatcher[Function]":
    """As `njit(cache=True)`, which would raise where no folder can be written."""
    kernel: Any = njit(nogil=True, error_model="numpy", **options)(function)
    try:
        kernel._cache = _Cache(function)  # type: ignore[no-untyped-call]
    except RuntimeError:
        _warn_once()
    return cast("Dispatcher[Function]", kernel)


def compiled_sum(function: Function) -> "Dispatcher[Function]":
    """Reordering a sum is what lets it vectorise. NaN and infinity keep their meaning."""
    return compiled(function, fastmath={"reassoc", "contract"})


@cache
def _warn_once() -> None:
    logging.getLogger(__name__).warning(
        "Warning: Compiled code cannot be saved, so each start compiles it again. "
        "Set NUMBA_CACHE_DIR to a folder that can be written."
    )
