"""What the live page shows of a small run."""

SMALL = {"algorithm": "bridge-t", "nodes": 6, "topology": "complete", "b": 1, "rounds": 2}


def facts(view):
    return {fact.label: fact.value for fact in view.facts}
