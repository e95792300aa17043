"""Reference labels in the form that the losses take."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def precise(x: Tensor) -> Tensor:
    """`x` in at least fp32, channels first: reductions over a few interleaved channels are slow."""
    return x.to(torch.promote_types(x.dtype, torch.float32), memory_format=torch.contiguous_format).contiguous()


@dataclass(frozen=True)
class Reference:
    """What the network should answer.

    Attributes:
        masks: Boolean (batch, head, *size), false wherever a voxel is ignored.
        valid: Boolean (batch, 1, *size), or None if no label is ignored.
        regions: Whether heads are independent sigmoids. Otherwise they are one softmax, background first.
    """

    masks: Tensor
    valid: Tensor | None
    regions: bool

    @classmethod
    def from_labels(
        cls, labels: Tensor, heads: Sequence[Sequence[int]], *, regions: bool, ignore: int | None
    ) -> "Reference":
        """Build from a label map (batch, *size) and the labels that each head stands for."""
        masks = torch.zeros((len(labels), len(heads), *labels.shape[1:]), dtype=torch.bool, device=labels.device)
        for head, members in enumerate(heads):
            for label in members:
                masks[:, head] |= labels == label
        return cls(masks, None if ignore is None else (labels != ignore)[:, None], regions)

    def sampled(self, size: Sequence[int]) -> "Reference":
        """At a coarser scale by nearest neighbour, as nnU-Net's deep supervision takes it."""
        index: tuple = (..., *(slice(step // 2, None, step) for step in self._steps(size)))
        return Reference(self.masks[index], None if self.valid is None else self.valid[index], self.regions)

    def pooled(self, size: Sequence[int]) -> Tensor:
        """The masks max-pooled to a coarser scale, so that thin structures survive and masks may overlap."""
        masks = self.masks
        for axis, step in enumerate(self._steps(size), 2):
            first, *others = masks.unflatten(axis, (-1, step)).unbind(axis + 1)
            for other in others:
                first = first | other
            masks = first
        return masks

    def _steps(self, size: Sequence[int]) -> list[int]:
        return [full // coarse for full, coarse in zip(self.masks.shape[2:], size)]
