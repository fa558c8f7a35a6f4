"""Attacks built from μ and σ, the mean and deviation of the receiver's honest neighbours."""

from typing import Any

from bridge_flower.attacks.base import View


def sign_flip(view: View) -> Any:
    """−scale μ."""
    return -view.scale * view.honest.mean(axis=0)


def alie(view: View) -> Any:
    """μ − scale σ: "a little is enough" (Baruch, Baruch and Goldberg 2019)."""
    return view.honest.mean(axis=0) - view.scale * view.honest.std(axis=0)
