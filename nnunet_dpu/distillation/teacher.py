"""The frozen teacher."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from dynamic_network_architectures.building_blocks.unet_decoder import UNetDecoder
from torch import Tensor, nn

from nnunet_dpu.architectures.blocks import channels_last
from nnunet_dpu.architectures.dpunet import DPUNet, Scales
from nnunet_dpu.losses.reference import precise


class Teacher:
    """One network or an ensemble. Not a module, so that no `train()`, optimiser or checkpoint can reach it."""

    def __init__(self, networks: Sequence[nn.Module], device: torch.device, dimensions: int) -> None:
        self._networks = [deepcopy(network).eval().requires_grad_(False).to(device) for network in networks]
        for network in self._networks:
            network.to(memory_format=channels_last(dimensions))  # type: ignore[call-overload]
            if device.type == "cpu":
                speed_up_norms(network)

    def reads(self, crop: Sequence[int]) -> bool:
        """Whether it answers a crop as it would the patch around it. With nnU-Net's InstanceNorm it does not."""
        return all(
            isinstance(network, DPUNet) and not np.any(crop % np.prod(network.spec.strides, axis=0))
            for network in self._networks
        )

    @torch.no_grad()
    def __call__(self, images: Tensor, sizes: Sequence[Sequence[int]]) -> Scales:
        """Mean logits at each of `sizes`, and the decoder features of all members side by side."""
        answers = [_answer(network, images, [tuple(size) for size in sizes]) for network in self._networks]
        if len(answers) == 1:
            return answers[0]
        logits = [torch.stack(members).float().mean(0) for members in zip(*(answer.logits for answer in answers))]
        return Scales(logits, [torch.cat(members, 1) for members in zip(*(answer.features for answer in answers))])


def _answer(network: nn.Module, images: Tensor, sizes: list[tuple[int, ...]]) -> Scales:
    decoder = getattr(network, "decoder", None)
    if isinstance(network, DPUNet):
        logits, features = network(images, with_features=True)
    elif isinstance(decoder, UNetDecoder):
        features = []
        hooks = [stage.register_forward_hook(lambda _, __, out: features.insert(0, out)) for stage in decoder.stages]
        try:
            logits = [network(images)]
        finally:
            for hook in hooks:
                hook.remove()
        # nnU-Net never trains the coarsest head, and without deep supervision only the finest. It starts biases at
        # zero, so a head whose bias still is zero is untrained.
        for head, source in list(zip(reversed(decoder.seg_layers), features))[1:-1]:
            if source.shape[2:] in sizes and head.bias.any():
                logits.append(head(source))
    else:
        logits, features = [network(images)], []
    trained = {tuple(scale.shape[2:]): scale for scale in logits}
    coarse = (
        trained[s] if s in trained else nn.functional.interpolate(precise(logits[0]), s, mode="area") for s in sizes
    )
    return Scales(list(coarse), features)


class _ImageNorm(nn.Module):
    """InstanceNorm as BatchNorm of one image at a time, which has a far faster channels-last CPU kernel."""

    def __init__(self, norm: nn.InstanceNorm2d | nn.InstanceNorm3d) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps

    def forward(self, x: Tensor) -> Tensor:
        normalise = partial(nn.functional.batch_norm, weight=self.weight, bias=self.bias, training=True, eps=self.eps)
        return torch.cat([normalise(image, None, None) for image in x.split(1)])


def speed_up_norms(module: nn.Module) -> None:
    """Replace every InstanceNorm by its equal that is faster on a CPU."""
    for name, child in module.named_children():
        if isinstance(child, nn.InstanceNorm2d | nn.InstanceNorm3d) and not child.track_running_stats:
            setattr(module, name, _ImageNorm(child))
        else:
            speed_up_norms(child)
