"""A small run that searches for the worst scale."""

from typer.testing import CliRunner

from bridge_flower.cli import app

SMALL = {"nodes": 6, "topology": "complete", "b": 1, "byzantine": 1, "rounds": 4, "eval-every": 4}
SMALL |= {"algorithm": "bridge-t"}
WORST = SMALL | {"attack": "alie", "attack-scale": "worst"}


def invoke(*arguments, code=0):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    assert done.exit_code == code, done.output
    return done.output
