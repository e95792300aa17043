"""Running one fold of a teacher over a whole case, window by window. Logits are reduced where they are computed."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from nnunetv2.inference.sliding_window_prediction import compute_gaussian
from torch import Tensor, nn

from nnunet_dpu.architectures.blocks import channels_last
from nnunet_dpu.architectures.dpunet import DPUNet, Scales
from nnunet_dpu.devices import autocast, upload
from nnunet_dpu.distillation.answers import Answer, ClassVectors, slabs
from nnunet_dpu.distillation.teacher import Teacher
from nnunet_dpu.errors import DPUError
from nnunet_dpu.losses.answers import Best, pack, unpack
from nnunet_dpu.runtime.tiling import window_starts
from nnunet_dpu.trained.model import Setup

KEPT = 3
"""Heads a voxel. One more is kept while windows are blended."""
BATCH_VOXELS = {"cpu": 2**17, "cuda": 2**21}
Box = tuple[slice, ...]


class Examiner:
    """One fold of a teacher on the training device, in that device's precision, with nnU-Net's windows."""

    def __init__(self, network: nn.Module, setup: Setup, device: torch.device, *, mixed_precision: bool) -> None:
        self._patch, self._heads, self._regions = setup.configuration.patch_size, setup.heads, setup.labels.has_regions
        self._teacher, self._device = Teacher([network], device, len(self._patch)), device
        self._stride = np.prod(network.spec.strides, 0).tolist() if isinstance(network, DPUNet) else None
        self._mixed_precision, self._channels = mixed_precision, len(setup.channels)
        nested = max(sum(label in head for head in self._heads) for label in itertools.chain(*self._heads))
        self._kept = min(max(KEPT, nested), len(self._heads))

    def seconds_a_window(self) -> float:
        """Measured on one, after one to warm up unless that is slow on a CPU. A GPU's first takes seconds to tune."""
        for _ in range(2):
            start = time.monotonic()
            self._run(torch.zeros(1, self._channels, *self._patch, device=self._device), ()).logits[0].sum().item()
            if (seconds := time.monotonic() - start) > 1 and self._device.type == "cpu":
                break
        return seconds

    def windows(self, shape: Sequence[int]) -> float:
        """The work for a case of `shape`, in windows of the planned patch."""
        size, starts = window_starts(shape, self._patch, self._stride, len(self._heads))
        return math.prod(map(len, starts)) * math.prod(size) / math.prod(self._patch)

    def answer(
        self,
        image: np.ndarray,
        earlier: Answer | None = None,
        flips: Sequence[int] = (),
        tick: Callable[[], None] = lambda: None,
    ) -> Answer:
        """The answer to a preprocessed image (channel, z, y, x), averaged into the `earlier` passes if there are any.

        Args:
            image: As nnU-Net stores it.
            earlier: Its class vectors are kept: those of other folds lie in other spaces.
            flips: The network's axes along which to mirror the image.
            tick: Called after each batch of windows.
        """
        started, shape, count = time.monotonic(), image.shape[1:], len(self._heads)
        size, starts = window_starts(shape, self._patch, self._stride, count)
        margins = [(-along[0], along[-1] + n - length) for along, n, length in zip(starts, size, shape)]
        padded = torch.from_numpy(np.pad(image, [(0, 0), *margins]))
        boxes = [
            tuple(slice(start + low, start + low + n) for start, n, (low, _) in zip(corner, size, margins))
            for corner in itertools.product(*starts)
        ]
        blend = _Blend(padded.shape[1:], min(self._kept + 1, count), size, self._regions, self._device)
        pooling = _Pooling(size, self._regions)
        per_batch = max(BATCH_VOXELS[self._device.type] // math.prod(size), 1)
        for first in range(0, len(boxes), per_batch):
            batch = boxes[first : first + per_batch]
            images = upload(torch.stack([padded[:, *box] for box in batch]), self._device)
            logits, features = self._run(images.view(len(batch), -1, *size[-len(self._patch) :]), flips)
            for box, values in zip(batch, logits[0]):
                blend.add(box, values.movedim(0, -1).view(*size, count))
            if earlier is None:
                pooling.add([box[0].start - margins[0][0] + (size[0] - 1) / 2 for box in batch], logits[0], features)
            del logits, features, values
            tick()
        inside = tuple(slice(low, low + length) for (low, _), length in zip(margins, shape))
        best = self._packed(Best(*(part[inside] for part in blend.best)), earlier)
        if earlier is None:
            return Answer(best, pooling.vectors(), 1, time.monotonic() - started)
        return Answer(best, earlier.vectors, earlier.passes + 1, earlier.seconds + time.monotonic() - started)

    def _run(self, images: Tensor, flips: Sequence[int]) -> Scales:
        axes = [axis + 2 for axis in flips]
        images = images.flip(axes).contiguous(memory_format=channels_last(len(self._patch)))
        with autocast(self._device, enabled=self._mixed_precision):
            logits, features = self._teacher(images, [images.shape[2:]])
        return Scales([logits[0].flip(axes)] if axes else logits, features)

    def _packed(self, best: Best, earlier: Answer | None) -> np.ndarray:
        if not best.scores.isfinite().all():
            raise DPUError('The teacher\'s logits are not finite. Check its weights, or set "mixed_precision": false.')
        shape, count = best.heads.shape[:3], len(self._heads)
        packed = np.empty((self._kept, *shape), np.int16)
        for slab in slabs(shape, count):
            part = Best(best.heads[slab], best.scores[slab])
            if earlier is not None:
                before = unpack(upload(earlier.best[:, slab], self._device).movedim(0, -1), count).dense(count)
                part = part.mixed(before, earlier.passes / (earlier.passes + 1), regions=self._regions)
            packed[:, slab] = pack(part, count)[..., : self._kept].movedim(-1, 0).cpu().numpy()
        return packed


class _Blend:
    """The running mean of the windows' logits under nnU-Net's Gaussian, kept as each voxel's best heads."""

    def __init__(
        self, shape: Sequence[int], kept: int, size: Sequence[int], regions: bool, device: torch.device
    ) -> None:
        self.best = Best(
            torch.zeros(*shape, kept, dtype=torch.int16, device=device), torch.zeros(*shape, kept, device=device)
        )
        self._total, self._regions = torch.zeros(*shape, 1, device=device), regions
        self._bell = compute_gaussian(tuple(size), dtype=torch.float32, device=device)[..., None]

    def add(self, box: Box, logits: Tensor) -> None:
        """Take in one window's logits (z, y, x, head)."""
        share = self._bell / self._total[box].add_(self._bell)
        heads, scores = (part[box] for part in self.best)
        for slab in slabs(logits.shape[:3], logits.shape[3]):
            heads[slab], scores[slab] = Best(heads[slab], scores[slab]).mixed(
                logits[slab], share[slab], regions=self._regions
            )


class _Pooling:
    """Sums of decoder features under the teacher's own masks, by slab."""

    def __init__(self, size: Sequence[int], regions: bool) -> None:
        self._size, self._regions = size, regions
        self._sums: dict[float, Any] = defaultdict(int)
        self._scales: list[tuple[list[int], int]] = []

    def add(self, centres: Sequence[float], logits: Tensor, features: Sequence[Tensor]) -> None:
        """Take in a batch of windows. The finest features are read at every other voxel."""
        self._scales = [([a // b for a, b in zip(logits.shape[2:], f.shape[2:])], f.shape[1]) for f in features]
        parts = [logits.new_zeros(*logits.shape[:2], 0, dtype=torch.float32)]
        for maps, (stride, _) in zip(features, self._scales):
            skip = 2 if max(stride) == 1 else 1
            coarse = logits[:, :, *(slice(step // 2, None, step * skip) for step in stride)].flatten(2)
            masks = (coarse > 0 if self._regions else coarse == coarse.amax(1, keepdim=True)).float()
            rows = maps[:, :, *[slice(None, None, skip)] * len(stride)].flatten(2).mT.float()
            parts += [masks @ rows, masks.sum(2, keepdim=True)]
        for centre, sums in zip(centres, torch.cat(parts, 2)):
            self._sums[centre] += sums

    def vectors(self) -> ClassVectors:
        sums = torch.stack(list(self._sums.values())).cpu()
        parts = sums.split([width + 1 for _, width in self._scales], 2) if self._scales else []
        means = torch.cat([sums[..., :0], *(part[..., :-1] / part[..., -1:].clamp_min(1) for part in parts)], 2)
        rows = means.any(2).nonzero()
        return ClassVectors(self._scales, np.array(list(self._sums)), rows.numpy(), means[*rows.T].numpy())
