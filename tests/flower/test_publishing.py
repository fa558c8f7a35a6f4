"""Our apps, under the checks that `flwr app publish` makes before it uploads. Nothing is sent."""

import zipfile
from importlib import import_module
from io import BytesIO
from pathlib import Path

import pytest
from flwr.cli.build import build_fab_from_files
from flwr.cli.config_utils import load_and_validate
from repository import ROOT

publish = import_module("flwr.cli.app_cmd.publish")  # its package has a function of this name

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pathspec")

APPS = sorted(
    file.parent
    for folder in ("simulations", "strategies")
    for file in (ROOT / folder).rglob("pyproject.toml")
)


def uploaded(app):
    """Return the names of the files, once the hub could build the app from them alone."""
    config, warnings = load_and_validate(app / "pyproject.toml", check_module=False)
    assert warnings == []
    publish._validate_app_name(app.name, "The folder's name")
    publish._validate_app_name(config["project"]["name"], "The app's name")
    publish._validate_description(config["project"]["description"])
    publish._validate_files(paths := publish._collect_file_paths(app))
    files = {path.relative_to(app).as_posix(): path for path in paths}
    assert "pyproject.toml" in zipfile.ZipFile(BytesIO(build_fab_from_files(files)[0])).namelist()
    return set(files)


@pytest.mark.parametrize("app", APPS, ids=lambda app: app.name)
def test_our_apps_can_be_published(app):
    code = {file.relative_to(app).as_posix() for file in app.rglob("*.py")}
    assert uploaded(app) >= {"README.md", *code}


def test_the_starter_app_can_be_published_without_its_results(cli):
    *_, run, _ = cli("init", "my-app", "rounds=1").splitlines()
    cli(*run.split()[1:])
    assert list(Path("my-app").glob("*/summary.json"))
    files = uploaded(Path("my-app").resolve())
    assert files == {".gitignore", "README.md", "my_task.py", "pyproject.toml"}
