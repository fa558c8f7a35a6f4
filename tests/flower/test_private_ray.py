"""Starting Ray, with a stand-in that gives up as Ray does on a busy machine."""

from pathlib import Path

import pytest

from bridge_flower.flower.bundled import launcher

HEAD = """
import signal, sys
from pathlib import Path

with open("starts", "a") as file:
    print(Path.home(), file=file)
if len(Path("starts").read_text().split()) <= {failures}:
    sys.exit("The current node timed out during startup.")
Path.home().joinpath("draft").write_text("here")
Path.home().joinpath("draft").rename(Path.home() / "address")
signal.pause()
"""


def start(failures, monkeypatch):
    Path("head.py").write_text(HEAD.format(failures=failures))
    monkeypatch.setattr(launcher, "_RAY_HEAD", Path("head.py"))
    with Path("log").open("wb") as log, launcher.private_ray(1, log, {}) as address:
        return address


def test_a_ray_that_gives_up_is_started_again(monkeypatch):
    assert start(2, monkeypatch) == "here"
    assert [Path(home).exists() for home in Path("starts").read_text().split()] == [False] * 3


def test_a_ray_that_never_starts_is_an_error_that_names_the_log(monkeypatch):
    with pytest.raises(ConnectionError, match=r"Ray did not start\. See log"):
        start(3, monkeypatch)
    assert "timed out" in Path("log").read_text()
