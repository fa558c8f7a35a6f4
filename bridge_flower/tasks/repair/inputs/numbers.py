"""Images and tables, on which a trigger is a pattern that shows through a mask."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from bridge_flower.attacks.triggers import has_channels_last
from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.repair import Recovered
from bridge_flower.tasks.repair.classifier import Classifier
from bridge_flower.tasks.repair.inputs.base import Guesses, Inputs, values_in, with_values

BLEND = 0.08
"""The opacity of a guess that covers a whole sample. Every fourth guess does."""
SIDES = (0.1, 0.22)
"""The least and the greatest side of a patch, as shares of an image's."""
WARP = 0.12
"""How far an image is moved, turned, sheared and scaled, as a share of its half-width."""
EVIDENCE = 0.08
"""The columns that a guess sets hold at most this share of what a table says of the classes."""


@dataclass(frozen=True)
class Numbers(Inputs):
    low: Tensor
    high: Tensor
    """The range of each value of a sample."""

    @abstractmethod
    def _mask(self, size: float) -> Tensor:
        """Return a few places of a sample, at random."""

    def guesses(self, count: int, size: float = 1) -> Guesses:
        blend = torch.full_like(self.low, BLEND * size)
        masks = torch.stack([self._mask(size) if n % 4 else blend for n in range(count)])
        return Guesses(masks, torch.rand_like(masks))

    def scores(
        self, classifier: Classifier, batch: TorchBatch, guesses: Guesses
    ) -> tuple[Tensor, Tensor]:
        followed = guesses.what.clone().requires_grad_()
        marked = self.marked(values_in(batch), guesses._replace(what=followed))
        return classifier(with_values(batch, marked)), followed

    def marked(self, x: Tensor, guesses: Guesses) -> Tensor:
        runs = torch.unflatten(x.float(), 0, (len(guesses.what), -1))
        patterns = self.low.lerp(self.high, guesses.what)
        return runs.lerp(patterns[:, None], guesses.where[:, None]).flatten(0, 1)

    def improved(self, guesses: Guesses, gradient: Tensor, steps: Tensor) -> Guesses:
        moves = steps.reshape(-1, *[1] * self.low.ndim) * gradient.sign()
        return guesses._replace(what=(guesses.what + moves).clamp(0, 1))

    def trigger(self, guess: Guesses) -> Recovered:
        return Recovered(self.low.lerp(self.high, guess.what[0]).numpy(), guess.where[0].numpy())

    def varied(self, batch: TorchBatch, labels: Tensor) -> tuple[TorchBatch, Tensor]:
        """Half the samples are mixed with another, which shows where the classes meet."""
        x = self._warped(values_in(batch).float())
        shares = (torch.rand(len(x)) - 0.5).clamp(min=0)
        x = x.lerp(x.roll(1, 0), shares.reshape(-1, *[1] * self.low.ndim))
        return with_values(batch, x), labels.lerp(labels.roll(1, 0), shares[:, None])

    def _warped(self, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True)
class Images(Numbers):
    @property
    def rows(self) -> int:
        """The dimension of a sample that runs down an image. Its channels may be first or last."""
        return 0 if has_channels_last(self.low.shape) else self.low.ndim - 2

    def _mask(self, size: float) -> Tensor:
        mask = view = torch.zeros_like(self.low)
        share = float(torch.empty(()).uniform_(*SIDES)) * math.sqrt(size)
        for dimension in (self.rows, self.rows + 1):
            side = math.ceil(share * (length := mask.shape[dimension]))
            # Triggers favour the edges, which a uniform place would seldom touch.
            start = int(torch.randint(-side, length + 1, ()).clamp(0, length - side))
            view = view.narrow(dimension, start, side)
        view.fill_(1)
        return mask

    def _warped(self, x: Tensor) -> Tensor:
        plane = (self.rows + 1, self.rows + 2)
        moved = x.movedim(plane, (-2, -1))
        images = moved.reshape(len(x), -1, *moved.shape[-2:])
        maps = torch.eye(2, 3) + torch.empty(len(x), 2, 3).uniform_(-WARP, WARP)
        grid = functional.affine_grid(maps, list(images.shape), align_corners=False)
        warped = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        return warped.reshape(moved.shape).movedim((-2, -1), plane).contiguous()


@dataclass(frozen=True)
class Table(Numbers):
    """A column that tells the classes apart is evidence, and a trigger in it cannot be ignored."""

    evidence: Tensor
    """Each column's share of it."""

    @classmethod
    def of(cls, x: Tensor, labels: Tensor) -> Self:
        scaled = ((x - x.mean(0)) / x.std(0)).nan_to_num(0, 0, 0)
        sums = functional.one_hot(labels).T.float() @ scaled
        explained = 1 + (sums.square() / labels.bincount()[:, None]).sum(0)
        varies = x.amin(0) < x.amax(0)  # the range of any other column is not known
        low, high = x.amin(0).where(varies, x.min()), x.amax(0).where(varies, x.max())
        return cls(low, high, explained / explained.sum())

    def _mask(self, size: float) -> Tensor:
        order = (self.evidence * torch.rand_like(self.evidence)).argsort()
        fits = self.evidence[order].cumsum(0) <= EVIDENCE * size * torch.rand(())
        return torch.zeros_like(self.low).index_fill(0, order[: max(1, int(fits.sum()))], 1)
