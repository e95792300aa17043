"""The description from which a student network is rebuilt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Block = Literal["dp", "dilated", "plain", "single", "esp"]
Encoder = Literal["unet", "mobilenetv1", "mobilenetv2"]
Fusion = Literal["concat", "add"]


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """A student's architecture. Each sequence has one entry a stage, finest first.

    Checkpoints store these fields, so their meaning never changes, and a new field needs a default.

    Attributes:
        kernels: Kernel size per axis.
        strides: Downsampling per axis on entering the stage. A strided first stage brings a sub-pixel head.
        widths: Channels.
        blocks: The kind of block, in the encoder and the decoder alike.
        encoder: `unet` mirrors the decoder; the others are timm encoders.
        fusion: How the decoder joins a skip connection.
        windows: For each input channel, the centre and the width of a `SoftWindow`. A width of 0 leaves it as it is.
    """

    kernels: Sequence[Sequence[int]]
    strides: Sequence[Sequence[int]]
    widths: Sequence[int]
    blocks: Sequence[Block]
    encoder: Encoder
    fusion: Fusion
    windows: Sequence[Sequence[float]] | None = None
