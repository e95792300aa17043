"""The trainer behind every named one."""

import dataclasses
import time
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from torch import Tensor, nn

from nnunet_dpu.architectures.dpunet import DPUNet
from nnunet_dpu.devices import tune
from nnunet_dpu.distillation.inheritance import can_pass_on, inherit
from nnunet_dpu.distillation.objective import Objective
from nnunet_dpu.distillation.passes import Passes
from nnunet_dpu.distillation.selection import check_teacher, choose_teacher
from nnunet_dpu.errors import DPUError
from nnunet_dpu.losses.reference import Heads
from nnunet_dpu.trained.dataset import read_splits
from nnunet_dpu.trained.folds import open_teacher
from nnunet_dpu.trained.model import TrainedModel
from nnunet_dpu.trainers import history, ranks, results, subclassing, teaching
from nnunet_dpu.trainers.augmentation import Augmentation
from nnunet_dpu.trainers.batches import Batches, validate
from nnunet_dpu.trainers.cases import Cases
from nnunet_dpu.trainers.optimizers import build_optimizer
from nnunet_dpu.trainers.patches import Patches
from nnunet_dpu.trainers.planner import expected_minutes
from nnunet_dpu.trainers.recipe import Recipe, describe, plan_recipe
from nnunet_dpu.trainers.schedule import Schedule
from nnunet_dpu.trainers.step import Stepper
from nnunet_dpu.trainers.student import LEAK_NOTICE, StudentHooks


class DPUTrainer(StudentHooks):
    """nnU-Net keeps planning, preprocessing, folds and the final validation; the training loop is ours."""

    def on_train_start(self) -> None:
        folder, self.settings = Path(self.output_folder), subclassing.adopt(self, self.settings)
        if self._resumed is None:
            results.refuse_overwriting(folder)
        if untrained := not self.was_initialized:  # nnU-Net initialises earlier to load a checkpoint or weights.
            self.initialize()
        if self.local_rank == 0:
            results.claim_model_folder(
                folder, self.setup, Path(self.preprocessed_dataset_folder_base, "dataset_fingerprint.json")
            )
            self.dataset_class.unpack_dataset(self.preprocessed_dataset_folder)
            self.do_split()  # Writes the splits if there are none, before other ranks read them.
        ranks.wait()
        settings = self.settings
        inherits = untrained and (settings.method is not None if settings.inherit is None else settings.inherit)
        teacher = self._load_teacher() if settings.method or self.teacher or inherits else None
        self.teacher = None  # Unless it is live, it is freed when this returns.
        self.batches = self._make_batches(teacher)
        parameters = sum(parameter.numel() for parameter in self.student.parameters())
        self.print_to_log_file(describe(self.student_plan, self.recipe, settings, parameters))
        objective = self._make_objective(teacher)
        if inherits and teacher is not None:
            self._inherit(next(iter(teacher.networks.values())))
        self._start_stepper(objective)

    def _inherit(self, teacher: nn.Module) -> None:
        """The time that it takes counts as training."""
        if can_pass_on(teacher, self.student):
            started = time.monotonic()
            inherit(self.student, teacher, self.batches.sample())
            ranks.adopt_first(self.student.parameters())
            self.record["seconds"] = ranks.agreed(time.monotonic() - started)
            self.print_to_log_file("The student starts from the teacher's weights.")
        elif self.settings.method is None:
            raise DPUError('"inherit" needs a teacher that differs from the student only in being wider or deeper.')
        elif isinstance(teacher, DPUNet):
            self.print_to_log_file("The student cannot start from this teacher's weights: its design is another.")

    def _make_batches(self, teacher: TrainedModel | None) -> Batches:
        settings, plans, plan = self.settings, self.configuration_manager, self.student_plan
        folder, cache = Path(self.preprocessed_dataset_folder), settings.cache_megabytes * 2**20 // ranks.count()
        training, validation = (
            Cases(folder, list(part.identifiers), cache * eighths // 8)
            for part, eighths in zip(self.get_tr_and_val_datasets(), (7, 1))
        )
        angles, thick, _, axes = self.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        if "recipe" in self.record:
            recipe = Recipe(**self.record["recipe"])
        else:
            axes = [axis for axis in axes or () if teacher is None or axis in teacher.mirror_axes]
            recipe = plan_recipe(settings, self.setup, plan, training, self.device, axes=axes)
        overrides = settings.model_dump(include={"augmentation", "mirror_axes"}, exclude_none=True)
        self.recipe = recipe = dataclasses.replace(recipe, **overrides)
        self.inference_allowed_mirroring_axes = tuple(recipe.mirror_axes) or None
        labels = self.label_manager
        heads = Heads.of(self.setup.heads, regions=labels.has_regions, ignore=labels.ignore_label, device=self.device)
        return Batches(
            training=Patches(
                cases=training,
                heads=heads,
                device=self.device,
                augmentation=Augmentation.of(recipe.augmentation, recipe.angle(angles[1])),
                in_plane=thick or len(plan.patch) == 2,
                mirror_axes=recipe.mirror_axes,
                masked_channels=np.flatnonzero(plans.use_mask_for_norm).tolist(),
                calibrated=[scheme == "CTNormalization" for scheme in plans.normalization_schemes],
            ),
            validation=Patches(cases=validation, heads=heads, device=self.device),
            size=self.batch_size,
            patch=plan.patch,
            crop=plan.crop,
            foreground=self.oversample_foreground_percent,
            seed=[settings.seed, self.local_rank],
        )

    def _load_teacher(self) -> TrainedModel:
        teacher = self.teacher
        if teacher is None:
            splits = read_splits(Path(self.preprocessed_dataset_folder_base))
            location, leaked = choose_teacher(self.setup, str(self.fold), splits, Path(self.output_folder_base).parent)
            self.print_to_log_file(f"Teacher: {location.folder}, fold {', '.join(location.checkpoints)}")
            teacher = open_teacher(location, leaked=leaked)
        check_teacher(teacher.setup, self.setup)
        digest = teacher.digest()
        if self._resumed is not None and self.record["teacher"] != digest:
            raise DPUError(
                "The teacher has changed since this checkpoint was written. Set nnUNet_dpu_teacher to the original, "
                f"or delete {self.output_folder} to start again."
            )
        self.record |= {"teacher": digest, "leaked": teacher.leaked}
        if teacher.leaked:
            self.print_to_log_file(LEAK_NOTICE)
        return teacher

    def _make_objective(self, teacher: TrainedModel | None) -> Objective:
        settings = self.settings
        batch_dice = self.configuration_manager.batch_dice if settings.dice.batch is None else settings.dice.batch
        objective = Objective(
            dice=dataclasses.replace(settings.dice, batch=batch_dice),
            head_strides=self.student.decoder.head_strides if isinstance(self.student, DPUNet) else (),
            mixed_precision=settings.mixed_precision,
            sum_ranks=ranks.total,
        )
        if teacher is None or settings.method is None:
            return objective
        kind, cases = self.methods[settings.method], self.batches.training.cases
        if teaching.is_live(settings, self.methods):
            return teaching.with_live_teacher(objective, kind, settings, self.student, teacher, self.batches)
        passes = Passes(
            teacher=teacher, device=self.device, mixed_precision=settings.mixed_precision, report=self._tick
        )
        answers = self.answers or teaching.answers_of(self.record["teacher"], Path(self.output_folder_base).parent)
        seconds = 60 * settings.teacher_share * expected_minutes(settings, self.student_plan, self.device)
        self.print_to_log_file(
            teaching.store_answers(
                passes, answers, cases, seconds, every_case=not settings.minutes, resumed=self._resumed is not None
            )
        )
        return teaching.with_stored_teacher(objective, kind, settings, self.student, cases)

    def _start_stepper(self, objective: Objective) -> None:
        settings = self.settings
        self._method = objective.method or nn.Module()
        self.optimizer = build_optimizer(settings, self.student, self._method.parameters())
        self.stepper = Stepper(self.network, objective, self.optimizer, self.device)
        if self._resumed is not None:
            self._restore_method_and_optimizer(self.record["method_state"], self._resumed["optimizer_state"])
            if self._resumed["grad_scaler_state"]:
                self.stepper.scaler.load_state_dict(self._resumed["grad_scaler_state"])
        self.schedule = Schedule(settings, step=self.record.get("step", 0), seconds=self.record.get("seconds", 0.0))
        self._saved_at = self._plotted_at = self.schedule.seconds

    def _restore_method_and_optimizer(self, method: dict[str, Tensor], optimizer: dict[str, Any]) -> None:
        """A live ensemble's projections have other shapes than those for stored answers. They then start afresh."""
        shapes = [{name: each.shape for name, each in state.items()} for state in (method, self._method.state_dict())]
        if shapes[0] == shapes[1]:
            self._method.load_state_dict(method)
        else:  # `build_optimizer` puts a method's parameters first in the second group.
            group, fresh = optimizer["param_groups"][1], len(list(self._method.parameters()))
            group["params"] = [-1 - index for index in range(fresh)] + group["params"][len(method) :]
            kept = {*optimizer["param_groups"][0]["params"], *group["params"]}
            optimizer["state"] = {index: state for index, state in optimizer["state"].items() if index in kept}
        self.optimizer.load_state_dict(optimizer)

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
