"""The part of a plan that needs the cases themselves: which axes may be mirrored, and how strongly to augment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nnunet_dpu.trained.model import Setup
from nnunet_dpu.trainers.cases import Cases
from nnunet_dpu.trainers.planner import Plan, augmentation_strength
from nnunet_dpu.trainers.settings import Settings
from nnunet_dpu.trainers.symmetry import mirror_pairs

SURVEYED_CASES = 24
UPRIGHT_ANGLE = math.radians(30)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Checkpoints store these fields.

    Attributes:
        augmentation: As the setting.
        pair: The names of two structures that mirroring would swap, if there are any.
    """

    augmentation: float | str
    mirror_axes: Sequence[int]
    pair: Sequence[str] = ()

    def angle(self, planned: float) -> float:
        """The largest rotation in radians, given nnU-Net's."""
        return min(planned, UPRIGHT_ANGLE) if self.pair else planned


def plan_recipe(
    settings: Settings,
    setup: Setup,
    plan: Plan,
    cases: Cases,
    device: torch.device,
    *,
    axes: Sequence[int],
) -> Recipe:
    """Survey some training cases. nnU-Net and the teacher allow mirroring along `axes`.

    Where left and right are different labels, position is part of the answer: nothing is mirrored or turned far.
    """
    surveyed = [cases[int(index)] for index in np.linspace(0, len(cases) - 1, min(len(cases), SURVEYED_CASES))]
    voxels = len(cases) * float(np.mean([math.prod(case.labels.shape) for case in surveyed]))
    pairs = mirror_pairs(case.landmarks.structures for case in surveyed)
    pair = next((pairs[axis] for axis in (2, 1, 0)[: len(plan.patch)] if axis in pairs), ())
    return Recipe(
        augmentation=augmentation_strength(settings, plan, device, voxels),
        mirror_axes=[] if pair else list(axes),
        pair=[_name(structure, setup) for structure in pair],
    )


def describe(plan: Plan, recipe: Recipe, settings: Settings, parameters: int) -> str:
    """The choices for the log, each under the name of the setting that overrides it."""
    network = plan.network
    strided = max(network.strides[0]) > 1
    schedule = f"epochs {settings.epochs} of {settings.iterations_per_epoch} steps"
    lines = [
        f"Student: {settings.network}, {parameters:,} parameters",
        f"width {list(network.widths)}, block {list(network.blocks)}, downsamplings {len(network.widths) - 1}, "
        f"strided_stem {str(strided).lower()}",
        f"batch_size {plan.batch_size} of patch_size {plan.patch}; for the first {settings.crop_share:.0%}, twice as "
        f"many of crop_size {plan.crop}",
        f"augmentation {recipe.augmentation}, mirror_axes {list(recipe.mirror_axes)}"
        + (f" ({' and '.join(recipe.pair)} are mirror images)" if recipe.pair else ""),
        f"{schedule if settings.minutes is None else f'minutes {settings.minutes:.3g}'}, optimizer "
        f"{settings.optimizer}, learning_rate {settings.learning_rate:g}, weight_decay {settings.weight_decay:g}",
    ]
    return "\n  ".join(lines)


def _name(structure: Any, setup: Setup) -> str:
    labels = setup.dataset["labels"].items()
    return next(
        (name for name, value in labels if np.array_equal(np.ravel(value), np.ravel(structure))), str(structure)
    )
