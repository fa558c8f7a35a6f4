"""Clients whose models move by a known amount in each round."""


def drifting(own, node, round):
    """Each node moves by its own number, so that its path tells which node it is."""
    return {key: values + values.dtype.type(node) for key, values in own.items()}


def firsts(result):
    return {name: model["w"].numpy()[0] for name, model in result.models.items()}
