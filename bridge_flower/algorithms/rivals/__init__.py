"""Published algorithms that BRIDGE and `robust` are measured against."""
