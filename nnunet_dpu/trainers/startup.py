"""All that comes before a training's first step. `base.py` adds the loop."""

import dataclasses
import time
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from nnunet_dpu.architectures.dpunet import DPUNet
from nnunet_dpu.distillation.inheritance import can_pass_on, inherit
from nnunet_dpu.distillation.objective import Objective
from nnunet_dpu.distillation.passes import Passes
from nnunet_dpu.distillation.selection import check_teacher, choose_teacher
from nnunet_dpu.errors import DPUError
from nnunet_dpu.losses.reference import Heads
from nnunet_dpu.trained.dataset import read_splits
from nnunet_dpu.trained.folds import open_teacher
from nnunet_dpu.trained.model import TrainedModel
from nnunet_dpu.trainers import ranks, results, subclassing, teaching
from nnunet_dpu.trainers.augmentation import Augmentation
from nnunet_dpu.trainers.batches import Batches
from nnunet_dpu.trainers.cases import Cases
from nnunet_dpu.trainers.hooks import LEAK_NOTICE, StudentHooks
from nnunet_dpu.trainers.optimizers import build_optimizer
from nnunet_dpu.trainers.patches import Patches
from nnunet_dpu.trainers.recipe import Recipe, describe, plan_recipe
from nnunet_dpu.trainers.schedule import Schedule
from nnunet_dpu.trainers.step import Stepper


class StartUp(StudentHooks):
    """Finds the teacher, plans the batches, and builds or restores the objective and the optimiser."""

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
        seconds = teaching.teacher_seconds(settings, self.student_plan, self.device)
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
