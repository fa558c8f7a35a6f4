"""`bridge-flower check`, as a script would call it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import networkx as nx
from witnesses import AMPLE, assert_witness, clusters


def command(*arguments, **environment):
    program = Path(sys.executable).with_name("bridge-flower")
    return subprocess.run(
        [program, "check", f"--time-limit={AMPLE}", *arguments],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )


def test_the_command_answers_in_json_and_by_its_exit_code():
    nx.write_edgelist(clusters(), "g.txt")
    Path("run.toml").write_text('topology = "g.txt"\nb = 0\n')
    holds, fails = command("run.toml", "--json"), command("run.toml", "b=1", "--json")
    assert (holds.returncode, fails.returncode) == (0, 1)
    holds, fails = json.loads(holds.stdout), json.loads(fails.stdout)
    assert (holds["format"], holds["verdict"], fails["verdict"]) == (1, "holds", "fails")
    assert_witness(clusters(), 1, **fails["witness"])
    assert (holds["picture"], fails["picture"]) == ("check.png", "check-2.png")
    assert Path("check-2.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_prints_any_name_and_refuses_a_bad_line():
    Path("g.csv").write_text("source,target\na,Zürich\n")
    done = command("topology=g.csv", PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr) == (1, "")
    assert r"node Z\xfcrich has 1" in done.stdout
    Path("g.csv").write_text("source,target\na,\n")
    done = command("topology=g.csv")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "g.csv, line 2" in done.stderr
