"""The `dpu` block of a plans configuration. `docs/settings.md` explains each key."""

import dataclasses
import difflib
import json
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nnunet_dpu.architectures.spec import Block, Fusion
from nnunet_dpu.errors import DPUError
from nnunet_dpu.losses.supervised import Dice
from nnunet_dpu.trained.model import Setup

Share = Annotated[float, Field(ge=0, le=1)]
NETWORK_KEYS = (
    "preset",
    "network",
    "width",
    "block",
    "fusion",
    "downsamplings",
    "strided_stem",
    "ct_window",
    "patch_size",
)
REMOVED = {
    "small_patch": 'Set "strided_stem" to true or false, or leave that to the planner.',
    "fade": "The teacher's terms keep their weight.",
}

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {
        "patch_size": [224, 224],
        "downsamplings": 4,
        "optimizer": "adam",
        "learning_rate": 1e-5,
        "weight_decay": 0,
        "schedule": "constant",
        "batch_size": 24,
        "epochs": 300,
        "iterations_per_epoch": 55,
        "crop_share": 0,
        "teacher_interval": 1,
        "inherit": False,
        "augmentation": "paper",
    }
}


class Settings(pydantic.BaseModel):
    """Every setting of a DPU trainer. None means that the planner decides."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    preset: Literal["paper"] | None = None

    network: str = "dpu"
    width: PositiveInt | Annotated[list[PositiveInt], Field(min_length=1)] | None = None
    block: Block | Annotated[list[Block], Field(min_length=1)] | None = None
    fusion: Fusion | None = None
    downsamplings: PositiveInt | None = None
    ct_window: bool | None = None
    strided_stem: bool | None = None
    patch_size: list[PositiveInt] | None = None
    crop_size: list[PositiveInt] | None = None

    method: str | None = None
    alpha: NonNegativeFloat = 1.0
    beta: NonNegativeFloat = 1.0
    temperature: PositiveFloat | None = None
    teacher_interval: PositiveInt | None = None
    teacher_share: NonNegativeFloat = 0.3
    inherit: bool | None = None

    epochs: PositiveInt = 100
    iterations_per_epoch: PositiveInt = 250
    val_iterations_per_epoch: PositiveInt = 10
    minutes: PositiveFloat | None = None
    batch_size: PositiveInt | None = None
    crop_share: Share = 0.75
    optimizer: Literal["muon", "adamw", "adam"] = "muon"
    learning_rate: PositiveFloat = 4e-3
    weight_decay: NonNegativeFloat = 0.05
    schedule: Literal["linear", "constant"] = "linear"
    dice: Dice = Dice()
    augmentation: Share | Literal["light", "strong", "paper"] | None = None
    mirror_axes: list[NonNegativeInt] | None = None
    mixed_precision: bool = True
    seed: NonNegativeInt = 0
    checkpoint_minutes: PositiveFloat = 2.0
    cache_megabytes: NonNegativeInt = 1200


def read_settings(block: object, defaults: Mapping[str, Any]) -> Settings:
    """Validate a `dpu` block. It overrides its preset, which overrides the trainer's `defaults`."""
    if not isinstance(block, dict):
        raise DPUError(f'"dpu" must be an object such as {{"epochs": 50}}, not {block!r}.')
    for key in block:
        if key in REMOVED:
            raise DPUError(f"The dpu setting {key!r} no longer exists: delete it. {REMOVED[key]}")
        require_known(key, Settings.model_fields, "dpu setting")
    if isinstance(block.get("dice"), dict):
        for key in block["dice"]:
            require_known(key, [field.name for field in dataclasses.fields(Dice)], "dice setting")
    try:
        return Settings.model_validate_json(
            json.dumps({**defaults, **PRESETS.get(str(block.get("preset")), {}), **block})
        )
    except pydantic.ValidationError as error:
        lines = (f"\n  {problem['loc'][0]}: {problem['msg']}, got {problem['input']!r}" for problem in error.errors())
        raise DPUError("Invalid dpu settings:" + "".join(lines)) from None


def require_known(name: str, known: Collection[str], kind: str) -> None:
    """Raise, offering the nearest known name, unless `name` is known."""
    if name not in known:
        nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)[0]
        raise DPUError(f"Unknown {kind} {name!r}. Did you mean {nearest!r}? Known: {', '.join(known)}.")


def check_against_plans(settings: Settings, setup: Setup) -> None:
    """Check the settings whose valid values depend on the dataset."""
    axes, weights = len(setup.configuration.patch_size), settings.dice.weights
    if any(axis >= axes for axis in settings.mirror_axes or ()):
        raise DPUError(f"mirror_axes is {settings.mirror_axes}, but this plan's axes are 0 to {axes - 1}.")
    classes = len(setup.heads) - (not setup.labels.has_regions)
    if isinstance(weights, list | tuple) and (len(weights) != classes or min(weights) < 0 or sum(weights) == 0):
        raise DPUError(
            f"dice weights are {weights}. Expected {classes} numbers, one a foreground class or region, none negative "
            "and not all zero."
        )
