"""Real peers whose files hold different values, lined up by a schema."""

import json
from pathlib import Path

import numpy as np
import pytest
from guide import Guide
from safetensors.numpy import load_file
from wards import schema

from bridge_flower import simulate


def test_peers_on_differing_files_learn_what_none_could_alone(tmp_path):
    rng, classes = np.random.default_rng(0), ["low", "mid", "high"]
    Path("sites").mkdir()
    for site, order in enumerate([[0, 1, 2, 3], [3, 2, 1, 0], [1, 3, 0, 2]]):
        lines = [["level", "noise", "ward", "y"]]
        for y in rng.choice([site, (site + 1) % 3], 60):  # each lacks a class
            noise = f"{rng.normal(site, 1 + site):.2f}" if site else ""
            ward = rng.choice(["east", f"own{site}"])
            lines.append([f"{rng.normal(1000 * y, 100):.1f}", noise, ward, classes[y]])
        text = "\n".join(",;\t"[site].join(line[at] for at in order) for line in lines)
        Path(f"sites/{site}.csv").write_text(text)
        schema(f"sites/{site}.csv", out=f"{site}.json")
    schema("0.json", "1.json", "2.json")
    keys = {"algorithm": "dgd", "topology": "complete", "model": "softmax", "rounds": 150}
    keys |= {"data-schema": "schema.json", "round-grace": 30, "byzantine": 0}

    guide = Guide(tmp_path)
    addresses = guide.step("federation").partition("[addresses]")[2].split("\n")[:4]
    lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    Path("f.toml").write_text("\n".join([*lines, "[addresses]", *addresses]))
    try:
        peer = "bridge-flower peer f.toml --insecure --node $i --data sites/$i.csv"
        guide.run(f"for i in 0 1 2; do {peer} & done; wait")
    finally:
        guide.close()

    with pytest.warns(UserWarning, match="60 in 'noise'"):
        here = simulate(**keys, dataset="sites", nodes=3, out="here")
    assert here.summary["accuracy"]["min"] > 0.9  # on all three classes
    for node, w in here.models.items():
        [path] = Path("runs").glob(f"*-node-{node}/models.safetensors")
        np.testing.assert_array_equal(load_file(path)[str(node)], w)
