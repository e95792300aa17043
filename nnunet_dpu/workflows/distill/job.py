"""What the user asked for, opened and checked before any work."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_dpu.distillation.selection import check_teacher
from nnunet_dpu.export.survey import commonest_orientation, training_range
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.scans.grid import direction_of
from nnunet_dpu.trained.dataset import RawDataset, Split
from nnunet_dpu.trained.description import describe
from nnunet_dpu.trained.folds import open_teacher
from nnunet_dpu.trained.location import locate
from nnunet_dpu.trained.model import Setup, TrainedModel, read_setup
from nnunet_dpu.trainers.planner import Plan
from nnunet_dpu.trainers.settings import Settings
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFastMAVKD as Trainer
from nnunet_dpu.workflows.distill.sources import gather


@dataclass(frozen=True, kw_only=True)
class Job:
    """The arguments of `nnunet-dpu distill`. `minutes` is the budget, and `settings` a `dpu` block."""

    teacher: Path
    output: Path
    images: Path | None = None
    dataset: Path | None = None
    minutes: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    device: str | None = None
    work: Path | None = None
    orientation: str | None = None
    tolerance: float | None = None

    @property
    def seconds(self) -> float:
        return math.inf if self.minutes is None else 60 * self.minutes


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """A job's teacher and cases, and the student that they lead to.

    Attributes:
        spec: The teacher's, which turns and resamples every scan.
        assumed: Whether its orientation is only taken to be that of the user's scans.
        setup: The student's: the teacher's own plans, with the job's settings in place of any that it had.
        notes: Caveats for the report.
    """

    teacher: TrainedModel
    digest: str
    spec: ModelSpec
    assumed: bool
    split: Split
    setup: Setup
    settings: Settings
    plan: Plan
    device: torch.device
    notes: list[str]


def open_inputs(job: Job, work: Path, device: torch.device) -> Inputs:
    """Everything that can be wrong with the teacher, the cases or the settings is raised here."""
    if job.orientation is not None:
        direction_of(job.orientation)
    location = locate(job.teacher)
    planned = read_setup(location, location.load(next(iter(location.checkpoints))))
    found = RawDataset.find(planned, job.dataset)
    sources = gather(location, planned, found if job.dataset or not job.images else None, job.images, work)
    teacher = open_teacher(sources.teacher, leaked=sources.leaked)
    setup = with_settings(replace(planned, dataset=sources.dataset_json), job.settings)
    check_teacher(teacher.setup, setup)
    settings, plan = Trainer.plan(setup, device)
    own = found if found and found.is_of(planned) else RawDataset.find(planned)
    known = job.orientation or commonest_orientation(own.cases if own else [])
    spec = describe(teacher, known or commonest_orientation(sources.split.training))
    return Inputs(
        teacher=teacher,
        digest=teacher.digest(),
        spec=replace(spec, trained_on=training_range(spec, Split(), location.read_json("dataset_fingerprint.json"))),
        assumed=not (known or spec.reorients or spec.orientation is None),
        split=sources.split,
        setup=setup,
        settings=settings,
        plan=plan,
        device=device,
        notes=sources.notes,
    )


def with_settings(setup: Setup, settings: dict[str, Any]) -> Setup:
    """Plans of one configuration, with this `dpu` block."""
    configuration = {
        key: value
        for key, value in setup.configuration.configuration.items()
        if key not in ("inherits_from", "next_stage") and not key.startswith("dpu_")
    }
    plans = setup.plans.plans | {"configurations": {setup.configuration_name: configuration | {"dpu": settings}}}
    return replace(setup, plans=PlansManager(plans))
