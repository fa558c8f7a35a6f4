"""The picture of a graph, for `check`, a report and the live page."""
