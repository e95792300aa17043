"""The rules that lead from the data, the schedule and the device to a student. `docs/settings.md` states them."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nnunet_dpu.architectures.spec import NetworkSpec
from nnunet_dpu.errors import DPUError
from nnunet_dpu.trained.checkpoint import FORMAT_VERSION
from nnunet_dpu.trained.model import Setup
from nnunet_dpu.trainers import ranks
from nnunet_dpu.trainers.networks import NETWORKS, Design
from nnunet_dpu.trainers.settings import Settings, require_known

CPU_PATCH_VOXELS = 2**18
CPU_STEP_FEATURES = 2**23
"""Numbers in the first stage's output for one batch, beyond which a CPU's batch falls from 4 patches to 2."""
FEATURES_A_MINUTE = {"cpu": 4e8, "cuda": 1e10}
"""Roughly how many of those a core, or a GPU, trains on. It only sizes the plan: the clock runs the schedule."""
ENOUGH_STEPS = 25_000
STRIDES_A_PATCH = 5
WINDOW_HU = 100
SMALL_IMAGE = 64
"""Structures in an image shorter than this are a few voxels thick, and a strided stem blurs them."""
FAST_WIDTHS = {8: (16, 32, 48), 32: (24, 48, 64), math.inf: (32, 48, 64)}
"""By the most output channels that they serve."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A student's network, and what a step feeds it: `batch_size` patches, or twice as many crops."""

    network: NetworkSpec
    patch: list[int]
    crop: list[int]
    batch_size: int

    def entries(self) -> dict[str, Any]:
        """As entries of a plans configuration, which every checkpoint carries."""
        return {
            "dpu_architecture": {"version": FORMAT_VERSION, **dataclasses.asdict(self.network)},
            "patch_size": self.patch,
            "dpu_crop_size": self.crop,
            "batch_size": self.batch_size,
        }

    @classmethod
    def from_entries(cls, stored: dict[str, Any], settings: Settings) -> Plan:
        """An earlier training's plan, with the crop and the batch of `settings` if it has them."""
        network = NetworkSpec(**{key: value for key, value in stored["dpu_architecture"].items() if key != "version"})
        return cls(
            network=network,
            patch=stored["patch_size"],
            crop=_crop(settings.crop_size or stored.get("dpu_crop_size"), stored["patch_size"], network),
            batch_size=settings.batch_size or stored["batch_size"],
        )


def plan_student(settings: Settings, setup: Setup, device: torch.device, *, live: bool = False) -> Plan:
    """Apply the rules to whatever `settings` leaves open. A `live` teacher needs the patch that it was planned for."""
    require_known(settings.network, NETWORKS, "network")
    planned, design = setup.configuration, _design(settings, setup)
    if settings.patch_size and len(settings.patch_size) != len(planned.patch_size):
        raise DPUError(
            f"patch_size {settings.patch_size} (the paper's preset sets one) does not fit a "
            f"{len(planned.patch_size)}D plan."
        )
    density = design.widths[0] / (2 ** len(planned.patch_size) if design.strided_stem else 1)
    wanted = settings.patch_size or planned.patch_size
    if device.type == "cpu" and not settings.patch_size and not live:
        affordable = (settings.minutes or 0) * _rate(device) / ENOUGH_STEPS / (2 * density)
        wanted = _shrunk(wanted, max(CPU_PATCH_VOXELS, affordable))
    network = _network(design, settings, setup, wanted)
    stride = np.prod(network.strides, 0)
    patch = settings.patch_size or (np.maximum(np.round(wanted / stride), 1) * stride).astype(int).tolist()
    if len(network.strides) < 2 or np.any(patch % stride):
        raise DPUError(
            f"{settings.network} needs two stages or more, and a patch size ({patch}) divisible by {network.strides}."
        )
    most = 16 if device.type == "cuda" else 4 if 4 * density * math.prod(patch) <= CPU_STEP_FEATURES else 2
    batch = min(planned.batch_size * math.prod(planned.patch_size) // math.prod(patch), most * ranks.count())
    return Plan(
        network=network,
        patch=patch,
        crop=_crop(settings.crop_size, patch, network),
        batch_size=settings.batch_size or max(batch, 2, ranks.count()),
    )


def augmentation_strength(settings: Settings, plan: Plan, device: torch.device, dataset_voxels: float) -> float:
    """From 0.25 to 1, with the logarithm of how often the schedule will go over the data: 1 from 128 times on."""
    voxels = expected_minutes(settings, plan, device) * _rate(device) / _density(plan)
    return round(float(np.clip(math.log2(voxels / dataset_voxels / 4) / 5, 0.25, 1)), 2)


def expected_minutes(settings: Settings, plan: Plan, device: torch.device) -> float:
    """The schedule's length; for one in steps, a rough guess."""
    share = settings.crop_share
    step = plan.batch_size * (share * 2 * math.prod(plan.crop) + (1 - share) * math.prod(plan.patch))
    return settings.minutes or settings.epochs * settings.iterations_per_epoch * step * _density(plan) / _rate(device)


def _density(plan: Plan) -> float:
    return plan.network.widths[0] / math.prod(plan.network.strides[0])


def _rate(device: torch.device) -> float:
    return FEATURES_A_MINUTE[device.type] * ranks.count() * (torch.get_num_threads() if device.type == "cpu" else 1)


def _design(settings: Settings, setup: Setup) -> Design:
    design, stages = NETWORKS[settings.network], len(setup.configuration.pool_op_kernel_sizes)
    strided = design.strided_stem and (max(setup.configuration.patch_size) >= SMALL_IMAGE or settings.network != "fast")
    strided = (strided if settings.strided_stem is None else settings.strided_stem) and stages > 2
    if settings.network == "fast":
        widths = next(widths for most, widths in FAST_WIDTHS.items() if len(setup.heads) <= most)
        design = dataclasses.replace(
            design, widths=widths, blocks=design.blocks if strided else ("single", *design.blocks)
        )
    return dataclasses.replace(
        design,
        widths=_listed(settings.width or design.widths),
        blocks=_listed(settings.block or design.blocks),
        fusion=settings.fusion or design.fusion,
        strided_stem=strided,
    )


def _shrunk(patch: Sequence[int], voxels: float) -> list[int]:
    """At most so many voxels, cut from the longest axes."""
    side = next(side for side in range(max(patch), 0, -1) if np.minimum(patch, side).prod() <= voxels)
    return np.minimum(patch, side).tolist()


def _network(design: Design, settings: Settings, setup: Setup, patch: Sequence[int]) -> NetworkSpec:
    """The plans' kernels and strides, for as many stages as the patch fills."""
    planned, first = setup.configuration.network_arch_init_kwargs, int(design.strided_stem)
    if settings.downsamplings is None:
        steps = np.array(planned["strides"])
        filled = ((STRIDES_A_PATCH * steps.cumprod(0) <= patch) | (steps == 1)).all(1)
        depth = max(int(np.cumprod(filled).sum()) - first, 2)
    else:
        depth = settings.downsamplings + 1
    kernels, strides = (planned[key][first : first + depth] for key in ("kernel_sizes", "strides"))
    if design.encoder != "unet":
        strides = [[2] * len(patch)] * min(len(strides), 5)
        kernels = [[3] * len(patch)] * len(strides)
    if len(patch) == 3 and (design.encoder != "unet" or "esp" in design.blocks):
        raise DPUError(f"{settings.network} is a 2D network, and this plan is 3D. Use the 2d configuration or DPU-Net.")
    windowed = settings.network == "fast" if settings.ct_window is None else settings.ct_window
    return NetworkSpec(
        kernels=[list(kernel) for kernel in kernels],
        strides=[list(stride) for stride in strides],
        widths=_per_stage(design.widths, len(strides)),
        blocks=_per_stage(design.blocks, len(strides)),
        encoder=design.encoder,
        fusion=design.fusion,
        windows=_windows(setup) if windowed else None,
    )


def _windows(setup: Setup) -> list[list[float]] | None:
    """For each CT channel, one around the median of the structures, in normalised units."""
    windows = [[0.0, 0.0] for _ in setup.channels]
    for channel, window in enumerate(windows):
        if known := setup.intensities(channel):
            median = setup.plans.foreground_intensity_properties_per_channel[str(channel)].get("median", known["mean"])
            window[:] = (round(value / max(known["std"], 1e-8), 4) for value in (median - known["mean"], WINDOW_HU))
    return windows if np.any(windows) else None


def _crop(given: list[int] | None, patch: Sequence[int], network: NetworkSpec) -> list[int]:
    """About half a patch along each axis."""
    stride = np.prod(network.strides, 0).tolist()
    if given and (len(given) != len(patch) or np.any(np.mod(given, stride))):
        raise DPUError(f"crop_size is {given}. Expected multiples of the network's stride, {stride}.")
    return given or [min(full, unit * max(-(-full // (2 * unit)), 2)) for full, unit in zip(patch, stride)]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _per_stage(values: Sequence[Any], stages: int) -> list[Any]:
    return [*values, *[values[-1]] * stages][:stages]
