"""Screening for apps on `flwr.server.strategy` and `NumPyClient`."""

from bridge_flower.flower.dropin.legacy import ScreenedFedAvg

__all__ = ["ScreenedFedAvg"]
