"""Images and tables, on which a trigger is a pattern that shows through a mask."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.repair.classifier import Classifier
from bridge_flower.tasks.repair.inputs.base import Guesses, Inputs

BLEND = 0.08
"""The opacity of a guess that covers a whole sample. Every fourth guess does."""
SIDES = (0.1, 0.22)
"""The least and the greatest side of a patch, as shares of an image's."""
WARP = 0.12
"""How far an image is moved, turned, sheared and scaled, as a share of its half-width."""
COLUMNS = 0.125
"""The share of a table's columns that a guess sets."""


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
        marked = self.marked(self.values(batch), guesses._replace(what=followed))
        return classifier(self.with_values(batch, marked)), followed

    def marked(self, x: Tensor, guesses: Guesses) -> Tensor:
        runs = x.float().unflatten(0, (len(guesses.what), -1))
        patterns = self.low.lerp(self.high, guesses.what)
        return runs.lerp(patterns[:, None], guesses.where[:, None]).flatten(0, 1)

    def improved(self, guesses: Guesses, gradient: Tensor, step: float) -> Guesses:
        return guesses._replace(what=(guesses.what + step * gradient.sign()).clamp(0, 1))

    def varied(self, batch: TorchBatch, labels: Tensor) -> tuple[TorchBatch, Tensor]:
        """Half the samples are mixed with another, which shows where the classes meet."""
        x = self._warped(self.values(batch).float())
        shares = (torch.rand(len(x)) - 0.5).clamp(min=0)
        x = x.lerp(x.roll(1, 0), shares.reshape(-1, *[1] * self.low.ndim))
        return self.with_values(batch, x), labels.lerp(labels.roll(1, 0), shares[:, None])

    def _warped(self, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True)
class Images(Numbers):
    @property
    def rows(self) -> int:
        """The dimension of a sample that runs down an image. Its channels may be first or last."""
        shape = self.low.shape
        return 0 if len(shape) == 3 and shape[2] < min(shape[:2]) else len(shape) - 2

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
    def _mask(self, size: float) -> Tensor:
        columns = len(self.low)
        return (torch.randperm(columns) < math.ceil(COLUMNS * size * columns)).float()
