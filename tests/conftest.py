import ast
import gc
import os
import runpy
import threading
from functools import lru_cache

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers
from repository import HELPERS
from typer.testing import CliRunner

# Many processes share few cores here, and idle threads of theirs would spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(HELPERS / "startup")])
)
runpy.run_path(HELPERS / "startup/sitecustomize.py")

pytest.register_assert_rewrite(
    *(file.stem for file in HELPERS.glob("*.py") if "def assert_" in file.read_text())
)

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")
# Hypothesis also draws the constants of whichever of our modules happen to be imported, which
# would make a test's examples depend on the tests that ran before it. It has no setting for that.
providers._get_local_constants = lambda: providers._local_constants


def pytest_collection_finish():
    """Or each full garbage collection would go through torch, Flower and every test."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _one_parser_at_a_time():
    """Here ClientApps share a process, and each has NumPy parse its arrays' headers with `ast`.

    In CPython 3.11 that can fail if two threads do it at once.
    """
    lock, literal_eval = threading.RLock(), ast.literal_eval

    @lru_cache(256)
    def parsed(text):
        with lock:
            return ast.parse(text.lstrip(" \t"), mode="eval")

    def locked(text):
        return literal_eval(parsed(text) if isinstance(text, str) else text)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ast, "literal_eval", locked)
        yield


@pytest.fixture(autouse=True, scope="session")
def _no_plots():
    """Drawing a run's curves takes longer than most runs here. A command still draws them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bridge_flower.runtime.results.writing.draw_curves", lambda *_: None)
        yield


@pytest.fixture(autouse=True, scope="session")
def _patient_watcher():
    """On a busy machine, a peer that is well may need longer to answer than operators wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bridge_flower.devices.direct.watcher._TIMEOUT", 30)
        yield


@pytest.fixture
def plots(monkeypatch):
    from bridge_flower.runtime.results import plot, writing

    monkeypatch.setattr(writing, "draw_curves", plot.draw_curves)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Runs write under the working directory, so each test gets its own."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def mnist_dir():
    if not os.environ.get("BRIDGE_FLOWER_DATA"):
        pytest.skip("BRIDGE_FLOWER_DATA does not name a folder that holds MNIST")
    return os.environ["BRIDGE_FLOWER_DATA"]


@pytest.fixture
def server(monkeypatch):
    """Lets a test make messages, as Flower lets a ServerApp, and skips its waits for nodes."""
    from bridge_flower.flower import direct_run, grid
    from bridge_flower.tasks.app.flower_internals import allow_messages

    allow_messages()
    monkeypatch.setattr(direct_run, "_POLL", 0.02)
    monkeypatch.setattr(grid, "_SETTLE", 0)
    monkeypatch.setattr(grid, "PATIENCE", 0.05)


@pytest.fixture
def cli(monkeypatch):
    """Return a function that runs the command in this process, and returns its output."""
    from bridge_flower.cli import app as command_line

    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        result = CliRunner().invoke(command_line, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run
