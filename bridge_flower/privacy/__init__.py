"""Differential privacy for a node's samples: DP-SGD's draws, its cost, and a device's ledger."""
