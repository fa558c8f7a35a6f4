"""A user's unmodified app gives the same model here as through a real SuperLink."""

from pathlib import Path

import numpy as np
import pytest
from processes import command
from safetensors.numpy import load_file
from users_apps import DEFENDED, FEDAVG, NUMPY, run

from bridge_flower.flower.bundled.launcher import federation, flwr_run


@pytest.mark.flower
@pytest.mark.slow
def test_a_star_without_a_rule_gives_the_model_of_flwr_run():
    keys = f"strategy='FedAdam' save-to='{Path('own.npy').absolute()}'"
    arguments = [str(NUMPY), "-c", keys, *federation(4)]
    with Path("log").open("wb") as log, flwr_run(arguments, log) as flower:
        flower.wait(300)
    found = run(**FEDAVG, nodes=4, app_config="strategy='FedAdam'").models["server"]
    np.testing.assert_allclose(found, np.load("own.npy"), atol=1e-5)


@pytest.mark.flower
def test_the_command_runs_an_app_through_flower_as_in_process():
    keys = DEFENDED | {"topology": "complete", "attack": "alie"}
    arguments = [f"{key}={value}" for key, value in keys.items()]
    done = command("run", str(NUMPY), *arguments, "hosts=2", "rounds=100", "out=there", "--flower")
    assert done.returncode == 0, done.stderr
    found = load_file("there/models.safetensors")
    for node, w in run(attack="alie", rounds=100).models.items():
        np.testing.assert_array_equal(found[str(node)], w)
