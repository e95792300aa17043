"""The Dice family, and Dice plus cross-entropy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from nnunet_dpu.losses.reference import Reference, precise, voxel_sums

SMOOTH = 1e-5


@dataclass(frozen=True, kw_only=True)
class Dice:
    """Soft Dice and its relatives. The defaults are nnU-Net's; `docs/dice.md` has the formulas.

    Attributes:
        squared: Square the probabilities in the denominator (Milletari et al. 2016).
        average: `macro` averages the classes' scores; `micro` pools their sums into one score.
        weights: One weight a foreground class or region, or `generalised` for 1 / volume² (Sudre et al. 2017).
        jaccard: Score J = D / (2 - D).
        batch: Pool the images of a batch before scoring. None leaves it to the plans' `batch_dice`.
    """

    squared: bool = False
    average: Literal["macro", "micro"] = "macro"
    weights: Sequence[float] | Literal["generalised"] | None = None
    jaccard: bool = False
    batch: bool | None = None

    def score(
        self,
        probabilities: Tensor,
        masks: Tensor,
        sum_ranks: Callable[[Tensor], Tensor] | None = None,
        counts: Tensor | None = None,
    ) -> Tensor:
        """The mean score, from 0 to 1.

        Args:
            probabilities: Foreground heads only.
            masks: The reference, in the same shape.
            sum_ranks: A differentiable sum over DDP ranks, which completes the batch.
            counts: How many voxels each stands for, (batch, 1, *size). By default one.
        """
        predicted = precise(probabilities).flatten(2)
        truth = masks.flatten(2).to(predicted.dtype)
        parts = predicted * truth, predicted**2 if self.squared else predicted, truth
        sums = torch.stack([voxel_sums(part, counts) for part in parts])
        if self.batch:
            sums = sums.sum(1, keepdim=True)
            sums = sums if sum_ranks is None else sum_ranks(sums)
        overlap, total, weights = sums[0], sums[1] + sums[2], self._weights(sums[2].detach())
        if self.average == "micro":
            overlap, total = (weights * overlap).sum(1, keepdim=True), (weights * total).sum(1, keepdim=True)
        score = (2 * overlap + SMOOTH) / (total + SMOOTH)
        if self.jaccard:
            score = score / (2 - score)
        return score.mean() if self.average == "micro" else (weights * score).sum(1).mean()

    def _weights(self, volumes: Tensor) -> Tensor:
        """Weights that sum to 1 over the classes."""
        if self.weights is None:
            weights = torch.ones_like(volumes)
        elif self.weights == "generalised":
            # An empty class would weigh infinitely much: it counts like the smallest one present.
            smallest = volumes.where(volumes > 0, volumes.amax(1, keepdim=True).clamp_min(1)).amin(1, keepdim=True)
            weights = (smallest / volumes.maximum(smallest)) ** 2
        else:
            weights = torch.tensor(self.weights).to(volumes, non_blocking=True).expand_as(volumes)
        return weights / weights.sum(1, keepdim=True)


def supervised_loss(
    logits: Tensor, reference: Reference, dice: Dice, sum_ranks: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """Cross-entropy, averaged over the voxels that are not ignored, minus the Dice score; nnU-Net's sign and scale."""
    logits = precise(logits)
    masks, counts = reference.masks.to(logits.dtype), reference.counts
    if reference.heads.regions:
        entropy = torch.nn.functional.binary_cross_entropy_with_logits(logits, masks, reduction="none")
        # nnU-Net averages over regions without an ignore label, and sums over them with one.
        entropy = reference.mean(entropy) / (masks.shape[1] if reference.heads.ignore is None else 1)
        probabilities = logits.sigmoid()
    else:
        log_probabilities = logits.log_softmax(1)
        entropy = -reference.mean(log_probabilities * masks)
        probabilities, masks = log_probabilities[:, 1:].exp(), masks[:, 1:]
    return entropy - dice.score(probabilities, masks, sum_ranks, counts)
