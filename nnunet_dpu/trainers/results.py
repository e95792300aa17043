"""The results folder: what may be written there, and writing it so that nothing is lost."""

import io
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_dpu.errors import DPUError, differences
from nnunet_dpu.files import atomic, read_json, write_json
from nnunet_dpu.trained.model import Setup
from nnunet_dpu.trainers.settings import NETWORK_KEYS


def stored_plan(model: Path, now: Setup) -> dict[str, Any] | None:
    """The configuration of the checkpoints in a model folder, unless the plans now ask for another network or patch.

    So they resume, and get more folds, whatever another device, schedule or release makes of the same settings.
    """

    def asked(configuration: dict[str, Any]) -> list[Any]:
        block = configuration.get("dpu", {})
        patch = configuration.get("dpu_planned_patch", configuration["patch_size"])
        is_set = block.get("patch_size") or block.get("preset")
        return [configuration["architecture"], is_set or patch, *map(block.get, NETWORK_KEYS)]

    if not (model / "plans.json").exists() or not any(model.glob("fold_*/checkpoint_*.pth")):
        return None
    before = PlansManager(read_json(model / "plans.json")).get_configuration(now.configuration_name).configuration
    return before if "dpu_architecture" in before and asked(before) == asked(now.configuration.configuration) else None


def refuse_overwriting(fold: Path) -> None:
    """Stop a new training from replacing an earlier one."""
    if (fold / "checkpoint_final.pth").exists():
        raise DPUError(f"{fold} holds a finished model. Move or delete that folder to train again, or use --val.")
    if any(fold.glob("checkpoint_*.pth")):
        raise DPUError(f"{fold} holds an unfinished training. Add --c to resume it, or delete that folder.")


def changed_since(plans: dict[str, Any], dataset: dict[str, Any], now: Setup) -> str:
    """What keeps weights that were trained on `plans` and `dataset` from working with `now`, one line each."""

    def describe(setup: Setup) -> dict[str, Any]:
        network = setup.configuration.configuration.get("dpu_architecture", {}) | {"version": None}
        return setup.describe() | {"patch size": setup.configuration.patch_size} | network

    before = Setup(PlansManager(plans), now.configuration_name, dataset)
    return differences(describe(before), describe(now), ("was", "is now"))


def claim_model_folder(fold: Path, setup: Setup, fingerprint: Path) -> None:
    """Write the files that all folds share, unless that would break a fold beside this one."""
    model = fold.parent
    others = sorted({file.parent.name for file in model.glob("fold_*/checkpoint_*.pth")} - {fold.name})
    shared = [model / "plans.json", model / "dataset.json"]
    in_use = others and all(file.exists() for file in shared)
    if in_use and (changes := changed_since(read_json(shared[0]), read_json(shared[1]), setup)):
        raise DPUError(
            f"All folds in {model} share one plans.json, and these settings would break {', '.join(others)}:"
            f'{changes}\nPut them in a new configuration that has "inherits_from".'
        )
    write_json(shared[0], setup.plans.plans)
    write_json(shared[1], setup.dataset)
    write_json(model / fingerprint.name, read_json(fingerprint))
    for abandoned in fold.glob(".partial-*"):
        abandoned.unlink()


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Replace `path` only by a whole checkpoint with finite weights."""
    for name, tensor in checkpoint["network_weights"].items():
        if not tensor.isfinite().all():
            raise DPUError(
                f"Training diverged: {name} is not finite. The last checkpoint is intact: lower learning_rate or set "
                '"mixed_precision": false, then resume with --c.'
            )
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    try:
        with atomic(path, durable=True) as partial:
            partial.write_bytes(buffer.getbuffer())
    except OSError as error:
        raise DPUError(
            f"Cannot write {path}: {error.strerror}. Earlier checkpoints are intact: resume with --c."
        ) from error
