"""Encoders. Each returns one feature map a stage, finest first, and declares their `widths`."""

from typing import Any

from torch import Tensor, nn

from nnunet_dpu.architectures.blocks import BLOCKS, ConvUnit, pointwise
from nnunet_dpu.architectures.spec import NetworkSpec


class UNetEncoder(nn.Module):
    """A stem, then a block a stage with max-pooling in between."""

    def __init__(self, spec: NetworkSpec, channels: int) -> None:
        super().__init__()
        self.widths = list(spec.widths)
        dimensions, stride = len(spec.kernels[0]), spec.strides[0]
        pool = nn.MaxPool2d if dimensions == 2 else nn.MaxPool3d
        first: list[nn.Module]
        if max(stride) == 1:
            first = [pointwise(channels, self.widths[0], dimensions), nn.ReLU(inplace=True)]
        else:
            first = [ConvUnit(channels, self.widths[0], [3 if step > 1 else 1 for step in stride], stride=stride)]
        first.append(BLOCKS[spec.blocks[0]](self.widths[0], self.widths[0], spec.kernels[0]))
        self.stages = nn.ModuleList([nn.Sequential(*first)])
        for stage in range(1, len(self.widths)):
            block = BLOCKS[spec.blocks[stage]](self.widths[stage - 1], self.widths[stage], spec.kernels[stage])
            self.stages.append(nn.Sequential(pool(tuple(spec.strides[stage])), block))

    def forward(self, x: Tensor) -> list[Tensor]:
        skips = []
        for stage in self.stages:
            x = stage(x)
            skips.append(x)
        return skips


class MobileNetEncoder(nn.Module):
    """timm's MobileNet, randomly initialised, cut after the last stage in use."""

    def __init__(self, spec: NetworkSpec, channels: int) -> None:
        import timm  # Takes a second, and only these encoders need it.

        super().__init__()
        stages = len(spec.widths)
        body: Any = timm.create_model(
            f"{spec.encoder}_100", features_only=True, in_chans=channels, out_indices=tuple(range(stages))
        )
        body.blocks = body.blocks[: body.feature_info.get("stage")[-1]]
        self.body, self.widths = body, body.feature_info.channels()

    def forward(self, x: Tensor) -> list[Tensor]:
        return self.body(x)
