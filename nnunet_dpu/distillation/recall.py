"""KD, MSKD and MAVKD from stored answers, which is how they run unless `teacher_interval` asks for a live teacher."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnunet_dpu.architectures.dpunet import Scales
from nnunet_dpu.distillation.methods import KD, MAVKD, MSKD, Method
from nnunet_dpu.losses import distillation as losses
from nnunet_dpu.losses.reference import Reference

RECALLED: tuple[type[Method], ...] = (KD, MSKD, MAVKD)
"""These very classes: a subclass has a `forward` of its own, which needs a live teacher."""
EVERY = 5
"""Neighbours get much the same answer, so a fifth of the voxels serve. An odd step meets every voxel of a cell."""
FEW_VOXELS = 1024


class Recall(nn.Module):
    """A method's terms, from the answers that came with the batch.

    Args:
        kind: One of `RECALLED`.
        ours: The stride and the width of each of the student's feature maps, finest first.
        theirs: The same for the teacher's class vectors. If none match, it teaches by its logits alone.
    """

    def __init__(
        self,
        kind: type[Method],
        ours: Sequence[tuple[list[int], int]],
        theirs: Sequence[tuple[list[int], int]],
        *,
        alpha: float,
        beta: float,
        temperature: float,
    ) -> None:
        super().__init__()
        self.alpha, self.beta, self.temperature, self._every_scale = alpha, beta, temperature, kind.every_scale
        strides, self._widths = [stride for stride, _ in theirs], [width for _, width in theirs]
        shared = [index for index, (stride, _) in enumerate(ours) if stride in strides and kind.uses_features]
        self._pairs = [(index, strides.index(ours[index][0])) for index in shared]
        self.projections = nn.ModuleList(nn.Linear(ours[a][1], self._widths[b]) for a, b in self._pairs)

    def forward(self, answer: Scales, references: Sequence[Reference], weights: Sequence[float]) -> dict[str, Tensor]:
        """The voxels of all scales go through the logit term as one, each scale's with its weight."""
        heads, first = references[0].heads, len(answer.logits) - len(answer.features)
        logits, packed, counts = [], [], []
        for weight, scale, reference in zip(weights if self._every_scale else [1.0], answer.logits, references):
            if reference.answers is None:
                raise ValueError("This batch carries no answers.")
            logits.append(_thinned(scale))
            packed.append(_thinned(reference.answers))
            each = (
                torch.ones_like(packed[-1][:, :1])
                if reference.weights is None
                else _thinned(reference.weights[:, None])
            )
            counts.append(each * (weight / weights[0] * each.numel() / each.sum() * logits[0].shape[2] / each.shape[2]))
        joined = (torch.cat(parts, 2) for parts in (logits, packed, counts))
        terms = {"kd": self.alpha * losses.answer_loss(*joined, regions=heads.regions, temperature=self.temperature)}
        if not self._pairs or (vectors := references[0].vectors) is None:
            return terms
        avkd, stored = [], vectors.split(self._widths, 2)
        for project, (ours, theirs) in zip(self.projections, self._pairs):
            reference = references[first + ours]
            masks = _thinned(reference.masks)
            masks = masks if reference.counts is None else masks * _thinned(reference.counts)
            present = masks.any(2, keepdim=True) & stored[theirs].any(2, keepdim=True)
            student = project(losses.class_vectors(_thinned(answer.features[ours]), masks))
            avkd.append(weights[first + ours] * losses.class_vector_loss(student, stored[theirs], present))
        return terms | {"avkd": self.beta * torch.stack(avkd).sum()}


def _thinned(maps: Tensor) -> Tensor:
    """(batch, channel, *size) as (batch, channel, voxel), with every `EVERY`-th voxel of a large map."""
    every = EVERY if maps.shape[2:].numel() > FEW_VOXELS else 1
    if maps.stride(1) == 1:  # So that the gradient is channels last too.
        return maps.movedim(1, -1).flatten(1, -2)[:, ::every].mT
    return maps.flatten(2)[..., ::every]
