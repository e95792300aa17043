"""The trainer behind every named one."""

import dataclasses
import time
from pathlib import Path

import matplotlib
import numpy as np
from torch import Tensor

from nnunet_dpu.devices import tune
from nnunet_dpu.trainers import history, ranks, results
from nnunet_dpu.trainers.batches import validate
from nnunet_dpu.trainers.hooks import StudentHooks
from nnunet_dpu.trainers.startup import StartUp


class DPUTrainer(StartUp):
    """nnU-Net keeps planning, preprocessing, folds and the final validation; the training loop is ours."""

    def run_training(self) -> None:
        if self._resumed is not None and Path(self.output_folder, "checkpoint_final.pth").exists():
            self.print_to_log_file("This training has already finished.")
            return
        tune(self.device)
        self.on_train_start()
        while self.schedule.step == 0 or self.schedule.progress < 1:
            self._run_epoch()
        self.on_train_end()

    def _run_epoch(self) -> None:
        """nnU-Net's hooks are called in nnU-Net's order."""
        schedule, steps, scores = self.schedule, [], []
        self.on_epoch_start()
        self.on_train_epoch_start()
        while True:
            crops = schedule.on_crops and self.stepper.objective.allows_crops(schedule.step, self.batches.crop)
            batch = self.batches.for_step(schedule.step, crops=crops)
            steps.append(self.stepper(*batch, step=schedule.step, learning_rate=schedule.learning_rate))
            schedule.advance()
            schedule.seconds = ranks.agreed(schedule.seconds)
            if schedule.step % self.num_iterations_per_epoch == 0 or schedule.progress >= 1:
                break
            self._show_progress(steps)
            self._save_if_due()
        self.on_train_epoch_end(steps)
        self.on_validation_epoch_start()
        for batch in self.batches.for_validation(self.num_val_iterations_per_epoch):
            self._show_progress(steps)
            scores.append(validate(self.student, self.stepper.objective, *batch))
        with np.errstate(invalid="ignore"):  # A class that is absent has no Dice.
            self.on_validation_epoch_end(scores)
        self.on_epoch_end()

    def _show_progress(self, steps: list[dict[str, Tensor]]) -> None:
        if self._is_quiet:
            title, schedule = f"Epoch {self.current_epoch}, step {len(steps)}", self.schedule
            self.print_to_log_file(
                history.progress_line(title, history.mean_terms(steps), [], schedule.progress, schedule.seconds_left)
            )

    def on_train_epoch_start(self) -> None:
        self.network.train()

    def on_train_epoch_end(self, train_outputs: list[dict[str, Tensor]]) -> None:
        """`train_outputs` holds each step's terms of the loss."""
        self.record["terms"].append(terms := history.mean_terms(train_outputs))
        self.logger.log("train_losses", sum(terms.values()), self.current_epoch)
        self.logger.log("lrs", self.schedule.learning_rate, self.current_epoch)

    def on_epoch_end(self) -> None:
        self.logger.log("epoch_end_timestamps", time.time(), self.current_epoch)
        dice, ema = (self.logger.get_value(key, step=-1) for key in ("dice_per_class_or_region", "ema_fg_dice"))
        title, schedule = f"Epoch {self.current_epoch}", self.schedule
        line = history.progress_line(title, self.record["terms"][-1], dice, schedule.progress, schedule.seconds_left)
        self.print_to_log_file(line + " | validation leaked" * self.record["leaked"])
        self.current_epoch += 1
        self._save_if_due()
        if self._best_ema is None or ema > self._best_ema:
            self._best_ema = ema
            self.save_checkpoint(str(Path(self.output_folder, "checkpoint_best.pth")))
        if self.current_epoch == 1 or self.schedule.seconds - self._plotted_at > 300:  # nnU-Net's plot takes seconds.
            self._plot(progress=self.current_epoch > 1)

    def _plot(self, *, progress: bool) -> None:
        self._plotted_at = self.schedule.seconds
        if self.local_rank != 0:
            return
        try:
            history.plot_terms(self.record["terms"], Path(self.output_folder, "loss_terms.png"))
            if progress:
                with matplotlib.rc_context():  # It changes the global style.
                    self.logger.plot_progress_png(self.output_folder)
        except OSError as error:  # Not worth a training.
            self.print_to_log_file(f"Could not write a plot: {error}")

    def _save_if_due(self) -> None:
        if self.schedule.seconds - self._saved_at >= 60 * self.settings.checkpoint_minutes:
            self._saved_at = self.schedule.seconds
            self.save_checkpoint(str(Path(self.output_folder, "checkpoint_latest.pth")))

    def on_train_end(self) -> None:
        self._plot(progress=True)  # First, because nnU-Net cannot zip a finished model without its plot.
        self.save_checkpoint(str(Path(self.output_folder, "checkpoint_final.pth")))
        if self.local_rank == 0:
            Path(self.output_folder, "checkpoint_latest.pth").unlink(missing_ok=True)
        self.print_to_log_file(
            f"Training done: {self.schedule.step} steps in {self.schedule.seconds / 60:.1f} minutes."
        )

    def save_checkpoint(self, filename: str) -> None:
        """nnU-Net's checkpoint, written atomically, with all that is ours under `dpu`."""
        if self.local_rank != 0 or self.disable_checkpointing:
            return
        self.record |= {
            "step": self.schedule.step,
            "recipe": dataclasses.asdict(self.recipe),
            "seconds": self.schedule.seconds,
            "method_state": self._method.state_dict(),
        }
        fixed = {
            "method": self.settings.method,
            "optimizer": self.settings.optimizer,
            "our_network": type(self).build_network_architecture is StudentHooks.build_network_architecture,
        }
        checkpoint = {
            "network_weights": self.student.state_dict(),
            "optimizer_state": self.optimizer.state_dict(),
            "grad_scaler_state": self.stepper.scaler.state_dict() or None,
            "logging": self.logger.get_checkpoint(),
            "_best_ema": self._best_ema,
            "current_epoch": self.current_epoch,
            "init_args": self.my_init_kwargs,
            "trainer_name": type(self).__name__,
            "inference_allowed_mirroring_axes": self.inference_allowed_mirroring_axes,
            "dpu": self.record | fixed,
        }
        results.write_checkpoint(checkpoint, Path(filename))
