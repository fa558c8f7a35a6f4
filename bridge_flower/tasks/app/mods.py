"""The mods of an app's ClientApp. Flower keeps them only in the closures that chain them."""

from collections.abc import Iterator
from contextlib import suppress
from types import CellType, FunctionType

from flwr.clientapp import ClientApp


def mods_of(app: ClientApp) -> list[object]:
    """Return the mods of all its functions, among the other things that the chains hold."""
    return [cell.cell_contents for cell in _cells(list(vars(app).values()), set())]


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
