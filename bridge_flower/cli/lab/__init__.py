"""The commands that study runs and graphs: audit, sweep, report, check and bench."""
