"""Training patches. They are cut on the host, then warped and distorted as one batch on the training device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnunet_dpu.architectures.blocks import channels_last
from nnunet_dpu.devices import upload
from nnunet_dpu.errors import DPUError
from nnunet_dpu.losses.answers import MISSING
from nnunet_dpu.losses.reference import Heads, Reference
from nnunet_dpu.trainers.augmentation import Augmentation, warp
from nnunet_dpu.trainers.cases import Cases, TrainingCase
from nnunet_dpu.trainers.intensities import distort


class _Place(NamedTuple):
    """A box of a case, the axes along which it is mirrored, and the warp's knots within it if it is to be warped."""

    case: TrainingCase
    start: np.ndarray
    extent: np.ndarray
    flips: tuple[int, ...]
    knots: np.ndarray | None


class _Boxes(NamedTuple):
    """Images (batch, channel, z, y, x), their maps (batch, map, z, y, x), and the arguments of `warp` if any."""

    images: Tensor
    maps: Tensor
    knots: np.ndarray | None


class Cut(NamedTuple):
    """The host's part of a batch, and the generator with which to go on."""

    groups: list[_Boxes]
    vectors: np.ndarray | None
    size: Sequence[int]
    rng: np.random.Generator


@dataclass(frozen=True, kw_only=True)
class Patches:
    """Draws batches. A batch depends on its seed alone, so a resumed training sees the batches it would have seen.

    Attributes:
        in_plane: Whether to warp slice by slice, as for 2D and thick slices.
        masked_channels: The channels that are zero outside the scan's nonzero region.
        calibrated: For each channel, whether it is CT.
    """

    cases: Cases
    heads: Heads
    device: torch.device
    augmentation: Augmentation = Augmentation()  # noqa: RUF009 (frozen)
    in_plane: bool = True
    mirror_axes: Sequence[int] = ()
    masked_channels: Sequence[int] = ()
    calibrated: Sequence[bool] = (False,)

    def cut(self, seed: Sequence[int], count: int, size: Sequence[int], foreground: float) -> Cut:
        """Read `count` patches of `size`, a share `foreground` of them near a structure. Any thread may do this."""
        rng = np.random.default_rng(seed)
        places = [self._place(rng, size, rng.random() < foreground) for _ in range(count)]
        groups = [[place for place in places if (place.knots is None) == plain] for plain in (True, False)]
        return Cut([self._read(group) for group in groups if group], self._vectors(groups[0] + groups[1]), size, rng)

    def finish(self, cut: Cut) -> tuple[Tensor, Reference]:
        """Images (count, channel, *size) and what the network should answer, on the device."""
        parts = []
        for images, maps, knots in cut.groups:
            boxes = upload(images, self.device), upload(maps, self.device)
            parts.append(boxes if knots is None else warp(*boxes, knots, [1, *cut.size][-3:]))
        images, maps = (torch.cat(part) for part in zip(*parts))
        distort(images, cut.rng, self.augmentation.intensity, self.calibrated)
        for channel in self.masked_channels:
            images[:, channel].masked_fill_(maps[:, 0] < 0, 0)
        images = images.view(len(images), -1, *cut.size).contiguous(memory_format=channels_last(len(cut.size)))
        maps = maps.view(len(maps), -1, *cut.size)
        vectors = None if cut.vectors is None else upload(cut.vectors, self.device)
        answers = maps[:, 1:] if self.cases.answers else None
        return images, Reference(maps[:, 0].clamp_min(0), self.heads, answers=answers, vectors=vectors)

    def _vectors(self, places: list[_Place]) -> np.ndarray | None:
        if (example := self.cases.first_answer) is None:
            return None
        vectors = np.zeros((len(places), len(self.heads), example.vectors.values.shape[1]), np.float32)
        for target, (case, start, extent, _, _) in zip(vectors, places):
            if case.vectors is not None:
                heads, values = case.vectors.near(start[0] + (extent[0] - 1) / 2)
                target[heads] = values
        return vectors

    def _place(self, rng: np.random.Generator, patch: Sequence[int], foreground: bool) -> _Place:
        case, size = self.cases[int(rng.integers(len(self.cases)))], np.array([1, *patch][-3:])
        start = self._corner(rng, case, size, foreground)
        flips = tuple(axis - len(patch) for axis in self.mirror_axes if rng.random() < 0.5)
        if rng.random() >= self.augmentation.spatial:
            return _Place(case, start, size, flips, None)
        warped = slice(1 if self.in_plane else 0, None)
        knots = self.augmentation.knots(rng, size[warped].tolist())
        knots = np.flip(knots, tuple(axis for axis in flips if axis > -knots.ndim))
        positions = knots.reshape(len(knots), -1) + (start + (size - 1) / 2)[warped, None]
        # One voxel of padding is enough, since a warp repeats the edge.
        shape = np.array(case.labels.shape[1:])[warped]
        low, high = (np.clip(end, -1, shape) for end in (np.floor(positions.min(1)), np.ceil(positions.max(1))))
        start[warped], size[warped] = low, np.maximum(high - low, 1) + 1
        knots = (positions - low[:, None]).reshape(knots.shape)
        return _Place(case, start, size, tuple(axis for axis in flips if axis <= -knots.ndim), knots)

    def _corner(self, rng: np.random.Generator, case: TrainingCase, size: np.ndarray, foreground: bool) -> np.ndarray:
        slack, overhang = np.array(case.labels.shape[1:]) - size, (self.augmentation.overhang * size).astype(int)
        low, high = np.minimum(slack, -overhang), np.maximum(slack + overhang, 0)
        structures = list(case.landmarks.structures.values())
        voxels = structures[rng.integers(len(structures))] if foreground and structures else case.landmarks.annotated
        if voxels is None:
            return rng.integers(low, high, endpoint=True)
        jitter = rng.integers(-(size // 4), size // 4, endpoint=True)
        return np.clip(voxels[rng.integers(len(voxels))] - size // 2 + jitter, low, high)

    def _read(self, places: list[_Place]) -> _Boxes:
        """Boxes of one size, padded as nnU-Net pads: the image with 0 and the labels, like the answers, with -1."""
        extent, pinned = np.max([place.extent for place in places], 0).tolist(), self.device.type == "cuda"
        images = torch.empty(len(places), places[0].case.image.shape[0], *extent, pin_memory=pinned)
        kept = 0 if self.cases.first_answer is None else self.cases.first_answer.best.shape[0]
        maps = torch.empty(len(places), 1 + kept, *extent, dtype=torch.int16, pin_memory=pinned)
        for (case, start, size, flips, _), image, part in zip(places, images.numpy(), maps.numpy()):
            image[:], part[:] = 0, MISSING
            low, high = np.maximum(start, 0), np.minimum(start + size, case.labels.shape[1:])
            if np.all(low < high):
                source = (slice(None), *map(slice, low.tolist(), high.tolist()))
                target = (slice(None), *map(slice, low - start, high - start))
                for box, array in [(image, case.image), (part[:1], case.labels), (part[1:], case.answer)]:
                    if array is not None:
                        np.flip(box, flips)[target] = array[source]
            if not np.isfinite(image).all():
                raise DPUError(
                    f"Case {case.name} has NaN or infinite voxels. Repair or remove it, and preprocess again."
                )
        knots = [place.knots for place in places if place.knots is not None]
        return _Boxes(images, maps, np.stack(knots) if knots else None)
