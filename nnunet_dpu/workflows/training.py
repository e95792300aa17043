"""Running a trainer without nnU-Net's command."""

from pathlib import Path

from nnunet_dpu.trained.location import FINAL, locate
from nnunet_dpu.trained.model import TrainedModel
from nnunet_dpu.trainers.base import DPUTrainer


def train(trainer: DPUTrainer, teacher: TrainedModel | None) -> TrainedModel:
    """Start or resume the training, and return the finished student."""
    trainer.teacher, folder = teacher, Path(trainer.output_folder)
    saved = (folder / name for name in (FINAL, "checkpoint_latest.pth", "checkpoint_best.pth"))
    if checkpoint := next((file for file in saved if file.exists()), None):
        trainer.load_checkpoint(str(checkpoint))
    trainer.run_training()
    return TrainedModel.load(locate(folder))
