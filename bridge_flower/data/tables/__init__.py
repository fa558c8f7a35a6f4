"""A table's file: from its header and its cells to features."""
