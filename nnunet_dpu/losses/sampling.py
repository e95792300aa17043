"""Choosing where to compute the loss, so that its cost does not grow with the number of classes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nnunet_dpu.losses.reference import Reference, by_cell

DENSE_HEADS = 8
"""Up to so many heads, every voxel is scored. With more, so few that the logits stay as many."""
FEWEST_CELLS = 256


def sample_cells(reference: Reference, cell: Sequence[int], phase: float) -> tuple[Tensor | None, Reference]:
    """Choose cells of `cell` voxels from each image, weighted so that every sum over voxels keeps its expectation.

    Cells are grouped by their highest label, and by whether they hold a border. A group's share of the sample goes
    with the square root of its size, which favours small structures and borders.

    Args:
        reference: Every voxel's.
        cell: The voxels along each axis that a head answers from one feature vector.
        phase: From 0 to 1. The sample is systematic, so this is all its randomness.

    Returns:
        The cells' flat indices (batch, n) and the reference there; or None and `reference`, if all are to be scored.
    """
    total = reference.labels[0].numel() // math.prod(cell)
    count = max(total * DENSE_HEADS // len(reference.heads), FEWEST_CELLS)
    if count >= total:
        return None, reference
    low, high = by_cell(reference.labels, cell).aminmax(dim=2)
    groups = (2 * high.long() + (low != high)) % 1024  # Labels that share a group still get true weights.
    ones = torch.ones_like(groups, dtype=torch.float64)
    rates = ones.new_zeros(len(groups), 1024).scatter_add_(1, groups, ones).rsqrt().gather(1, groups)
    rates *= count / rates.sum(1, keepdim=True)
    marks = (torch.arange(count, device=rates.device, dtype=rates.dtype) + phase).repeat(len(rates), 1)
    cells = torch.searchsorted(rates.cumsum(1), marks).clamp_max_(total - 1)
    return cells, reference.at(cells, cell, rates.gather(1, cells).reciprocal().float())
