"""The API reference is made from the docstrings, so each must describe all its arguments."""

import inspect
import re
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from importlib import import_module

import pytest

EXTENDED = ["bridge_flower.rules", "bridge_flower.algorithms", "bridge_flower.attacks"]
"""Users subclass or call what these export, so the methods are checked too."""
PUBLIC = ["bridge_flower", "bridge_flower.legacy", *EXTENDED]


def exports(modules):
    return [f"{module}:{name}" for module in modules for name in import_module(module).__all__]


def exported(path):
    module, _, name = path.partition(":")
    return getattr(import_module(module), name)


def described(documented):
    """Return the names that have a description under `Args:`, in Google's style."""
    section = re.search(r"^Args:\n((?:    .*\n|\n)*)", f"{inspect.getdoc(documented)}\n", re.M)
    entry = r"^    \*{0,2}(\w+)(?: \(.*?\))?:(?: +|\n {5,})\S"
    return set(re.findall(entry, section[1], re.M)) if section else set()


def undescribed(public):
    """Return the arguments of a class or a function that its docstring leaves out."""
    function, places = public, [public]
    if inspect.isclass(public):
        owner = next(base for base in public.__mro__ if "__init__" in vars(base))
        function = owner.__init__
        places += public.__mro__ if is_dataclass(public) else [owner, function]
    if not inspect.isfunction(function):  # a module, or a class with no constructor in Python
        return []
    known = {"self"}.union(*map(described, places))
    names = inspect.signature(function).parameters
    return [name for name in names if name not in known and not name.startswith("_")]


@pytest.mark.parametrize("path", exports(PUBLIC))
def test_every_argument_is_described(path):
    assert undescribed(exported(path)) == []


@pytest.mark.parametrize("path", [*exports(EXTENDED), "bridge_flower:TorchTask"])
def test_every_public_method_is_described_with_its_arguments(path):
    for name, member in inspect.getmembers(exported(path)):
        is_public = name == "__call__" or not name.startswith("_")
        if is_public and (
            inspect.isfunction(member) or isinstance(member, property | cached_property)
        ):
            assert inspect.getdoc(member), name
            assert undescribed(member) == [], name


def test_an_argument_counts_only_with_a_description_under_args():
    def function(told, wrapped, bare, mentioned, returned, *rest, **keys):
        """Do something with what is `mentioned`.

        Args:
            told: Its description, in which another is
                mentioned: by the way.
            wrapped:
                Its description.
            bare:
            **keys: Their description.

        Returns:
            returned: Its description.
        """

    assert undescribed(function) == ["bare", "mentioned", "returned", "rest"]


def test_a_dataclass_may_leave_a_field_to_its_base_class():
    @dataclass
    class Base:
        """A base.

        Args:
            inherited: Its description.
        """

        inherited: int

    @dataclass
    class Derived(Base):
        """It adds a field."""

        added: int

    assert undescribed(Derived) == ["added"]
