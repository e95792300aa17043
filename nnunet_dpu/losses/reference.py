"""Reference labels in the form that the losses take."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor


def precise(x: Tensor) -> Tensor:
    """`x` in at least fp32, channels first: reductions over a few interleaved channels are slow."""
    return x.to(torch.promote_types(x.dtype, torch.float32), memory_format=torch.contiguous_format).contiguous()


def voxel_sums(values: Tensor, counts: Tensor | None) -> Tensor:
    """(batch, head) sums of (batch, head, *size), with each voxel taken `counts` (batch, 1, *size) times."""
    if counts is None:
        return values.flatten(2).sum(2)
    return (values.flatten(2) @ counts.flatten(1)[..., None].to(values.dtype))[..., 0]


@dataclass(frozen=True)
class Heads:
    """What a network's output channels stand for.

    Attributes:
        members: Each head's labels as (head, n), with the first repeated to fill the row.
        regions: Whether heads are independent sigmoids. Otherwise they are one softmax, background first.
    """

    members: Tensor
    regions: bool
    ignore: int | None

    @classmethod
    def of(
        cls,
        labels: Sequence[Sequence[int]],
        *,
        regions: bool = False,
        ignore: int | None = None,
        device: torch.device | None = None,
    ) -> Heads:
        """From the labels that each head stands for."""
        longest = max(map(len, labels))
        rows = [[*head, *[head[0]] * (longest - len(head))] for head in labels]
        return cls(torch.tensor(rows, dtype=torch.int16, device=device), regions, ignore)

    def __len__(self) -> int:
        return len(self.members)


@dataclass(frozen=True)
class Reference:
    """What the network should answer. It holds one label a voxel, however many heads there are.

    Attributes:
        labels: (batch, *size).
        weights: How many voxels each stands for, (batch, *size), if these are a sample.
        answers: The teacher's, packed as in `losses.answers`, (batch, k, *size).
        vectors: The teacher's class vectors near each image, (batch, head, width); zero where it has none.
    """

    labels: Tensor
    heads: Heads
    weights: Tensor | None = None
    answers: Tensor | None = None
    vectors: Tensor | None = None

    @cached_property
    def masks(self) -> Tensor:
        """Boolean (batch, head, *size), false wherever a voxel is ignored."""
        first, *others = self.heads.members.T.reshape(-1, len(self.heads), *[1] * (self.labels.ndim - 1))
        masks = self.labels[:, None] == first
        for members in others:
            masks |= self.labels[:, None] == members
        return masks

    @cached_property
    def counts(self) -> Tensor | None:
        """How often each voxel counts, (batch, 1, *size); None if all count once."""
        if self.heads.ignore is None:
            return None if self.weights is None else self.weights[:, None]
        return ((self.labels != self.heads.ignore) * (1.0 if self.weights is None else self.weights))[:, None]

    def mean(self, values: Tensor) -> Tensor:
        """The sum over heads and mean over the voxels that count."""
        voxels = self.labels.numel() if self.counts is None else self.counts.sum().clamp_min(1)
        return voxel_sums(values, self.counts).sum() / voxels

    def coarse(self, steps: Sequence[int]) -> Reference:
        """Every `steps`-th voxel, as nnU-Net's deep supervision takes them."""
        index: tuple = (..., *(slice(step // 2, None, step) for step in steps))
        return self if max(steps) == 1 else self._changed(lambda maps: maps[index].contiguous())

    def at(self, cells: Tensor, cell: Sequence[int], weights: Tensor) -> Reference:
        """Some `cells` (batch, n) of `cell` voxels each, stacked along the first axis, with their `weights`."""

        def pick(maps: Tensor) -> Tensor:
            rows = by_cell(maps, cell)
            index = cells.view(len(cells), *[1] * (rows.ndim - 3), -1, 1).expand(*rows.shape[:-2], -1, rows.shape[-1])
            return rows.gather(-2, index).view(*rows.shape[:-2], -1, *cell[1:])

        each = weights.repeat_interleave(math.prod(cell), 1).view(len(cells), -1, *cell[1:])
        return replace(self._changed(pick), weights=each)

    def pooled(self, size: Sequence[int]) -> Tensor:
        """The masks max-pooled to a coarser scale, so that thin structures survive and masks may overlap."""
        masks = self.masks
        for axis, coarse in enumerate(size, 2):
            first, *others = masks.unflatten(axis, (coarse, -1)).unbind(axis + 1)
            for other in others:
                first = first | other
            masks = first
        return masks

    def _changed(self, change: Callable[[Tensor], Tensor]) -> Reference:
        return replace(self, labels=change(self.labels), answers=None if self.answers is None else change(self.answers))


def by_cell(maps: Tensor, cell: Sequence[int]) -> Tensor:
    """(..., *size) as (..., cell, voxel of the cell)."""
    lead, axes = maps.ndim - len(cell), 2 * len(cell)
    split = [part for size, step in zip(maps.shape[lead:], cell) for part in (size // step, step)]
    order = [*range(lead), *range(lead, lead + axes, 2), *range(lead + 1, lead + axes, 2)]
    return maps.reshape(*maps.shape[:lead], *split).permute(order).reshape(*maps.shape[:lead], -1, math.prod(cell))
