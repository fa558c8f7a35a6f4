"""The two entry points that an app's `pyproject.toml` names. `flower/bundled/` does the work."""
