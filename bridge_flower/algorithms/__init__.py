"""What a node sends, and how it steps. These are the parts of an algorithm of your own."""

from bridge_flower.algorithms.base import Algorithm, Gossip, StepContext
from bridge_flower.defences.inbox import Inbox

__all__ = ["Algorithm", "Gossip", "Inbox", "StepContext"]
