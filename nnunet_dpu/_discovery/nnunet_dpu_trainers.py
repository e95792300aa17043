"""The module that nnU-Net finds. It unloads what it imports from this folder, so the classes live elsewhere."""

from nnunet_dpu.trainers import variants


def __getattr__(name: str) -> type:
    if not name.startswith("nnUNetTrainer"):
        raise AttributeError(name)
    return getattr(variants, name)
