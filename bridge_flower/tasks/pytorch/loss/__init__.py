"""The kinds of label, and the way from a module's output to its loss."""
