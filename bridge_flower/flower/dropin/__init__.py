"""Strategies and client mods for a Flower app of the user's own."""
