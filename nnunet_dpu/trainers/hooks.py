"""A student as nnU-Net sees it: planned, built, restored and validated. `startup.py` prepares its training."""

import os
import time
from copy import deepcopy
from pathlib import Path
from typing import Any, ClassVar

import torch
from nnunetv2.paths import nnUNet_results
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_dpu.architectures.dpunet import DPUNet
from nnunet_dpu.devices import require_device
from nnunet_dpu.distillation.answers import Answers
from nnunet_dpu.distillation.methods import METHODS, Method
from nnunet_dpu.errors import DPUError, differences
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.losses.sampling import DENSE_HEADS
from nnunet_dpu.trained.checkpoint import FORMAT_VERSION, load_checkpoint
from nnunet_dpu.trained.description import describe
from nnunet_dpu.trained.model import Setup, TrainedModel, build_student
from nnunet_dpu.trainers import results, subclassing
from nnunet_dpu.trainers.planner import Plan, plan_student
from nnunet_dpu.trainers.settings import REMOVED, Settings, check_against_plans, read_settings, require_known
from nnunet_dpu.trainers.teaching import is_live
from nnunet_dpu.trainers.validation import validate_cases

QUIET_SECONDS = 20
"""After so long without a line in the log, the next step, window or validation batch adds one."""
CPU, CUDA = torch.device("cpu"), torch.device("cuda")
LEAK_NOTICE = "LEAKED: the teacher trained on this fold's validation cases, so validation Dice is too optimistic."


class StudentHooks(nnUNetTrainer):
    """All that prediction and `--val` need, which includes no teacher.

    Attributes:
        defaults: The settings that make a named trainer. The plans' `dpu` block overrides them.
        methods: The distillation methods that `method` can name.
        teacher: Set it before training to bypass the search for one.
        answers: Set it to keep that teacher's answers elsewhere than in the dataset's results folder.
    """

    defaults: ClassVar[dict[str, Any]] = {}
    methods: ClassVar[dict[str, type[Method]]] = METHODS

    def __init__(
        self, plans: dict, configuration: str, fold: int | str, dataset_json: dict, device: torch.device = CUDA
    ) -> None:
        require_device(device, "-device cpu")
        subclassing.refuse_idle_overrides(type(self))
        plans = {"continue_training": False, **deepcopy(plans)}
        planned = Setup(PlansManager(plans), configuration, dataset_json)
        name = f"{type(self).__name__}__{planned.plans.plans_name}__{configuration}"
        stored = None
        if nnUNet_results.is_set():
            stored = results.stored_plan(Path(nnUNet_results, planned.plans.dataset_name, name), planned)
        if stored:
            for key in REMOVED.keys() & stored.get("dpu", {}):  # The stored plan holds what they led to.
                planned.configuration.configuration.get("dpu", {}).pop(key, None)
        self.settings, plan = self.plan(planned, device)
        plan = Plan.from_entries(stored, self.settings) if stored else plan
        shrunk = plan.patch != list(planned.configuration.patch_size)
        # The predictor rebuilds the network from the results' plans, whatever later releases take as defaults.
        plans["configurations"][configuration] |= plan.entries() | {
            "dpu_planned_patch": planned.configuration.patch_size,
            # A patch that is cut down lacks most classes, and Dice says nothing against a class that is absent.
            "batch_dice": (stored or {}).get("batch_dice", planned.configuration.batch_dice or shrunk),
        }
        self.student_plan = plan
        super().__init__(plans, configuration, fold, dataset_json, device)
        if device.type == "cpu":  # nnU-Net takes DDP to mean CUDA.
            self.device = device
        self.setup = Setup(self.plans_manager, configuration, dataset_json)
        subclassing.publish(self, self.settings)
        self.record: dict[str, Any] = {"version": FORMAT_VERSION, "teacher": None, "leaked": False, "terms": []}
        self.teacher: TrainedModel | None = None
        self.answers: Answers | None = None
        self._best_ema: float | None = None
        self._resumed: dict[str, Any] | None = None

    @classmethod
    def plan(cls, setup: Setup, device: torch.device = CPU) -> tuple[Settings, Plan]:
        """The checked settings and the student that this trainer makes of some plans."""
        setup.refuse_cascade()
        settings = read_settings(setup.configuration.configuration.get("dpu", {}), cls.defaults)
        check_against_plans(settings, setup)
        if settings.method is not None:
            require_known(settings.method, cls.methods, "method")
        return settings, plan_student(settings, setup, device, live=is_live(settings, cls.methods))

    @staticmethod
    def build_network_architecture(
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        """Build the student that a results folder's plans describe."""
        return build_student(configuration_manager, num_input_channels, num_output_channels, enable_deep_supervision)

    def initialize(self) -> None:
        """Build the student alone, so that `--val` needs no teacher."""
        self._set_batch_size_and_oversample()
        self.dataset_class = infer_dataset_class(self.preprocessed_dataset_folder)
        self.num_input_channels = len(self.setup.channels)
        torch.manual_seed(self.settings.seed)
        self.student: Any = self.build_network_architecture(
            self.plans_manager, self.configuration_manager, self.num_input_channels, len(self.setup.heads)
        ).to(self.device)
        if isinstance(self.student, DPUNet):
            self.student.decoder.expect_background(len(self.setup.heads), regions=self.label_manager.has_regions)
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
        """nnU-Net's validation, marked if it leaked. With many classes, its masks are made in bounded memory."""
        if save_probabilities or not self._validate_many_classes():
            wrapped, self.network = self.network, self.student
            try:
                super().perform_actual_validation(save_probabilities)
            finally:
                self.network = wrapped
        if self.record["leaked"] and self.local_rank == 0:
            summary = Path(self.output_folder, "validation", "summary.json")
            write_json(summary, {"leaked": LEAK_NOTICE, **read_json(summary)})
            self.print_to_log_file(LEAK_NOTICE)

    def _validate_many_classes(self) -> bool:
        """Returns False if that is nnU-Net's job: with few classes, a next stage, or a resampler that only it has."""
        if len(self.setup.heads) <= DENSE_HEADS or self.configuration_manager.next_stage_names:
            return False
        axes = tuple(self.inference_allowed_mirroring_axes or ())
        student = TrainedModel(self.setup, {str(self.fold): self.student}, type(self).__name__, axes, leaked=False)
        try:
            spec = describe(student, None)
        except DPUError:
            return False
        cases, folder = self.get_tr_and_val_datasets()[1], Path(self.output_folder, "validation")
        mixed = self.settings.mixed_precision
        dice = validate_cases(student, spec, self.device, cases, folder, mixed_precision=mixed, report=self._tick)
        self.print_to_log_file("Mean Validation Dice: ", dice)
        return True

    def print_to_log_file(self, *args: Any, **options: Any) -> None:
        self._logged_at = time.monotonic()
        super().print_to_log_file(*args, **options)

    @property
    def _is_quiet(self) -> bool:
        return time.monotonic() - self._logged_at > QUIET_SECONDS

    def _tick(self, line: str) -> None:
        if self._is_quiet:
            self.print_to_log_file(line)

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        self.student.decoder.deep_supervision = enabled
