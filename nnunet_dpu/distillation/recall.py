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
        scales = zip(weights if self._every_scale else [1.0], answer.logits, references)
        kd = [
            weight * losses.answer_loss(logits, each, temperature=self.temperature, every=EVERY)
            for weight, logits, each in scales
        ]
        terms = {"kd": self.alpha * torch.stack(kd).sum()}
        if self._pairs and (vectors := references[0].vectors) is not None:
            avkd, stored, first = [], vectors.split(self._widths, 2), len(answer.logits) - len(answer.features)
            for project, (ours, theirs) in zip(self.projections, self._pairs):
                reference = references[first + ours]
                masks = reference.masks if reference.counts is None else reference.masks * reference.counts
                present = masks.flatten(2).any(2) & stored[theirs].any(2)
                student = project(losses.class_vectors(answer.features[ours], masks))
                avkd.append(
                    weights[first + ours] * losses.class_vector_loss(student, stored[theirs], present[..., None])
                )
            terms["avkd"] = self.beta * torch.stack(avkd).sum()
        return terms
