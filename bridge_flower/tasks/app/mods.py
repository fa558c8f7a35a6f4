"""The mods of an app's ClientApp. Flower keeps them only in the closures that chain them."""

from collections.abc import Iterator
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

from flwr.client.mod import secagg_mod, secaggplus_mod
from flwr.clientapp import ClientApp


def mods_of(app: ClientApp) -> list[object]:
    """Return the mods of all its functions, among the other things that the chains hold."""
    return [cell.cell_contents for cell in _cells(list(vars(app).values()), set())]


def leave_out_masks(app: ClientApp) -> bool:
    """Take out the mod of secure aggregation, and say whether there was one."""
    masking = secagg_mod, secaggplus_mod, _unmasked
    cells = _cells(list(vars(app).values()), set())
    found = [cell for cell in cells if any(cell.cell_contents is mod for mod in masking)]
    for cell in found:
        cell.cell_contents = _unmasked
    return bool(found)


def _unmasked(message: Any, context: Any, call_next: Any) -> Any:
    return call_next(message, context)


def _cells(holder: object, seen: set[int]) -> Iterator[CellType]:
    if isinstance(holder, list | dict):
        for each in holder.values() if isinstance(holder, dict) else holder:
            yield from _cells(each, seen) if isinstance(each, FunctionType | dict) else ()
    elif isinstance(holder, FunctionType) and id(holder) not in seen:
        seen.add(id(holder))
        for cell in holder.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                if isinstance(held := cell.cell_contents, FunctionType):
                    yield from _cells(held, seen)
                yield cell
