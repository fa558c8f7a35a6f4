"""The commands that set up, join and watch a federation of real devices."""
