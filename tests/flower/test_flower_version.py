import pytest

from bridge_flower import ConfigError
from bridge_flower.flower.bundled import launcher


def test_the_launcher_starts_nothing_on_an_older_flower(monkeypatch):
    monkeypatch.setattr("flwr.__version__", "1.41.0")
    monkeypatch.setattr(launcher, "private_folder", lambda: pytest.fail("it went on"))
    refusal = pytest.raises(ConfigError, match=r"needs flwr 1\.42, and this is 1\.41\.0")
    with refusal, launcher.flwr_run([], None):
        pass
