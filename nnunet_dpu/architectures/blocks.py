"""Building blocks, for 2D and 3D alike: the length of `kernel` decides."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

WINDOW_GAIN = 3


def convolution(inputs: int, outputs: int, kernel: Sequence[int], **options: object) -> nn.Conv2d | nn.Conv3d:
    """A convolution with as many axes as `kernel`."""
    return (nn.Conv2d if len(kernel) == 2 else nn.Conv3d)(inputs, outputs, tuple(kernel), **options)  # type: ignore[arg-type]


def pointwise(inputs: int, outputs: int, dimensions: int) -> nn.Conv2d | nn.Conv3d:
    """A 1×1 convolution."""
    return convolution(inputs, outputs, [1] * dimensions)


def channels_last(dimensions: int) -> torch.memory_format:
    """The memory format in which convolutions are fastest."""
    return torch.channels_last if dimensions == 2 else torch.channels_last_3d


class ConvUnit(nn.Module):
    """Convolution, BatchNorm and ReLU.

    In evaluation the norm is folded into the weights on every call. That costs microseconds, and cannot go stale
    when nnU-Net's predictor loads the next fold.
    """

    def __init__(
        self, inputs: int, outputs: int, kernel: Sequence[int], *, stride: Sequence[int] | int = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        dilations = [dilation if size > 1 else 1 for size in kernel]
        padding = [size // 2 * step for size, step in zip(kernel, dilations)]
        self.conv = convolution(inputs, outputs, kernel, stride=stride, padding=padding, dilation=dilations, bias=False)
        self.norm = (nn.BatchNorm2d if len(kernel) == 2 else nn.BatchNorm3d)(outputs)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return self.norm(self.conv(x)).relu_()
        scale = self.norm.weight * (self.norm.get_buffer("running_var") + self.norm.eps).rsqrt()
        weight = self.conv.weight * scale.view(-1, *[1] * (x.ndim - 1))
        return self.conv._conv_forward(x, weight, self.norm.bias - self.norm.get_buffer("running_mean") * scale).relu_()


class DPBlock(nn.Module):
    """`h = conv3(x)`, then `conv3(h) + dilated_conv3(h) + conv1(x)`. The ablations drop the last two terms."""

    def __init__(
        self, inputs: int, outputs: int, kernel: Sequence[int], *, dilated: bool = True, residual: bool = True
    ) -> None:
        super().__init__()
        self.first = ConvUnit(inputs, outputs, kernel)
        self.second = ConvUnit(outputs, outputs, kernel)
        self.dilated = ConvUnit(outputs, outputs, kernel, dilation=2) if dilated else None
        self.residual = pointwise(inputs, outputs, len(kernel)) if residual else None

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x)
        out = self.second(hidden)
        if self.dilated is not None:
            out = out + self.dilated(hidden)
        return out if self.residual is None else out + self.residual(x)


class ESPBlock(nn.Module):
    """ESPNet's block: a 1×1 reduction, then five dilated branches, summed cumulatively and concatenated."""

    def __init__(self, inputs: int, outputs: int, kernel: Sequence[int]) -> None:
        super().__init__()
        narrow = outputs // 5
        self.reduce = pointwise(inputs, narrow, 2)
        self.branches = nn.ModuleList(
            nn.Conv2d(narrow, width, 3, padding=2**power, dilation=2**power, bias=False)
            for power, width in enumerate([outputs - 4 * narrow, *[narrow] * 4])
        )
        self.residual = inputs == outputs
        self.finish = nn.Sequential(nn.BatchNorm2d(outputs), nn.PReLU(outputs))

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.reduce(x)
        first, *dilated = (branch(reduced) for branch in self.branches)
        out = torch.cat([first, *accumulate(dilated)], 1)
        return self.finish(out + x if self.residual else out)


class SoftWindow(nn.Module):
    """A radiologist's window with soft edges: steep within `width` of the `centre`, and the identity's slope beyond.

    In CT, bone and air take up most of the range, and organs differ by a few percent of it.
    """

    centres: Tensor
    widths: Tensor

    def __init__(self, windows: Sequence[Sequence[float]], dimensions: int) -> None:
        super().__init__()
        for name, values in zip(("centres", "widths"), zip(*windows)):
            self.register_buffer(name, torch.tensor(values).view(1, -1, *[1] * dimensions), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        offset = x - self.centres
        return x + offset / (offset.abs() + self.widths.clamp_min(1e-6)) * (WINDOW_GAIN * self.widths.sign())


class SubPixelHead(nn.Module):
    """A 1×1 head that predicts every voxel of a cell of `factors` voxels from the cell's features.

    It starts as plain upsampling: with unrelated weights, the voxels of a cell would draw stripes for a long time.
    """

    def __init__(self, inputs: int, classes: int, factors: Sequence[int]) -> None:
        super().__init__()
        self.classes, self.factors = classes, tuple(factors)
        self.conv = pointwise(inputs, classes * torch.Size(factors).numel(), len(factors))
        for parameter in self.conv.parameters():
            by_class = parameter.detach().unflatten(0, (classes, -1))
            by_class[:, 1:] = by_class[:, :1]

    def forward(self, x: Tensor) -> Tensor:
        packed = self.conv(x)
        if self.factors == (2, 2):
            return nn.functional.pixel_shuffle(packed, 2)
        axes, size = len(self.factors), x.shape[2:]
        interleaved = [index for axis in range(axes) for index in (2 + axes + axis, 2 + axis)]
        cells = packed.unflatten(1, (self.classes, *self.factors)).permute(0, 1, *interleaved)
        return cells.reshape(x.shape[0], self.classes, *(n * f for n, f in zip(size, self.factors)))


BLOCKS: dict[str, Callable[[int, int, Sequence[int]], nn.Module]] = {
    "dp": DPBlock,
    "dilated": partial(DPBlock, residual=False),
    "plain": partial(DPBlock, dilated=False, residual=False),
    "single": ConvUnit,
    "esp": ESPBlock,
}
