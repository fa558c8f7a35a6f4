"""Finding a backdoor in a torch module, and taking it out, with a few clean samples."""

from bridge_flower.tasks.base import Unrepairable as Unrepairable
