"""What an operator sees of a federation or a run: `bridge-flower status` and `watch`."""
