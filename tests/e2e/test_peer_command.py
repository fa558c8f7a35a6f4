"""`bridge-flower peer` and `bridge-flower certs`, as docs/devices.md runs them."""

import json
import re
import socket
import stat
import tomllib
from pathlib import Path

import numpy as np
import pytest
from guide import Guide
from processes import command, wait_for
from safetensors.numpy import load_file
from sklearn.datasets import load_iris

from bridge_flower import simulate
from bridge_flower.devices.trust.identity import Credentials
from bridge_flower.runtime.results.folder import RunFolder


@pytest.fixture
def guide(tmp_path):
    guide = Guide(tmp_path)
    yield guide
    guide.close()


def federation(guide, **changes):
    text = guide.step("federation")
    for key, value in changes.items():
        text = f"{key} = {value}\n" + text.replace(f"\n{key} =", "\n#")
    Path("federation.toml").write_text(text)
    return {k: v for k, v in tomllib.loads(text).items() if k not in ("run", "addresses")}


def folder(node):
    return RunFolder(next(Path("runs").glob(f"first-*-node-{node}"), Path("none")))


def test_the_guides_peers_match_the_run_in_process(guide):
    keys = federation(guide, round_grace=30)
    guide.run(guide.step("peers"))

    for node, w in simulate(**keys, nodes=5, overlay="direct", out="here").models.items():
        np.testing.assert_array_equal(
            load_file(folder(node).path / "models.safetensors")[str(node)], w
        )
    again = command("peer", "federation.toml", "--certs", "certs/node-0")
    assert (again.returncode, "is finished" in again.stderr) == (0, True)


def test_a_killed_peer_rejoins_from_its_checkpoint_and_the_others_never_stop(guide):
    federation(guide, rounds=10**7, byzantine=0, eval_every=20, checkpoint_every=20)
    guide.start(guide.step("peers").replace("wait\n", ""))

    def reached(node):
        return max((row.round for row in folder(node).rows()), default=0)

    wait_for(lambda: min(map(reached, range(5))) > 100)
    [victim] = guide.processes("peer", "certs/node-4")
    assert not [m for m in victim.memory_maps() if "/torch/" in m.path or "/ray/" in m.path]
    victim.kill()
    victim.wait()
    early, left = folder(4).rows()[:4], reached(4)
    wait_for(lambda: min(map(reached, range(4))) > left + 200)

    logged = len(guide.log.read_text())
    guide.start("bridge-flower peer federation.toml --certs certs/node-4")
    wait_for(lambda: "Catching up" in guide.log.read_text()[logged:])
    wait_for(
        lambda: len({row.missing for row in folder(0).rows()[-3:]}) == 1 and reached(4) > left + 200
    )
    assert folder(4).rows()[:4] == early
    resumed = re.findall(r"Catching up from round (\d+)", guide.log.read_text()[logged:])
    assert left - 20 <= int(resumed[0]) <= left + 1
    assert folder(4).rows()[-1].accuracy > 0.9
    assert [row.round for row in folder(0).rows()][:15] == list(range(0, 300, 20))
    assert folder(0).rows()[-1].unscreened == 0


def test_named_peers_learn_from_their_own_data_in_plaintext(guide):
    x, y = load_iris(return_X_y=True)
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    lines = [line.split(" = ")[1] for line in guide.step("federation").splitlines()[-2:]]
    Path("f.toml").write_text(
        'algorithm = "dgd"\nbyzantine = 0\nclasses = 3\nmodel = "softmax"\nrounds = 300\n'
        f'edges = [["Zoë", "a/b"]]\n[addresses]\n"Zoë" = {lines[0]}\n"a/b" = {lines[1]}\n'
    )
    # Alone, each would never see one of the three classes.
    np.savez("0.npz", x=x[:100], y=y[:100], x_test=x, y_test=y)
    np.savez("1.npz", x=x[100:], y=y[100:], x_test=x, y_test=y)
    peer = "bridge-flower peer f.toml --insecure --node"
    guide.run(f"{peer} Zoë --data 0.npz &\n{peer} a/b --data 1.npz\nwait")

    summaries = [json.loads(path.read_text()) for path in Path("runs").glob("*/summary.json")]
    assert [summary["accuracy"]["mean"] > 0.85 for summary in summaries] == [True, True]


def test_certificates_are_private_and_never_overwritten():
    assert command("certs", "c", "--nodes", "2").returncode == 0
    first = Credentials.load(Path("c/node-1"))
    assert command("certs", "c", "--nodes", "2", "../x").stdout == "Made c/node-..%2Fx\n"

    assert Credentials.load(Path("c/node-1")) == first
    added = Credentials.load(Path("c/node-..%2Fx"))
    assert first.holder_of(added.certificate, added.sign(b"it"), b"it") == "../x"
    for path in [Path("c"), *Path("c").rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_a_port_that_cannot_be_opened_is_a_failure_that_a_restart_may_mend():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        Path("f.toml").write_text(
            'algorithm = "dgd"\nedges = [["a", "b"]]\n'
            f'[addresses]\na = "{address}"\nb = "127.0.0.1:1"\n'
        )
        done = command("peer", "f.toml", "--insecure", "--node", "a")
    assert (done.returncode, "Cannot listen on" in done.stderr) == (1, True)
