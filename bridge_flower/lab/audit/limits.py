"""What an audit did not test."""

from bridge_flower.attacks import ATTACKS as ALL_ATTACKS
from bridge_flower.lab.audit.search import Search
from bridge_flower.lab.audit.subject import Subject
from bridge_flower.lab.audit.trials import ATTACKS, BACKDOOR

_MALFORMED = ("nan", "malformed")
_COVERED = ("none", "ipm", *_MALFORMED, *(attack.name for attack in ATTACKS))


def not_tested(subject: Subject, search: Search) -> list[dict[str, str]]:
    """Return a topic and a text for each gap. Those of this app come first."""
    config, attackers = subject.plan.config, len(subject.plan.adversary.faulty)
    gaps: dict[str, str] = {}
    for reason in dict.fromkeys(search.skipped.values()):
        names = [name for name, why in search.skipped.items() if why == reason]
        gaps[f"Data poisoning by {' and '.join(sorted(names, reverse=True))}"] = reason
    if dropped := [row.defence.name for row in search.rows if row.missing]:
        gaps["Runs dropped for the budget"] = (
            f"These were not tested in full, so their worst cases may be lower: "
            f"{'; '.join(dropped)}. The same command continues with them."
        )
    spared = [row for row in search.rows if not (row.complete or row.missing or row.obstacle)]
    if spared:
        gaps["Other scales, where a figure has ≤"] = (
            "Only the app as it is and the defences that could be recommended were searched in "
            f"full. These may do worse: {'; '.join(row.defence.name for row in spared)}."
        )
    gaps |= {row.defence.name: row.obstacle for row in search.rows if row.obstacle}
    if subject.sampled < config.nodes:
        gaps["Other samples of the nodes"] = (
            f"The strategy samples {subject.sampled} of the {config.nodes} nodes, so the attackers "
            "took part only when they were drawn. Another draw may give them more say."
        )
    gaps["More attackers, or other nodes"] = (
        f"Every figure is for {config.nodes} nodes, of which {attackers} attacked, over "
        f"{config.rounds} rounds. A rule promises nothing against more than b attackers. Set "
        "nodes=N and byzantine=N to match your federation."
    )
    gaps["Other seeds"] = (
        f"Each figure comes from one run with seed={config.seed}, which also chose the attackers. "
        "Small differences may be chance."
    )
    gaps["Inflated num-examples"] = (
        "The attackers reported a typical number of examples. A real one can claim a huge number, "
        "and so take over a weighted mean. Screened gives every node one vote."
    )
    gaps["NaN and malformed replies"] = (
        "The simulation drops these before the strategy sees them. In production Screened does so "
        "too, but one such reply can stop or ruin any of Flower's own strategies."
    )
    others = ", ".join(name for name in ALL_ATTACKS if name not in _COVERED)
    gaps["Other attacks"] = (
        f"The built-in attacks {others} were not tried, nor attacks that are combined, start late, "
        "or are designed against one rule. A search can also miss a narrow peak between two "
        "scales. The true worst case may be lower."
    )
    if BACKDOOR not in search.skipped:
        gaps["Other backdoors"] = "There was one trigger, in a corner, and one target class."
    gaps["Graphs and the server"] = (
        "The app ran with its own server, which was honest. Decentralised graphs, privacy leaks "
        "and the network were not tested."
    )
    return [{"topic": topic, "text": text} for topic, text in gaps.items()]
