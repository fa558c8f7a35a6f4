"""BRIDGE's connectivity condition. docs/graphs.md states it, and proves what is used here."""
