"""Training batches, cut and augmented on the training device with no worker processes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nnunet_dpu.architectures.blocks import channels_last
from nnunet_dpu.errors import DPUError
from nnunet_dpu.trainers.augmentation import Augmentation, warp
from nnunet_dpu.trainers.cases import Case, Cases


@dataclass(frozen=True, kw_only=True)
class Patches:
    """Draws batches. A batch depends on its seed alone, so a resumed training sees the batches it would have seen.

    Attributes:
        angle: nnU-Net's largest rotation for these plans, in radians.
        in_plane: Whether to warp slice by slice, as for 2D and thick slices.
        masked_channels: The channels that are zero outside the scan's nonzero region.
    """

    cases: Cases
    augmentation: Augmentation
    device: torch.device
    angle: float = 0.0
    in_plane: bool = True
    mirror_axes: Sequence[int] = ()
    masked_channels: Sequence[int] = ()

    def batch(self, seed: Sequence[int], count: int, size: Sequence[int], foreground: float) -> tuple[Tensor, Tensor]:
        """Images (count, channel, *size) and labels (count, *size). A share `foreground` is cut near a structure."""
        rng = np.random.default_rng(seed)
        samples = [self._sample(rng, [1, *size][-3:], rng.random() < foreground, len(size)) for _ in range(count)]
        images, labels = (torch.stack(part) for part in zip(*samples))
        images = images.view(count, -1, *size).contiguous(memory_format=channels_last(len(size)))
        return images, labels.view(count, *size)

    def _sample(self, rng: np.random.Generator, size: list[int], foreground: bool, axes: int) -> tuple[Tensor, Tensor]:
        case = self.cases[int(rng.integers(len(self.cases)))]
        start, extent = self._corner(rng, case, np.array(size), foreground), np.array(size)
        matrix = self.augmentation.matrix(rng, 2 if self.in_plane else 3, self.angle)
        if matrix is not None:
            margin = np.zeros(3, int)
            margin[-len(matrix) :] = np.ceil((np.abs(matrix) @ size[-len(matrix) :] - size[-len(matrix) :]) / 2) + 1
            start, extent = start - margin, extent + 2 * margin
        cut_image, cut_labels = _cut(case, start, extent)
        image, labels = torch.from_numpy(cut_image).to(self.device), torch.from_numpy(cut_labels).to(self.device)
        if matrix is not None:
            present = np.flatnonzero(np.bincount(cut_labels.ravel() + 1)) - 1
            image, labels = warp(image, labels, present.tolist(), matrix, size)
        image = torch.stack([self.augmentation.distort(rng, channel) for channel in image])
        for channel in self.masked_channels:
            image[channel].masked_fill_(labels < 0, 0)
        flips = [axis - axes for axis in self.mirror_axes if rng.random() < 0.5]
        return image.flip(flips), labels.clamp_min(0).flip(flips)

    def _corner(self, rng: np.random.Generator, case: Case, size: np.ndarray, foreground: bool) -> np.ndarray:
        slack, overhang = np.array(case.labels.shape[1:]) - size, (self.augmentation.overhang * size).astype(int)
        low, high = np.minimum(slack, -overhang), np.maximum(slack + overhang, 0)
        voxels = (
            case.foreground[rng.integers(len(case.foreground))] if foreground and case.foreground else case.annotated
        )
        if voxels is None:
            return rng.integers(low, high, endpoint=True)
        jitter = rng.integers(-(size // 4), size // 4, endpoint=True)
        return np.clip(voxels[rng.integers(len(voxels))] - size // 2 + jitter, low, high)


def _cut(case: Case, start: np.ndarray, extent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A box of a case, padded as nnU-Net pads: the image with 0 and the labels with -1."""
    image, labels = np.zeros((case.image.shape[0], *extent), np.float32), np.full((1, *extent), -1, np.int16)
    low, high = np.maximum(start, 0), np.minimum(start + extent, case.labels.shape[1:])
    if np.all(low < high):
        source = (slice(None), *map(slice, low.tolist(), high.tolist()))
        target = (slice(None), *map(slice, low - start, high - start))
        image[target], labels[target] = case.image[source], case.labels[source]
    if not np.isfinite(image).all():
        raise DPUError(f"Case {case.name} has NaN or infinite voxels. Repair or remove it, and preprocess again.")
    return image, labels[0]
