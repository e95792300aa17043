"""Two estimates of each structure's Dice that need no reference: the model's confidence, and a second look."""

import itertools
from dataclasses import replace

import numpy as np

from nnunet_dpu.runtime.legend import structures_of
from nnunet_dpu.runtime.preparation import Prepared, turned_spacing
from nnunet_dpu.runtime.resampling import ANISOTROPY, Resize
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.runtime.volumes import label_counts
from nnunet_dpu.scans.grid import Grid

ZOOM = 0.8
"""Of the second look. nnU-Net's augmentation and ours both scale further, and a smaller image is a cheaper pass."""
CERTAIN = 5.0
"""A voxel whose logits favour the background by this much is not counted, so that empty space adds no doubt."""


class Confidence:
    """The soft Dice between the model's probabilities and its own choices, from a sample of the logits."""

    def __init__(self, spec: ModelSpec) -> None:
        heads, labels = len(spec.head_labels), [one.label for one in structures_of(spec)]
        self.step = next(step for step in itertools.count(2) if heads <= 2 * step ** len(spec.patch))
        self._regions = spec.regions
        self._heads = list(range(heads)) if spec.regions else [spec.head_labels.index(label) for label in labels]
        self._shared, self._total = np.zeros((2, heads))

    def __call__(self, logits: np.ndarray) -> None:
        """Add (head, *voxels)."""
        logits = logits.reshape(len(logits), -1)
        lead = logits.max(0) if self._regions else logits[1:].max(0) - logits[0]
        logits = logits.take(np.flatnonzero(lead > -CERTAIN), 1).astype(np.float32, copy=False)
        if self._regions:
            chosen, chances = logits > 0, (1 + np.tanh(logits / 2)) / 2
        else:
            logits -= logits.max(0)
            chosen, chances = logits == 0, np.exp(logits.clip(min=-30))
            chances /= chances.sum(0)
        self._shared += (chances * chosen).sum(1)
        self._total += chances.sum(1) + np.count_nonzero(chosen, 1)

    def dice(self) -> np.ndarray:
        """For each structure. It is 1 for one that the sample missed."""
        return np.divide(2 * self._shared, self._total, np.ones(len(self._total)), where=self._shared > 0)[self._heads]


def shrunk(prepared: Prepared, grid: Grid, spec: ModelSpec) -> Prepared:
    """The input for the second look. As in training, a thick axis is not scaled."""
    spacing, shape = turned_spacing(grid, prepared.turn, spec), prepared.image.shape[1:]
    target = [spacing[0], *spec.spacing][-3:]
    zooms = [1, *(ZOOM if step <= ANISOTROPY * min(spec.spacing) else 1 for step in spec.spacing)][-3:]
    small = [round(size * zoom) for size, zoom in zip(shape, zooms)]
    shrink = Resize((shape, small), (target, target), order=1, order_z=0, force_separate_z=False)
    back = Resize((small, [axis.new for axis in prepared.back.axes]), (target, spacing), **spec.logit_resampling)
    return replace(prepared, image=np.stack([shrink(channel) for channel in prepared.image]), back=back)


def overlap(table: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each structure's voxels in one mask, in the other, and in both, as (3, structure). `table` is `membership`."""
    pairs = label_counts(table.shape[1], first, second)
    rows = table @ pairs
    return np.array([rows.sum(1), table @ pairs.sum(0), (rows * table).sum(1)])
