"""From sets of keys to cells: each checked, named by the run that it needs, and given baselines."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from bridge_flower.algorithms.catalogue import find_method
from bridge_flower.common import ConfigError, load_users
from bridge_flower.lab.sweep.baselines import BASELINES, baseline_keys
from bridge_flower.lab.sweep.users_files import app_digest, fingerprints, users_names
from bridge_flower.runtime.config.attackers import ATTACK_KEYS, settled_attackers
from bridge_flower.runtime.config.conflicts import takes_trusted
from bridge_flower.runtime.config.keys import DEFAULTS, make_config
from bridge_flower.runtime.config.values import AUTO, options_in
from bridge_flower.runtime.control import needs_control
from bridge_flower.runtime.planning.make import plan_without_data, with_tasks_optimiser
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.search.trials import ScaleSearch

_NOT_IN_A_SWEEP = {
    "out": "Use --out for the sweep's folder",
    "resume": "The same command resumes a sweep",
    "hosts": "Each cell has one host, and --jobs says how many run at once",
    "overlay": "Each cell has one host",
    "staleness": "A simulation keeps in step",
    "checkpoint-every": "A cell that was cut off starts again",
}


@dataclass
class Cell:
    keys: dict[str, Any]
    """Those that the file gives, each in its one form."""
    run: str
    """The name of its result. Cells that come out the same have the same."""
    baseline: bool = False
    baselines: list[int] = field(default_factory=list)
    """The places, in the sweep's list of cells, of those that it is held against."""
    refusal: str = ""
    """Why these keys cannot be run, where that is plain without the data."""
    app_digest: str = ""
    """Of the code and config of the user's app, as they were when the cell was named."""
    searches: bool = False
    """Whether its result is the worst of several runs, at different scales of the attack."""
    identity: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """What `run` is a digest of. It is not stored."""
    has_control: bool = field(default=False, compare=False, repr=False)
    """Whether it needs a run with no attacker, for a backdoor's baseline. It is not stored."""


def make_cells(grid: Iterable[Mapping[str, Any]], baselines: bool) -> list[Cell]:
    sets = _with_rivals_trusting_nothing(list(map(_checked, grid)))
    distinct = {name_of(with_defaults(keys)): keys for keys in sets}.values()
    for name, key in users_names(distinct).items():
        load_users(key, name)
    cells: list[Cell] = []
    added: dict[str, tuple[int, Cell]] = {}
    digest_of = cache(app_digest)
    for keys in distinct:
        cell, nodes = make_cell(keys, digest_of)
        cells.append(cell)
        for name in BASELINES if baselines and not cell.refusal else ():
            own = baseline_keys(name, keys, nodes)
            if (same := name_of(with_defaults(own))) not in added:
                baseline, _ = make_cell(own, digest_of, baseline=True)
                added[same] = len(distinct) + len(added), baseline
            cell.baselines.append(added[same][0])
    if all(cell.refusal for cell in cells):
        raise ConfigError(f"No cell can run. {cells[0].refusal}")
    _check_one_folder_each(cells)
    return cells + [cell for _, cell in added.values()]


def make_cell(
    keys: dict[str, Any], digest_of: Callable[[str, str], str], baseline: bool = False
) -> tuple[Cell, int]:
    """Return the cell of some valid keys, and how many nodes it has.

    `digest_of` stands for `app_digest`, which many cells should not each compute.
    """
    try:
        search = ScaleSearch.of(config := make_config(keys))
        plan = plan_without_data(with_tasks_optimiser(search.at_defaults if search else config))
        digest = plan.config.app and digest_of(plan.config.app, plan.config.app_config)
    except ConfigError as error:
        return Cell(keys, name_of(keys), baseline, refusal=str(error)), 0
    if plan.own_graph or plan.config.nodes != config.nodes:  # the graph or the data decides
        keys = keys | {"nodes": plan.config.nodes}
    if plan.config.topology != config.topology:  # a few sites are all linked
        keys = keys | {"topology": plan.config.topology}
    identity = _identity(plan)
    if search:
        identity["attack-scale"] = search.requested()
    if digest:  # only the app knows its own number of rounds, and it is not imported here
        identity |= {"app-digest": digest, "rounds": keys.get("rounds", AUTO)}
    cell = Cell(
        keys,
        name_of(identity),
        baseline,
        app_digest=digest,
        searches=bool(search),
        identity=identity,
        has_control=needs_control(plan),
    )
    return cell, plan.config.nodes


def with_defaults(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return every key. An app's own number of rounds is `auto`."""
    every = DEFAULTS.keys() | ({"rounds": AUTO} if keys.get("app") else {}) | dict(keys)
    return every | settled_attackers(every)


def varying_keys(key_sets: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the keys that differ among some sets, in the config's order."""
    usual = DEFAULTS.keys()
    sets = [dict(keys) | settled_attackers(usual | dict(keys)) for keys in key_sets]
    known = dict.fromkeys([*usual, *(key for keys in sets for key in keys)])
    return [key for key in known if len({keys.get(key, usual.get(key)) for keys in sets}) > 1]


def written(keys: Mapping[str, Any]) -> str:
    """Return keys as a command line has them."""
    return " ".join(
        f"{key}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in keys.items()
    )


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    keys = make_config(given).keys()
    for key, reason in _NOT_IN_A_SWEEP.items():
        harmless = (key, keys[key]) in (("hosts", 1), ("checkpoint-every", 0))
        if keys[key] != DEFAULTS.keys()[key] and not harmless:
            raise ConfigError(f"{key} cannot be honoured in a sweep. {reason}. Leave it out.")
    return {key: value for key, value in keys.items() if key in given}


def _with_rivals_trusting_nothing(sets: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Beside a method that takes trusted samples, the others run with none, as their keys say."""

    def is_rival(keys: dict[str, Any]) -> bool:
        try:
            config = make_config(keys)
            method = find_method(config.algorithm, options_in(config.options))
            return not takes_trusted(method.make(config.b))
        except ConfigError:  # its cell will say why
            return False

    rivals = {place: is_rival(keys) for place, keys in enumerate(sets) if keys.get("trusted")}
    if all(rivals.values()):
        return sets
    return [keys | {"trusted": 0} if rivals.get(at) else keys for at, keys in enumerate(sets)]


def _identity(plan: Plan) -> dict[str, Any]:
    """Return what decides a run's files, with `auto` settled and without what has no effect."""
    adversary = plan.adversary
    idle = set() if plan.method.takes_b else {"b"}
    measures_backdoor = bool(adversary.backdoors)
    if not (adversary.faulty or adversary.links or measures_backdoor):
        idle |= ATTACK_KEYS
    identity = {key: value for key, value in plan.identity.items() if key not in idle}
    identity |= {"repair": True} if plan.repairs else {}
    if plan.config.app and not (plan.config.repair or plan.config.trusted):
        identity["repair"] = False  # the app's own strategy may have trusted samples
    names = plan.topology.names if plan.own_graph else None
    identity |= {"evaluations": [plan.eval_every, plan.config.eval_samples], "names": names}
    return identity | ({"files": files} if (files := fingerprints(plan.config.keys())) else {})


def name_of(keys: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(keys, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _check_one_folder_each(cells: Iterable[Cell]) -> None:
    folders: dict[str, object] = {}
    for cell in cells:
        if folders.setdefault(cell.run, cell.keys.get("data-dir")) != cell.keys.get("data-dir"):
            raise ConfigError(
                "Two cells differ in data-dir alone, which only says where a data set lies. "
                "Give each folder a sweep of its own."
            )
