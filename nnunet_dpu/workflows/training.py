"""Running a trainer without nnU-Net's command."""

from pathlib import Path

from nnunet_dpu.trained.location import FINAL, locate
from nnunet_dpu.trained.model import TrainedModel
from nnunet_dpu.trainers import ranks
from nnunet_dpu.trainers.base import DPUTrainer


def newest_checkpoint(fold: Path) -> Path | None:
    """The one that nnU-Net's `--c` would take."""
    saved = (fold / name for name in (FINAL, "checkpoint_latest.pth", "checkpoint_best.pth"))
    return next((file for file in saved if file.exists()), None)


def train(trainer: DPUTrainer, teacher: TrainedModel | None) -> TrainedModel:
    """Start or resume the training, and return the finished student."""
    trainer.teacher, folder = teacher, Path(trainer.output_folder)
    if checkpoint := newest_checkpoint(folder):
        trainer.load_checkpoint(str(checkpoint))
    trainer.run_training()
    ranks.wait()
    return TrainedModel.load(locate(folder))
