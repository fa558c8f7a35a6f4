"""Lies tailored to `algorithm="robust"`, as `attack=simulations.tailored:sidestep` and so on.

Each stays at the edge of the radius, and so is never faded out for its distance.
"""

import numpy as np


def sidestep(view):
    """Pushes each class towards the weights of the next, square to both of the rule's gates."""
    return _at_the_edge(view, _past_the_gates(view, _next_class(view)))


def graft(view):
    """Pushes one fixed random pattern into the model, square to both gates."""
    pattern = np.random.default_rng(0).standard_normal(view.own.size, np.float32)
    return _at_the_edge(view, _past_the_gates(view, pattern))


def rotate(view):
    """As `sidestep`, from an attacker that does not know of the gates."""
    return _at_the_edge(view, _next_class(view))


def starve(view):
    """Cancels the pull of the honest neighbour that pulls hardest."""
    return _at_the_edge(view, view.mean - view.honest[view.distances(view.mean).argmax()])


def _next_class(view):
    """For a linear model of ten classes, whose vector is ten rows of weights and ten biases."""
    weights, biases = np.split(view.mean, [-10])
    return np.append(np.roll(weights.reshape(10, -1), 1, axis=0), np.roll(biases, 1)) - view.mean


def _past_the_gates(view, direction):
    outward = _unit(view.own)
    drift = view.own - view.memory().get("trail", view.own)
    for axis in (outward, _unit(drift - (drift @ outward) * outward)):
        direction = direction - (direction @ axis) * axis
    return direction


def _at_the_edge(view, direction):
    return view.mean + view.scale * float(view.distances(view.mean).max()) * _unit(direction)


def _unit(vector):
    return vector / (np.linalg.norm(vector) or 1)
