"""The named networks, and how the plans shape them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from nnunet_dpu.architectures.spec import Block, Encoder, Fusion, NetworkSpec
from nnunet_dpu.errors import DPUError
from nnunet_dpu.trainers.settings import Settings, require_known


@dataclass(frozen=True, kw_only=True)
class Design:
    """A network before it meets the plans. The last width and block repeat for all deeper stages."""

    widths: Sequence[int] = (32,)
    blocks: Sequence[Block] = ("dp",)
    fusion: Fusion = "concat"
    encoder: Encoder = "unet"
    strided_stem: bool = False


NETWORKS = {
    "dpu": Design(),
    "fast": Design(widths=(16, 32, 48), blocks=("plain", "dp"), fusion="add", strided_stem=True),
    "dpu_a": Design(blocks=("dilated",)),
    "pocket": Design(blocks=("plain",)),
    "mobilenetv1": Design(encoder="mobilenetv1", blocks=("single",), strided_stem=True),
    "mobilenetv2": Design(encoder="mobilenetv2", blocks=("single",), strided_stem=True),
    "espnet": Design(widths=(20, 64, 128), blocks=("esp",), strided_stem=True),
}
FAST_ON_SMALL_PATCHES = Design(widths=(16, 32, 48), blocks=("single", "plain", "dp"), fusion="add")
"""Structures that fit a small patch are a few voxels thick, and a strided stem blurs them."""


def resolve_network(settings: Settings, configuration: ConfigurationManager) -> NetworkSpec:
    """Give the chosen network the plans' kernels and strides."""
    require_known(settings.network, NETWORKS, "network")
    design, patch = NETWORKS[settings.network], settings.patch_size or configuration.patch_size
    if settings.network == "fast" and max(patch) < settings.small_patch:
        design = FAST_ON_SMALL_PATCHES
    planned = configuration.network_arch_init_kwargs
    first = int(design.strided_stem and len(planned["strides"]) > 2)
    stages = slice(first, None if settings.downsamplings is None else first + settings.downsamplings + 1)
    kernels, strides = planned["kernel_sizes"][stages], planned["strides"][stages]
    if len(patch) != len(strides[0]):
        raise DPUError(f"patch_size {patch} (the paper's preset sets one) does not fit a {len(strides[0])}D plan.")
    if design.encoder != "unet":
        strides = [[2] * len(patch)] * min(len(strides), 5)
        kernels = [[3] * len(patch)] * len(strides)
    blocks = _per_stage(settings.block or design.blocks, len(strides))
    if len(patch) == 3 and (design.encoder != "unet" or "esp" in blocks):
        raise DPUError(f"{settings.network} is a 2D network, and this plan is 3D. Use the 2d configuration or DPU-Net.")
    if len(strides) < 2 or np.any(patch % np.prod(strides, axis=0)):
        raise DPUError(
            f"{settings.network} needs two stages or more, and a patch size ({patch}) divisible by {strides}."
        )
    return NetworkSpec(
        kernels=[list(kernel) for kernel in kernels],
        strides=[list(stride) for stride in strides],
        widths=_per_stage(settings.width or design.widths, len(strides)),
        blocks=blocks,
        encoder=design.encoder,
        fusion=settings.fusion or design.fusion,
    )


def _per_stage(given: object, stages: int) -> list[Any]:
    values = list(given) if isinstance(given, list | tuple) else [given]
    return (values + values[-1:] * stages)[:stages]
