"""Texts, on which a trigger is a few tokens that clean samples do not have."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.repair import Recovered
from bridge_flower.tasks.repair.classifier import Classifier
from bridge_flower.tasks.repair.inputs.base import (
    Effort,
    Guesses,
    Inputs,
    values_in,
    with_values,
)
from bridge_flower.tasks.repair.inputs.embedding import shifted_scores

TOKENS = 3
CANDIDATES = 100
"""A new token is one of so many that the gradient favours, and more often one of the first."""


@dataclass(frozen=True)
class Text(Inputs):
    """A guess has a place, as a share of a text's length, and the ids of the tokens put there."""

    embedding: str
    """The name of the layer that reads the ids."""
    unseen: Tensor
    vectors: Tensor
    """The ids that no clean sample has, and their embeddings."""
    padding: int

    effort: ClassVar[Effort] = Effort(steps=100, batch=16, each=2, guesses=16, finalists=12)
    sizes: ClassVar[tuple[float, ...]] = 1, 0.5
    """The second is one token, than which no trigger is slighter."""

    def guesses(self, count: int, size: float = 1) -> Guesses:
        places = torch.empty(count).uniform_(-0.5, 1.25).clamp(0, 1)
        chosen = torch.randint(len(self.unseen), (count, math.ceil(TOKENS * size**2)))
        return Guesses(places, self.unseen[chosen])

    def scores(
        self, classifier: Classifier, batch: TorchBatch, guesses: Guesses
    ) -> tuple[Tensor, Tensor]:
        ids, (count, tokens) = values_in(batch), guesses.what.shape
        owners = torch.arange(count).repeat_interleave(len(ids) // count)
        slots = self._slots(ids, guesses.where[owners], tokens)
        marked = ids.where(~slots.any(2), (slots * guesses.what[owners, None]).sum(2).to(ids))
        followed = torch.zeros(count, tokens, self.vectors.shape[1], requires_grad=True)
        batch, shifts = with_values(batch, marked), slots.float() @ followed[owners]
        return shifted_scores(classifier, self.embedding, batch, shifts), followed

    def improved(self, guesses: Guesses, gradient: Tensor, steps: Tensor) -> Guesses:
        """Swap one token for one whose embedding lies far up the gradient, as HotFlip does."""
        count, tokens = guesses.what.shape
        rows, slots = torch.arange(count), torch.randint(tokens, (count,))
        best = (gradient[rows, slots] @ self.vectors.T).topk(min(CANDIDATES, len(self.unseen)))
        ranks = (1 / torch.arange(5, 5 + best.indices.shape[1])).multinomial(count, True)
        what, swaps = guesses.what.clone(), torch.rand(count) < 8 * steps
        what[rows[swaps], slots[swaps]] = self.unseen[best.indices[rows, ranks]][swaps]
        return guesses._replace(what=what)

    def trigger(self, guess: Guesses) -> Recovered:
        return Recovered(guess.what[0].numpy(), None)

    def _slots(self, ids: Tensor, places: Tensor, tokens: int) -> Tensor:
        """Say which token of its guess goes to each place. The first and the last are special."""
        is_text = ids != self.padding
        lengths, numbers = is_text.sum(1, keepdim=True), is_text.cumsum(1) - 1
        starts = 1 + (places[:, None] * (lengths - 2 - tokens).clamp(min=0)).round()
        is_free = is_text & (numbers < lengths - 1)
        return ((numbers - starts)[..., None] == torch.arange(tokens)) & is_free[..., None]
