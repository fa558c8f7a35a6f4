"""BRIDGE's connectivity condition. docs/data.md states it and the bounds used here."""
