"""`bridge-flower list`."""

import inspect
import json
from typing import Annotated, Any

import typer

from bridge_flower.cli.terminal import print_table
from bridge_flower.lab.table import Table


def list_(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ALGORITHM ...]", help="Only these, such as nnm+ios or my:Rule."),
    ] = None,
    b: Annotated[int, typer.Option("-b", min=0, help="The b of the least neighbourhood.")] = 2,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the algorithms and attacks, with their options and least neighbourhood."""
    from bridge_flower.algorithms.catalogue import ALGORITHMS
    from bridge_flower.attacks import ATTACKS

    algorithms = [_algorithm(name, b) for name in names or ALGORITHMS]
    attacks = [] if names else [_attack(name) for name in ATTACKS]
    if as_json:
        print(json.dumps({"format": 1, "b": b, "algorithms": algorithms, "attacks": attacks}))
        return
    header = ["Algorithm", f"Least neighbours\n(b={b})", "What it does, and its options"]
    rows = [[a["name"], str(a["min_neighbours"]), _described(a)] for a in algorithms]
    print_table(Table("", header, rows, words=3))
    if attacks:
        header = ["Attack", "Kind", "Scale", "What is sent; μ and σ are the honest neighbours'"]
        rows = [
            [a["name"], a["kind"], "" if a["scale"] is None else f"{a['scale']:g}", a["summary"]]
            for a in attacks
        ]
        print()
        print_table(Table("", header, rows, words=4))


def _algorithm(name: str, b: int) -> dict[str, Any]:
    from bridge_flower.algorithms.catalogue import find_method
    from bridge_flower.runtime.config.keys import make_config

    method = find_method(make_config({"algorithm": name}).algorithm)
    options = {
        key: {"default": field.default, "meaning": field.metadata.get("meaning", "")}
        for key, field in method.options.items()
    }
    return {
        "name": method.name,
        "summary": _summary(method.kinds[0]),
        "min_neighbours": method.make(b).min_neighbours,
        "options": options,
    }


def _attack(name: str) -> dict[str, Any]:
    from bridge_flower.attacks import ATTACKS

    if (attack := ATTACKS[name]) is None:
        return {"name": name, "kind": "", "scale": None, "summary": "What an honest node would."}
    summary = _summary(next(filter(callable, vars(attack).values())))
    kind = type(attack).__name__.lower().replace("whitebox", "white-box")
    return {"name": name, "kind": kind, "scale": attack.scale, "summary": summary}


def _summary(documented: object) -> str:
    return (inspect.getdoc(documented) or "").partition("\n")[0].replace("`", "")


def _described(algorithm: dict[str, Any]) -> str:
    options = [
        f"  {key}={str(option['default']).lower()}  {option['meaning']}"
        for key, option in algorithm["options"].items()
    ]
    return "\n".join([algorithm["summary"], *options])
