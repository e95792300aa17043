"""The frozen teacher."""

from collections.abc import Sequence

import torch
from dynamic_network_architectures.building_blocks.unet_decoder import UNetDecoder
from torch import Tensor, nn

from nnunet_dpu.architectures.blocks import channels_last
from nnunet_dpu.architectures.dpunet import DPUNet, Scales
from nnunet_dpu.losses.reference import precise


class Teacher:
    """One network or an ensemble. Not a module, so that no `train()`, optimiser or checkpoint can reach it."""

    def __init__(self, networks: Sequence[nn.Module], device: torch.device, dimensions: int) -> None:
        self._networks = [network.eval().requires_grad_(False).to(device) for network in networks]
        for network in self._networks:
            network.to(memory_format=channels_last(dimensions))  # type: ignore[call-overload]
            if device.type == "cpu":
                _use_group_norm(network)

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


def _use_group_norm(module: nn.Module) -> None:
    """InstanceNorm equals GroupNorm with a group a channel, and only the latter has a channels-last CPU kernel."""
    for name, child in module.named_children():
        if isinstance(child, nn.InstanceNorm2d | nn.InstanceNorm3d) and not child.track_running_stats:
            norm = nn.GroupNorm(child.num_features, child.num_features, child.eps, child.affine)
            norm.weight, norm.bias = child.weight, child.bias
            setattr(module, name, norm)
        else:
            _use_group_norm(child)
