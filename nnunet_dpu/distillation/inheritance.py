"""Starting a student as its wider teacher, pruned. That takes one pass of each.

Each layer keeps the teacher's most telling channels, and is then fitted by least squares to reproduce them from what
the pruned layers before it give (after He et al. 2017, doi:10.1109/ICCV.2017.155).
"""

from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor, nn

from nnunet_dpu.architectures.blocks import ConvUnit, DPBlock
from nnunet_dpu.architectures.dpunet import DPUNet

Convolution = nn.Conv2d | nn.Conv3d
POSITIONS = 16_000
"""The most that a layer is fitted on."""
RIDGE = 0.01
"""As a share of the inputs' mean variance."""


def can_pass_on(teacher: nn.Module, student: DPUNet) -> TypeGuard[DPUNet]:
    """Whether the teacher is the student's twin, or a DPU-Net that differs only in being wider or deeper."""
    if not isinstance(teacher, DPUNet):
        return False
    ours, theirs = student.spec, teacher.spec
    stages = len(ours.widths)
    shared = replace(theirs, **{key: getattr(theirs, key)[:stages] for key in ("kernels", "strides", "blocks")})
    return ours == theirs or (
        replace(ours, widths=theirs.widths, windows=theirs.windows) == shared
        and ours.encoder == "unet"
        and "esp" not in ours.blocks
        and all(a <= b for a, b in zip(ours.widths, theirs.widths))
        and student.state_dict().keys() <= teacher.state_dict().keys()
    )


@torch.no_grad()
def inherit(student: DPUNet, teacher: DPUNet, images: Tensor) -> None:
    """Make the student answer as nearly like the teacher as it can on a batch of `images`."""
    if student.spec == teacher.spec:
        student.load_state_dict(teacher.state_dict())
        return
    teacher = deepcopy(teacher).to(images.device).train()  # Both networks normalise by this batch.
    ours, theirs = _layers(student), _layers(teacher)
    traces = {layer: _Trace(layer) for layer in theirs.values()}
    teacher(images, with_features=True)
    groups = {layer: group for group in _added_together(teacher) for layer in group}
    with ExitStack() as hooks:
        for name, layer in ours.items():
            source, convolution = theirs[name], _convolution(layer)
            covariances = [traces[member].covariance for member in groups.get(source, [source])]
            kept = _telling_channels(torch.stack(covariances).sum(0), convolution.out_channels)
            if isinstance(layer, ConvUnit) and isinstance(source, ConvUnit):
                layer.norm.weight.copy_(source.norm.weight[kept])
                layer.norm.bias.copy_(source.norm.bias[kept])
            fit = partial(_fit, positions=traces[source].positions, wanted=traces[source].outputs[:, kept])
            hooks.enter_context(convolution.register_forward_pre_hook(fit))
        student.train()(images, with_features=True)


def _layers(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Every convolution by name, together with its norm and ReLU where it has them."""
    if isinstance(module, ConvUnit | Convolution):
        return {prefix: module}
    parts = (_layers(child, f"{prefix}.{name}") for name, child in module.named_children())
    return {name: layer for part in parts for name, layer in part.items()}


def _convolution(layer: nn.Module) -> Convolution:
    return next(module for module in layer.modules() if isinstance(module, Convolution))


def _added_together(network: DPUNet) -> list[list[nn.Module]]:
    """The groups of layers whose outputs are summed, and which therefore must keep the same channels."""

    def ends(block: nn.Module) -> list[nn.Module]:
        branches = [block.second, block.dilated, block.residual] if isinstance(block, DPBlock) else [block]
        return [branch for branch in branches if branch is not None]

    skips = [ends([*stage.children()][-1]) for stage in network.encoder.get_submodule("stages").children()]
    decoded = [ends(block) for block in network.decoder.stages]
    if network.spec.fusion == "add":
        for skip, adapter, below in zip(skips, network.decoder.adapters, [*decoded[1:], skips[-1]]):
            if isinstance(adapter, nn.Identity):
                skip += below
                below.clear()
            else:
                skip.append(adapter)
    return skips + decoded


class _Trace:
    """What one of the teacher's layers does in its next pass.

    Attributes:
        positions: A sample of the output's positions: the index along the batch and along each spatial axis.
        outputs: The convolution's outputs there, shaped (position, channel).
        covariance: Between the channels that the layer hands on, scaled to a trace of 1.
    """

    def __init__(self, layer: nn.Module) -> None:
        _convolution(layer).register_forward_hook(self._sample)
        layer.register_forward_hook(self._measure)

    def _sample(self, _: nn.Module, __: object, output: Tensor) -> None:
        shape = output[:, 0].shape
        drawn = torch.randperm(shape.numel(), generator=torch.Generator().manual_seed(0))[:POSITIONS]
        self.positions = torch.unravel_index(drawn, shape)
        self.outputs = output.movedim(1, -1)[self.positions]

    def _measure(self, _: nn.Module, __: object, output: Tensor) -> None:
        covariance = torch.atleast_2d(output.movedim(1, -1)[self.positions].T.cov()).double().cpu()
        self.covariance = covariance / covariance.trace().clamp_min(1e-12)


def _telling_channels(covariance: Tensor, count: int) -> list[int]:
    """Choose channels one at a time, each explaining the most of the variance that those before it leave."""
    kept: list[int] = []
    for _ in range(count):
        variances = covariance.diagonal().clamp_min(1e-9)
        explained = covariance.square().sum(0) / variances
        explained[kept] = -1
        kept.append(best := int(explained.argmax()))
        covariance = covariance - covariance[best].outer(covariance[best]) / variances[best]
    return sorted(kept)


def _fit(convolution: Convolution, inputs: tuple[Tensor], *, positions: tuple[Tensor, ...], wanted: Tensor) -> None:
    """Ridge regression towards the initial weights, which so remain where the batch says nothing."""
    margins = [int(margin) for margin in convolution.padding for _ in range(2)]
    x = nn.functional.pad(inputs[0], margins[::-1])
    for axis, (size, stride, gap) in enumerate(zip(convolution.kernel_size, convolution.stride, convolution.dilation)):
        x = x.unfold(2 + axis, (size - 1) * gap + 1, stride)[..., ::gap]
    windows = x.movedim(1, len(positions))[positions].flatten(1)
    centre = windows.mean(0)
    windows -= centre
    gram, moments = (windows.T @ windows).double(), (windows.T @ (wanted - wanted.mean(0))).double()
    ridge = RIDGE * gram.diagonal().mean() + 1e-9
    gram.diagonal().add_(ridge)
    weight = torch.linalg.solve(gram, moments + ridge * convolution.weight.flatten(1).T).T.float()
    convolution.weight.copy_(weight.reshape(convolution.weight.shape))
    if convolution.bias is not None:  # Otherwise a norm follows, which removes the mean.
        convolution.bias.copy_(wanted.mean(0) - weight @ centre)
