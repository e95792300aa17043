"""The trainer behind every named one: it wires our parts to nnU-Net's hooks."""

import dataclasses
import os
import time
from copy import deepcopy
from pathlib import Path
from typing import Any, ClassVar

import matplotlib
import numpy as np
import torch
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_dpu.architectures.dpunet import DPUNet
from nnunet_dpu.architectures.spec import NetworkSpec
from nnunet_dpu.distillation.device import keep_freed_memory, require_device
from nnunet_dpu.distillation.lead import Lead
from nnunet_dpu.distillation.methods import METHODS, Method
from nnunet_dpu.distillation.objective import Objective
from nnunet_dpu.distillation.selection import check_teacher, choose_teacher
from nnunet_dpu.errors import DPUError, differences
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.trained.checkpoint import FORMAT_VERSION, load_checkpoint
from nnunet_dpu.trained.model import Setup, TrainedModel
from nnunet_dpu.trainers import history, ranks, results
from nnunet_dpu.trainers.augmentation import AUGMENTATIONS
from nnunet_dpu.trainers.batches import Batches, validate
from nnunet_dpu.trainers.cases import Cases
from nnunet_dpu.trainers.networks import resolve_network
from nnunet_dpu.trainers.optimizers import build_optimizer
from nnunet_dpu.trainers.patches import Patches
from nnunet_dpu.trainers.schedule import Schedule
from nnunet_dpu.trainers.settings import Settings, check_against_plans, read_settings, require_known
from nnunet_dpu.trainers.step import Stepper
from nnunet_dpu.trainers.teaching import add_teacher

CUDA = torch.device("cuda")
LEAK_NOTICE = "LEAKED: the teacher trained on this fold's validation cases, so validation Dice is too optimistic."


class DPUTrainer(nnUNetTrainer):
    """nnU-Net keeps planning, preprocessing, folds and the final validation; the training loop is ours.

    Attributes:
        defaults: The settings that make a named trainer. The plans' `dpu` block overrides them.
        methods: The distillation methods that `method` can name.
        teacher: Set it before training to bypass the search for one.
    """

    defaults: ClassVar[dict[str, Any]] = {}
    methods: ClassVar[dict[str, type[Method]]] = METHODS

    def __init__(
        self, plans: dict, configuration: str, fold: int | str, dataset_json: dict, device: torch.device = CUDA
    ) -> None:
        require_device(device, "-device cpu")
        plans = {"continue_training": False, **deepcopy(plans)}
        planned = Setup(PlansManager(plans), configuration, dataset_json)
        self.settings, self._spec = self.plan(planned)
        # The predictor rebuilds the network from the results' plans, whatever later releases take as defaults.
        batch_size = min(planned.configuration.batch_size, 16 * ranks.count() if device.type == "cuda" else 4)
        plans["configurations"][configuration] |= {
            "dpu_architecture": {"version": FORMAT_VERSION, **dataclasses.asdict(self._spec)},
            "patch_size": self.settings.patch_size or planned.configuration.patch_size,
            "batch_size": self.settings.batch_size or batch_size,
        }
        super().__init__(plans, configuration, fold, dataset_json, device)
        if device.type == "cpu":  # nnU-Net takes DDP to mean CUDA.
            self.device = device
        self.setup = Setup(self.plans_manager, configuration, dataset_json)
        self.num_epochs = self.settings.epochs
        self.num_iterations_per_epoch = self.settings.iterations_per_epoch
        self.num_val_iterations_per_epoch = self.settings.val_iterations_per_epoch
        self.initial_lr, self.weight_decay = self.settings.learning_rate, self.settings.weight_decay
        self.record: dict[str, Any] = {"version": FORMAT_VERSION, "teacher": None, "leaked": False, "terms": []}
        self.teacher: TrainedModel | None = None
        self._best_ema: float | None = None
        self._resumed: dict[str, Any] | None = None

    @classmethod
    def plan(cls, setup: Setup) -> tuple[Settings, NetworkSpec]:
        """The checked settings and the network that this trainer makes of some plans."""
        setup.refuse_cascade()
        settings = read_settings(setup.configuration.configuration.get("dpu", {}), cls.defaults)
        check_against_plans(settings, setup)
        if settings.method is not None:
            require_known(settings.method, cls.methods, "method")
        return settings, resolve_network(settings, setup.configuration)

    @staticmethod
    def build_network_architecture(
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        """Build the student that a results folder's plans describe."""
        stored = dict(configuration_manager.configuration.get("dpu_architecture", {}))
        if not stored:
            raise DPUError("These plans hold no dpu_architecture. Use the plans.json that the training wrote.")
        if stored.pop("version") > FORMAT_VERSION:
            raise DPUError("This model was trained by a newer nnunet-dpu. Upgrade this one.")
        spec = NetworkSpec(**stored)
        return DPUNet(spec, num_input_channels, num_output_channels, deep_supervision=enable_deep_supervision)

    def initialize(self) -> None:
        """Build the student alone, so that `--val` needs no teacher."""
        self._set_batch_size_and_oversample()
        self.dataset_class = infer_dataset_class(self.preprocessed_dataset_folder)
        self.num_input_channels = len(self.setup.channels)
        torch.manual_seed(self.settings.seed)
        self.student: Any = self.build_network_architecture(
            self.plans_manager, self.configuration_manager, self.num_input_channels, len(self.setup.heads)
        ).to(self.device)
        on_cuda = self.device.type == "cuda"
        if self.is_ddp and on_cuda:
            from timm.layers import convert_sync_batchnorm  # torch's would drop the activations in timm's norms.

            self.student = convert_sync_batchnorm(self.student)
        self.network: Any = torch.compile(self.student) if self._do_i_compile() else self.student
        if self.is_ddp:
            self.network = nn.parallel.DistributedDataParallel(self.network, [self.local_rank] if on_cuda else None)
        self.was_initialized = True

    def _do_i_compile(self) -> bool:
        """Compiling takes minutes, so a schedule in minutes does without unless `nnUNet_compile` is set."""
        return super()._do_i_compile() and (self.settings.minutes is None or "nnUNet_compile" in os.environ)

    def on_train_start(self) -> None:
        folder = Path(self.output_folder)
        if self._resumed is None:
            results.refuse_overwriting(folder)
        if not self.was_initialized:
            self.initialize()
        if self.local_rank == 0:
            results.claim_model_folder(
                folder, self.setup, Path(self.preprocessed_dataset_folder_base, "dataset_fingerprint.json")
            )
            self.dataset_class.unpack_dataset(self.preprocessed_dataset_folder)
            self.do_split()  # Writes the splits if there are none, before other ranks read them.
        ranks.agreed(0, self.device)
        teacher = self._load_teacher() if self.settings.method or self.teacher else None
        self.batches = self._make_batches(teacher)
        self._start_stepper(teacher)
        parameters = sum(parameter.numel() for parameter in self.student.parameters())
        self.print_to_log_file(f"Student: {parameters:,} parameters, batch size {self.batch_size}. {self.settings}")

    def _make_batches(self, teacher: TrainedModel | None) -> Batches:
        """Rotation and mirroring are nnU-Net's choice, less any axis that the teacher was not mirrored along."""
        settings, plans = self.settings, self.configuration_manager
        angles, thick, _, planned = self.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        wanted = planned if settings.mirror_axes is None else settings.mirror_axes
        mirror_axes = tuple(axis for axis in wanted if teacher is None or axis in teacher.mirror_axes)
        self.inference_allowed_mirroring_axes = mirror_axes or None
        training, validation = self.get_tr_and_val_datasets()
        cache = settings.cache_megabytes * 2**20 // ranks.count()
        return Batches(
            training=Patches(
                cases=Cases(training, cache * 7 // 8),
                augmentation=AUGMENTATIONS[settings.augmentation],
                device=self.device,
                angle=angles[1],
                in_plane=thick or len(plans.patch_size) == 2,
                mirror_axes=mirror_axes,
                masked_channels=np.flatnonzero(plans.use_mask_for_norm).tolist(),
            ),
            validation=Patches(
                cases=Cases(validation, cache // 8), augmentation=AUGMENTATIONS["none"], device=self.device
            ),
            size=self.batch_size,
            patch=plans.patch_size,
            stride=np.prod(self._spec.strides, 0).tolist(),
            foreground=self.oversample_foreground_percent,
            seed=[settings.seed, self.local_rank],
            heads=self.setup.heads,
            regions=self.label_manager.has_regions,
            ignore=self.label_manager.ignore_label,
        )

    def _load_teacher(self) -> TrainedModel:
        teacher = self.teacher
        if teacher is None:
            splits_file = Path(self.preprocessed_dataset_folder_base, "splits_final.json")
            splits = read_json(splits_file) if splits_file.exists() else []
            location, leaked = choose_teacher(self.setup, str(self.fold), splits, Path(self.output_folder_base).parent)
            self.print_to_log_file(f"Teacher: {location.folder}, fold {', '.join(location.checkpoints)}")
            teacher = TrainedModel.load(location).marked(leaked)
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

    def _start_stepper(self, model: TrainedModel | None) -> None:
        settings, pace = self.settings, None
        batch_dice = self.configuration_manager.batch_dice if settings.dice.batch is None else settings.dice.batch
        self._lead = Lead(fades=settings.fade, average=self.record.get("lead"), sum_ranks=ranks.total)
        objective = Objective(
            lead=self._lead,
            dice=dataclasses.replace(settings.dice, batch=batch_dice),
            mixed_precision=settings.mixed_precision,
            sum_ranks=ranks.total,
        )
        if model is not None and settings.method is not None:
            kind = self.methods[settings.method]
            objective, pace = add_teacher(objective, model, kind, settings, self.student, self.batches)
            self.print_to_log_file(f"The teacher is asked in one step of {pace.interval}.")
        self._method = objective.method or nn.Module()
        self.optimizer = build_optimizer(settings, self.student, self._method.parameters())
        self.stepper = Stepper(self.network, objective, self.optimizer, self.device)
        if self._resumed is not None:
            self._method.load_state_dict(self.record["method_state"])
            self.optimizer.load_state_dict(self._resumed["optimizer_state"])
            if self._resumed["grad_scaler_state"]:
                self.stepper.scaler.load_state_dict(self._resumed["grad_scaler_state"])
        self.schedule = Schedule(
            settings, pace, step=self.record.get("step", 0), seconds=self.record.get("seconds", 0.0)
        )
        self._saved_at = self._plotted_at = self.schedule.seconds

    def run_training(self) -> None:
        if self._resumed is not None and Path(self.output_folder, "checkpoint_final.pth").exists():
            self.print_to_log_file("This training has already finished.")
            return
        if self.device.type == "cpu":
            keep_freed_memory()
        self.on_train_start()
        while self.schedule.progress < 1:
            self._run_epoch()
        self.on_train_end()

    def _run_epoch(self) -> None:
        started, schedule, steps = time.time(), self.schedule, []
        self.network.train()
        while True:
            batch = self.batches.for_step(schedule.step, crops=schedule.on_crops)
            steps.append(self.stepper(*batch, learning_rate=schedule.learning_rate, distil=schedule.asks_teacher))
            schedule.advance()
            schedule.seconds = ranks.agreed(schedule.seconds, self.device)
            if schedule.step % self.num_iterations_per_epoch == 0 or schedule.progress >= 1:
                break
            self._save_if_due()
        self.network.eval()
        held_out = self.batches.for_validation(self.num_val_iterations_per_epoch)
        self.on_validation_epoch_end([validate(self.student, self.stepper.objective, *batch) for batch in held_out])
        self._close_epoch(history.mean_terms(steps), started)

    def _close_epoch(self, terms: dict[str, float], started: float) -> None:
        logged = {"train_losses": sum(terms.values()), "lrs": self.schedule.learning_rate}
        for key, value in (logged | {"epoch_start_timestamps": started, "epoch_end_timestamps": time.time()}).items():
            self.logger.log(key, value, self.current_epoch)
        self.record["terms"].append(terms)
        dice, ema = (self.logger.get_value(key, step=-1) for key in ("dice_per_class_or_region", "ema_fg_dice"))
        line = history.epoch_line(self.current_epoch, terms, dice, self.schedule.progress, self.schedule.seconds_left)
        teaching = f" | teacher's weight {self._lead.weight:.2f}" if self.settings.method else ""
        self.print_to_log_file(line + teaching + " | validation leaked" * self.record["leaked"])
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
            "lead": self._lead.average,
            "seconds": self.schedule.seconds,
            "method_state": self._method.state_dict(),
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
            "dpu": self.record | {"method": self.settings.method, "optimizer": self.settings.optimizer},
        }
        results.write_checkpoint(checkpoint, Path(filename))

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        """Restore the student now; `on_train_start` restores what only training needs."""
        path = Path(filename_or_checkpoint)
        checkpoint = load_checkpoint(path, path)
        arguments, self.record = checkpoint["init_args"], checkpoint["dpu"]
        changes = results.changed_since(arguments["plans"], arguments["dataset_json"], self.setup)
        fixed = {"method": self.settings.method, "optimizer": self.settings.optimizer}
        changes += differences({key: self.record[key] for key in fixed}, fixed, ("was", "is now"))
        if changes:
            raise DPUError(f"The plans have changed since {path} was written. Restore these settings:{changes}")
        if not self.was_initialized:
            self.initialize()
        self.student.load_state_dict(checkpoint["network_weights"])
        self.logger.load_checkpoint(checkpoint["logging"])
        self.current_epoch, self._best_ema = checkpoint["current_epoch"], checkpoint["_best_ema"]
        self.inference_allowed_mirroring_axes = checkpoint["inference_allowed_mirroring_axes"]
        self._resumed = checkpoint

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        """nnU-Net's validation, marked if it leaked."""
        wrapped, self.network = self.network, self.student
        try:
            super().perform_actual_validation(save_probabilities)
        finally:
            self.network = wrapped
        if self.record["leaked"] and self.local_rank == 0:
            summary = Path(self.output_folder, "validation", "summary.json")
            write_json(summary, {"leaked": LEAK_NOTICE, **read_json(summary)})
            self.print_to_log_file(LEAK_NOTICE)

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        self.student.decoder.deep_supervision = enabled
