"""Two wards' files, which hold different values."""

from typer.testing import CliRunner

from bridge_flower.cli import app


def schema(*arguments, out="schema.json"):
    """Run the command, and return what it printed."""
    return CliRunner().invoke(app, ["schema", *arguments, "--out", out]).output
