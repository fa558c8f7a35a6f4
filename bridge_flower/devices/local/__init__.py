"""A node on a machine of its own: its settings, its results, and how it goes on after a restart."""
