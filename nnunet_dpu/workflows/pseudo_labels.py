"""Turning unlabelled scans into preprocessed cases, with the teacher's prediction for labels."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from nnunet_dpu.architectures.blocks import channels_last
from nnunet_dpu.devices import autocast
from nnunet_dpu.distillation.teacher import Teacher
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.channels import read_channels
from nnunet_dpu.runtime.findings import geometry_findings
from nnunet_dpu.runtime.grid import Turn
from nnunet_dpu.runtime.inference import infer
from nnunet_dpu.runtime.preparation import Prepared, prepare
from nnunet_dpu.runtime.resampling import Resize
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.trained.model import TrainedModel

BATCH_VOXELS = 2**18
logger = logging.getLogger(__name__)


class Labeller:
    """The teacher as an engine for the runtime's pipeline, on the training device and in its precision."""

    def __init__(self, model: TrainedModel, spec: ModelSpec, device: torch.device, *, mixed_precision: bool) -> None:
        self._teacher = Teacher(list(model.networks.values()), device, len(spec.patch))
        self._spec, self._device, self._mixed_precision = spec, device, mixed_precision
        self.mirrorings = 2 ** len(spec.mirror_axes)

    def batch_size(self, window: Sequence[int]) -> int:
        return max(BATCH_VOXELS // int(np.prod(window)), 1)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        batch = torch.from_numpy(images).to(self._device, memory_format=channels_last(images.ndim - 2))
        with autocast(self._device, enabled=self._mixed_precision):
            return self._teacher(batch, [batch.shape[2:]]).logits[0].float().contiguous().cpu().numpy()

    def label(self, case: Case, *, mirror: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each frame that shows something, and its labels, as nnU-Net stores them: (channel, z, y, x)."""
        with case.named_errors():
            spec, scans = self._spec, case.open()
            for finding in geometry_findings(scans[0].grid, spec):
                logger.warning("%s: %s", case.name, finding.message)
            for voxels in read_channels(scans, spec):
                if (prepared := prepare(voxels, scans[0].grid, spec, case.name)) is None:
                    continue
                image, shape = prepared.image, prepared.image.shape[1:]
                unchanged = Resize((shape, shape), ([1] * 3, [1] * 3), order=1, order_z=0, force_separate_z=False)
                labels = np.zeros(shape, np.int16)
                infer(Prepared(image, Turn(), (slice(None),) * 3, unchanged), spec, self, labels, mirror=mirror)
                if masked := [index for index, channel in enumerate(spec.channels) if channel["use_mask"]]:
                    labels[(labels == 0) & (np.abs(image[masked[0]]) < 1e-6)] = -1
                yield image, labels[None]
