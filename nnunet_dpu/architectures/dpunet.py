"""DPU-Net (Liu et al. 2024, doi:10.7507/1001-5515.202312015), its Fast form, and the paper's comparisons."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nnunet_dpu.architectures.blocks import BLOCKS, SoftWindow, SubPixelHead, channels_last, pointwise
from nnunet_dpu.architectures.encoders import MobileNetEncoder, UNetEncoder
from nnunet_dpu.architectures.spec import NetworkSpec

FOREGROUND = 0.03


class Scales(NamedTuple):
    """A network's answer at several resolutions. Each list runs from fine to coarse, shaped (batch, channel, *size)."""

    logits: list[Tensor]
    features: list[Tensor]


Cells = Sequence[Tensor | None]
"""For each head, the positions (batch, n) in its flattened input at which it is to answer, or None for all."""


class Decoder(nn.Module):
    """Upsample, join the skip, apply a block; a head at each supervised scale."""

    def __init__(self, spec: NetworkSpec, skip_widths: list[int], classes: int, deep_supervision: bool) -> None:
        super().__init__()
        self.spec, self.deep_supervision = spec, deep_supervision
        dimensions = len(spec.kernels[0])
        self.widths = list(spec.widths[:-1])
        self.adapters, self.stages = nn.ModuleList(), nn.ModuleList()
        for stage, (width, below) in enumerate(zip(self.widths, [*self.widths[1:], skip_widths[-1]])):
            skip = skip_widths[stage]
            adapted = skip if spec.fusion == "add" else min(below, width)
            self.adapters.append(nn.Identity() if adapted == below else pointwise(below, adapted, dimensions))
            joined = skip if spec.fusion == "add" else skip + adapted
            self.stages.append(BLOCKS[spec.blocks[stage]](joined, width, spec.kernels[stage]))
        # nnU-Net gives the coarsest scale no weight, so it gets no head. `-pretrained_weights` skips `seg_layers`.
        self.sub_pixel = max(spec.strides[0]) > 1
        self.supervised = max(len(self.widths) - 1, 1)
        self.seg_layers = nn.ModuleList(pointwise(w, classes, dimensions) for w in self.widths[: self.supervised])
        if self.sub_pixel:
            self.seg_layers.insert(0, SubPixelHead(self.widths[0], classes, spec.strides[0]))

    def expect_background(self, classes: int, *, regions: bool) -> None:
        """Start the heads at `FOREGROUND`. Learning that most voxels are background wastes hundreds of steps."""
        odds = math.log((1 - FOREGROUND) / FOREGROUND * (1 if regions else classes - 1))
        for name, parameter in self.seg_layers.named_parameters():
            if name.endswith("bias"):
                parameter.detach().view(classes, -1)[int(not regions) :] = -odds

    @property
    def feature_scales(self) -> list[tuple[list[int], int]]:
        """The stride and the width of each feature map that has a head, finest first."""
        return list(zip(np.cumprod(self.spec.strides, 0).tolist(), self.widths[: self.supervised]))

    @property
    def head_strides(self) -> list[tuple[list[int], list[int]]]:
        """For each head, the stride of the features that it reads, and that of the logits that it writes."""
        strides = [stride for stride, _ in self.feature_scales]
        return [(strides[0], [1] * len(strides[0]))] * self.sub_pixel + [(stride, stride) for stride in strides]

    def forward(self, skips: list[Tensor], every_head: bool, cells: Cells | None = None) -> Scales:
        x = skips[-1]
        mode = "bilinear" if x.ndim == 4 else "trilinear"
        features: list[Tensor] = []
        for stage in reversed(range(len(self.stages))):
            factors = [float(step) for step in self.spec.strides[stage + 1]]
            x = nn.functional.interpolate(self.adapters[stage](x), scale_factor=factors, mode=mode)
            x = self.stages[stage](x + skips[stage] if self.spec.fusion == "add" else torch.cat([x, skips[stage]], 1))
            features.insert(0, x)
        features = features[: self.supervised]
        sources = [x, *features] if self.sub_pixel else features
        if cells is not None:
            sources = [source if chosen is None else _pick(source, chosen) for source, chosen in zip(sources, cells)]
            features = sources[self.sub_pixel :]
        return Scales([head(f) for head, f in zip(self.seg_layers, sources if every_head else [x])], features)


def _pick(features: Tensor, cells: Tensor) -> Tensor:
    """Some cells of each feature map, as a map that is one cell wide."""
    rows = features.movedim(1, -1).flatten(1, -2)
    picked = rows.gather(1, cells[..., None].expand(-1, -1, rows.shape[2]))
    return picked.view(*cells.shape, *[1] * (features.ndim - 3), -1).movedim(-1, 1)


class DPUNet(nn.Module):
    """A U-shaped student for 2D or 3D. Input sizes must be multiples of the product of the strides."""

    def __init__(self, spec: NetworkSpec, channels: int, classes: int, *, deep_supervision: bool = False) -> None:
        super().__init__()
        self.spec = spec
        self.window = SoftWindow(spec.windows, len(spec.kernels[0])) if spec.windows else nn.Identity()
        self.encoder = (UNetEncoder if spec.encoder == "unet" else MobileNetEncoder)(spec, channels)
        self.decoder = Decoder(spec, self.encoder.widths, classes, deep_supervision)
        self.to(memory_format=channels_last(len(spec.kernels[0])))  # type: ignore[call-overload]

    def forward(
        self, x: Tensor, *, with_features: bool = False, cells: Cells | None = None
    ) -> Tensor | list[Tensor] | Scales:
        """Logits; with deep supervision a list of them, finest first; with `with_features`, logits and features.

        With `cells`, each map holds only those cells, stacked along its first spatial axis.
        """
        scales = self.decoder(self.encoder(self.window(x)), with_features or self.decoder.deep_supervision, cells)
        if with_features:
            return scales
        return scales.logits if self.decoder.deep_supervision else scales.logits[0]
