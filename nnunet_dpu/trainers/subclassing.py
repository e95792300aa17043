"""What a subclass may change in nnU-Net's usual way. Nothing that it sets or overrides is silently ignored."""

from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_dpu.errors import DPUError
from nnunet_dpu.trainers.settings import Settings, read_settings

ATTRIBUTES = {
    "num_epochs": ("epochs", 1000),
    "initial_lr": ("learning_rate", 1e-2),
    "weight_decay": ("weight_decay", 3e-5),
    "num_iterations_per_epoch": ("iterations_per_epoch", 250),
    "num_val_iterations_per_epoch": ("val_iterations_per_epoch", 50),
}
"""nnU-Net's attributes, each with the setting that it stands for and the value that nnU-Net gives it."""

_LOSS = 'the "dice" setting, or add a term of your own as a distillation method'
_AUGMENTATION = 'the "augmentation" and "mirror_axes" settings'
IDLE = {
    "train_step": _LOSS,
    "_build_loss": _LOSS,
    "configure_optimizers": 'the "optimizer", "learning_rate", "weight_decay" and "schedule" settings',
    "validation_step": 'the "val_iterations_per_epoch" setting',
    "get_dataloaders": 'the "patch_size", "crop_size" and "batch_size" settings',
    "get_training_transforms": _AUGMENTATION,
    "get_validation_transforms": _AUGMENTATION,
    "_get_deep_supervision_scales": 'the "downsamplings" setting',
}
"""nnU-Net's methods that our training loop never calls, and what takes their place."""


def refuse_idle_overrides(trainer: type) -> None:
    """Stop if a trainer overrides a method that would never run."""
    for name, remedy in IDLE.items():
        if getattr(trainer, name) is not getattr(nnUNetTrainer, name):
            raise DPUError(f"{trainer.__name__} overrides {name}, which a DPU trainer never calls. Use {remedy}.")


def publish(trainer: Any, settings: Settings) -> None:
    """Set nnU-Net's attributes to the settings, unless a class attribute or a mixed-in trainer has chosen them."""
    for attribute, (key, stock) in ATTRIBUTES.items():
        if getattr(trainer, attribute) == stock:
            setattr(trainer, attribute, getattr(type(trainer), attribute, getattr(settings, key)))


def adopt(trainer: Any, settings: Settings) -> Settings:
    """The settings, with the attributes that a subclass has changed since `publish`."""
    values = {key: getattr(trainer, attribute) for attribute, (key, _) in ATTRIBUTES.items()}
    changed = {key: value for key, value in values.items() if value != getattr(settings, key)}
    name = type(trainer).__name__
    if "epochs" in changed and settings.minutes is not None:
        raise DPUError(f'{name} sets num_epochs, and the settings have "minutes", which replaces it. Remove one.')
    if not trainer.enable_deep_supervision:
        raise DPUError(f"{name} turns enable_deep_supervision off, and a DPU trainer always uses it. Remove that line.")
    if trainer.save_every != 50:
        raise DPUError(f'{name} sets save_every, which a DPU trainer never reads. Use "checkpoint_minutes".')
    checked = read_settings(changed, {})
    return settings.model_copy(update={key: getattr(checked, key) for key in changed})
