"""A reader for each form of a graph's file. `topology/files.py` chooses among them."""
