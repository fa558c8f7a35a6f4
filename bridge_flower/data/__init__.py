"""Data sets, users' data files, and their partition among nodes."""
