"""The batches of one training: which kind comes when, and how a validation batch is scored."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_dpu.distillation.objective import Objective
from nnunet_dpu.losses.reference import Reference, voxel_sums
from nnunet_dpu.trainers.patches import Cut, Patches

FOREGROUND_IN_CROPS = 0.75
SAMPLE_VOXELS, SAMPLE_BATCHES = 2**20, 8
Batch = tuple[Tensor, Reference]


@dataclass(frozen=True, kw_only=True)
class Batches:
    """Draws full patches, or twice as many crops. A thread cuts the next batch while the step runs.

    Attributes:
        foreground: The share of full patches that is cut near a structure.
        seed: Differs between ranks.
    """

    training: Patches
    validation: Patches
    size: int
    patch: Sequence[int]
    crop: Sequence[int]
    foreground: float
    seed: Sequence[int]
    _reader: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "patches"))
    _ahead: dict[tuple[int, bool], Future[Cut]] = field(default_factory=dict)

    def for_step(self, step: int, *, crops: bool) -> Batch:
        cutting = self._ahead.pop((step, crops), None) or self._reader.submit(self._cut, step, crops)
        self._ahead.clear()
        self._ahead[step + 1, crops] = self._reader.submit(self._cut, step + 1, crops)
        return self.training.finish(cutting.result())

    def sample(self) -> Tensor:
        """The images of the first batches of crops, as one. Few batches, if they are large."""
        count = min(math.ceil(SAMPLE_VOXELS / (2 * self.size * math.prod(self.crop))), SAMPLE_BATCHES)
        return torch.cat([self.for_step(step, crops=True)[0] for step in range(count)])

    def for_validation(self, count: int) -> Iterator[Batch]:
        """The same batches every time."""
        for index in range(count):
            cut = self.validation.cut([*self.seed, index], self.size, self.patch, self.foreground)
            yield self.validation.finish(cut)

    def _cut(self, step: int, crops: bool) -> Cut:
        if crops:
            return self.training.cut([*self.seed, step], 2 * self.size, self.crop, FOREGROUND_IN_CROPS)
        return self.training.cut([*self.seed, step], self.size, self.patch, self.foreground)


@torch.no_grad()
def validate(student: nn.Module, objective: Objective, images: Tensor, reference: Reference) -> dict[str, Any]:
    """The loss and the confusion counts of one batch, as nnU-Net's `validation_step` returns them."""
    answer, references = objective.answer(student, images, reference)
    logits, scored, regions = answer.logits[0], references[0], reference.heads.regions
    if regions:
        predicted = logits > 0
    else:
        predicted = torch.zeros_like(scored.masks).scatter_(1, logits.max(1, keepdim=True).indices, True)
    masks = predicted & scored.masks, predicted, scored.masks
    sums = torch.stack([voxel_sums(mask.float(), scored.counts).sum(0) for mask in masks])
    both, ours, theirs = sums[:, int(not regions) :].cpu().numpy()
    loss = objective.supervised(answer, references).item()
    return {"loss": loss, "tp_hard": both, "fp_hard": ours - both, "fn_hard": theirs - both}
