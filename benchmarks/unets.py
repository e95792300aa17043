"""nnU-Net's own network in our training loop, so that rivals and teachers get the recipe that our students get."""

from copy import deepcopy
from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor, nn

from nnunet_dpu.architectures.blocks import channels_last
from nnunet_dpu.architectures.dpunet import Scales
from nnunet_dpu.distillation.teacher import speed_up_norms
from nnunet_dpu.trainers.base import DPUTrainer


def planned_network(*arguments: Any) -> nn.Module:
    """The plans' U-Net, answering as our students do."""
    network = nnUNetTrainer.build_network_architecture(*arguments)
    network.to(memory_format=channels_last(len(arguments[1].patch_size)))
    speed_up_norms(network)

    def forward(images: Tensor, *, with_features: bool) -> Scales:
        return Scales(network.decoder(network.encoder(images))[:-1], [])  # nnU-Net gives the coarsest no weight.

    network.forward = forward
    return network


def unet_trainer(divisor: int) -> type[DPUTrainer]:
    """A trainer for the plans' U-Net with its widths divided. It writes a model that stock nnU-Net opens as its own."""

    def narrowed(
        self: DPUTrainer, plans: dict, configuration: str, fold: int, dataset_json: dict, device: torch.device
    ) -> None:
        plans = deepcopy(plans)
        architecture = plans["configurations"][configuration]["architecture"]["arch_kwargs"]
        architecture["features_per_stage"] = [width // divisor for width in architecture["features_per_stage"]]
        DPUTrainer.__init__(self, plans, configuration, fold, dataset_json, device)

    members = {"__init__": narrowed, "build_network_architecture": staticmethod(planned_network)}
    return type("nnUNetTrainer", (DPUTrainer,), members)
