"""Graphs: who hears whom."""
