"""A table's file, as a header and columns of cells."""
