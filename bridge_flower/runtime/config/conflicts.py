"""Keys that are each valid, but that another key or the algorithm rules out or leaves idle."""

from collections.abc import Iterator
from pathlib import Path

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.optimiser import FROM_TASK, OPTIMISER_KEYS, SGD
from bridge_flower.attacks.base import Attack, Goal
from bridge_flower.common import ConfigError, spelled
from bridge_flower.data.datasets import DATASETS, SOURCES
from bridge_flower.data.trusted import MOST_FOR_REPAIR, NEEDS_SERVER, OWN, names_a_function
from bridge_flower.runtime.config.keys import DEFAULTS, Config
from bridge_flower.runtime.config.values import ONLY_PEERS_ARE_UNLIMITED, SERVER
from bridge_flower.tasks.kinds import kind_of
from bridge_flower.topology.families import FAMILIES


def refuse_conflicts(config: Config, algorithm: Algorithm) -> None:
    def refuse(key: str, reason: str) -> None:
        if _changed(config, key):
            raise ConfigError(f"{spelled(key)} cannot be honoured: {reason}. Leave it out.")

    name = config.algorithm
    for key in sorted(OPTIMISER_KEYS - algorithm.honours):
        refuse(key, f"{name} has a step of its own")
    for key, reason in kind_of(config).refused_keys(config).items():
        refuse(key, reason)
    check_trusted(config, algorithm)
    if config.app:
        refuse("fraction", "an app's own strategy samples its clients")
        refuse("epsilon", "an app trains by its own code, where it can use Opacus")
    for key in () if config.budget else ("delta", "clip_norm", "private_rounds"):
        refuse(key, "without epsilon, nothing is private")
    if config.topology != SERVER:
        refuse("fraction", "it is for topology=server")
    else:
        for key in ("edge_uptime", "message_loss", "max_delay", "faulty_links", "directed"):
            refuse(key, "a star's links are not simulated")
        refuse("compression", "it is for the links of a graph")
        if not algorithm.communicates or algorithm.exchanges(config.rounds) > 1:
            raise ConfigError(
                f"{name} cannot run on a server. Choose a graph, or another algorithm."
            )
    if config.consensus_steps and (config.topology == SERVER or not algorithm.communicates):
        refuse("consensus_steps", "the nodes exchange no models with each other")
    if config.staleness and config.consensus_steps:
        refuse("consensus_steps", "nodes that are out of step have no last exchanges in common")
    if config.unlimited:
        if config.overlay != "direct":
            raise ConfigError(ONLY_PEERS_ARE_UNLIMITED)
        if config.consensus_steps:
            refuse("consensus_steps", "an unlimited run has no last round")
        if config.budget and not config.private_rounds:
            raise ConfigError("In an unlimited run, set private-rounds to how long epsilon lasts.")
        if "balance" in name.split("+"):
            raise ConfigError("balance narrows its radius over the run. Give a number of rounds.")
    if not algorithm.takes_tensors:
        refuse("device", f"{name} is written for NumPy's arrays")
    if config.optimizer != SGD:
        for key in ("momentum", "nesterov", "l1"):
            refuse(key, "it is for optimizer=sgd")
    if config.optimizer == FROM_TASK:
        refuse("weight_decay", "the task's optimiser has its own")
    if not config.momentum:
        refuse("nesterov", "it needs a momentum above 0")
    if not config.decay_rounds and config.schedule != "constant":
        refuse("schedule", "decay-rounds=0 keeps the rate constant")
    if not algorithm.communicates:
        refuse("detect", f"with {name} no node hears another")
    if not algorithm.tolerates_delay:
        for key in ("max_delay", "compression"):
            refuse(key, f"what {name} sends differs in kind between exchanges")
    if config.max_delay:
        refuse("compression", "under max-delay, codes would arrive out of order")
    if algorithm.exchanges(config.rounds) > 1:
        refuse("staleness", f"{name} has several exchanges in a round")
    for key in ("when_short", "round_interval") if config.overlay != "direct" else ():
        refuse(key, "it is for real devices with overlay=direct")
    if config.staleness and config.overlay != "direct":
        raise ConfigError("staleness needs overlay=direct: the relay keeps the nodes in step.")


def takes_trusted(algorithm: Algorithm) -> bool:
    return bool(algorithm.defence and algorithm.defence.takes_trusted)


def check_trusted(config: Config, algorithm: Algorithm) -> None:
    if not (trusted := config.trusted):
        return
    if not takes_trusted(algorithm.on_star() if config.topology == SERVER else algorithm):
        reason = f"{config.algorithm} has no use for it. Leave it out, or set algorithm=robust"
    elif config.app and isinstance(trusted, int) and config.topology != SERVER:
        reason = NEEDS_SERVER
    elif config.app and isinstance(trusted, int) and trusted > MOST_FOR_REPAIR:
        reason = f"an app's server uses at most {MOST_FOR_REPAIR:,} samples. Lower it"
    elif config.app and isinstance(trusted, str) and not names_a_function(trusted):
        reason = "an app finds its own data. Name a function that gives a loss, as module:name"
    elif names_a_function(trusted) and not config.app:
        reason = "a function is for an app. Give a number of samples, or a file of them"
    elif trusted == OWN and config.topology == SERVER:
        reason = "a server has no data of its own. Give a number of samples, or a file of them"
    else:
        return
    raise ConfigError(f"trusted={trusted} cannot be honoured: {reason}.")


def idle_keys(
    config: Config, algorithm: Algorithm, named_graph: bool, attacks: list[Attack | None]
) -> Iterator[str]:
    """Warn of each key that was changed, but that another key leaves without effect."""
    yield from idle_graph_keys(config, named_graph)
    idle = {}
    if all(attack is None or attack.scale is None for attack in attacks):
        idle["attack_scale"] = f"attack={config.attack}"
    if config.attack == "none":
        idle |= dict.fromkeys(["attack_start", "attack_stop", "faulty_links"], "attack=none")
    used = {key for attack in attacks if attack for key in attack.goal_keys}
    idle |= {key: f"attack={config.attack}" for key in Goal._fields if key not in used}
    if config.partition != "dirichlet":
        idle["dirichlet_alpha"] = f"partition={config.partition}"
    if config.overlay != "direct":
        idle |= dict.fromkeys(["certs", "insecure", "join_timeout"], f"overlay={config.overlay}")
    if config.dataset not in SOURCES:
        idle["data_dir"] = idle["download"] = f"dataset={config.dataset}"
    idle |= dict.fromkeys(_unread_keys(config), f"dataset={config.dataset}")
    if config.detect == "off":
        idle["detect_window"] = idle["detect_threshold"] = "detect=off"
    if config.decay_rounds and config.schedule_for(algorithm) == "constant":
        idle["decay_rounds"] = "a constant schedule"
    if not algorithm.communicates:
        keys = ["edge_uptime", "message_loss", "max_delay", "faulty_links", "compression"]
        idle |= dict.fromkeys(keys, f"algorithm={config.algorithm}")
    for key, cause in idle.items():
        if _changed(config, key):
            yield f"{spelled(key)} has no effect with {cause}."


def _unread_keys(config: Config) -> list[str]:
    """Return the keys for reading the user's files that this data set has no use for."""
    of_tables = ["label", "ignore", "categorical", "header", "missing", "standardise"]
    of_tables += ["missing_values", "as_is"]
    if config.data_schema:
        return []
    if config.dataset in DATASETS:
        return [*of_tables, "image_size", *["test_share"] * (not config.task)]
    suffix = Path(config.dataset).suffix.lower()
    return {".npz": [*of_tables, "image_size"], ".csv": ["image_size"]}.get(suffix, [])


def idle_graph_keys(config: Config, named: bool) -> Iterator[str]:
    family = FAMILIES.get(config.topology)
    used = (family.keys if family else ()) if named else ("directed",)
    shaping = dict.fromkeys(key for family in FAMILIES.values() for key in family.keys)
    for key in [*shaping, "directed"]:
        if key not in used and _changed(config, key):
            yield f"{spelled(key)} has no effect with this topology."


def _changed(config: Config, key: str) -> bool:
    return bool(getattr(config, key) != getattr(DEFAULTS, key))
