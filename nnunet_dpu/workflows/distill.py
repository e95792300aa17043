"""`nnunet-dpu distill`: from any nnU-Net model to an exported student and its report."""

import hashlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_dpu.devices import keep_freed_memory, require_device
from nnunet_dpu.distillation.selection import check_teacher
from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.comparison import Contender, compare
from nnunet_dpu.evaluation.report import write_report
from nnunet_dpu.export.description import describe
from nnunet_dpu.export.exporter import check_output, export_model
from nnunet_dpu.export.graph import MAX_PARAMETERS
from nnunet_dpu.export.samples import MAX_CHECKED, Samples, find_samples, raw_dataset
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.trained.location import locate
from nnunet_dpu.trained.model import Setup, TrainedModel, read_setup
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFastMAVKD
from nnunet_dpu.workflows.baseline import RECORD, run_baseline
from nnunet_dpu.workflows.environment import variables
from nnunet_dpu.workflows.material import Material, gather
from nnunet_dpu.workflows.preprocessing import Store
from nnunet_dpu.workflows.pseudo_labels import Labeller
from nnunet_dpu.workflows.training import train

# Shares of the budget: at most, for the teacher's labelling and its side of the report; at least, for training.
LABELLING_SHARE, BASELINE_SHARE, TRAINING_SHARE = 0.5, 0.1, 0.15
BASELINE_SECONDS = 600
logger = logging.getLogger(__name__)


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


def run_job(job: Job, started: float | None = None) -> tuple[dict[str, Any], Path]:
    """Do or resume `job`, and return the report's facts and page. The budget counts from the monotonic `started`."""
    budget = math.inf if job.minutes is None else 60 * job.minutes
    deadline = (time.monotonic() if started is None else started) + budget
    check_output(job.output)
    work = (job.work or job.output.with_suffix(".work")).absolute()
    device = torch.device(job.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    require_device(device, "--device cpu")
    location = locate(job.teacher)
    planned = read_setup(location, location.load(next(iter(location.checkpoints))))
    own_dataset = raw_dataset(planned, job.dataset)
    dataset = own_dataset if job.dataset or not job.images else None
    material = gather(location, planned, dataset, job.images)
    teacher = TrainedModel.load(material.teacher).marked(material.leaked)
    setup = _student_setup(planned, material, job.settings)
    check_teacher(teacher.setup, setup)
    nnUNetTrainerDPUFastMAVKD.plan(setup)  # Bad settings fail now, not after the preprocessing.
    spec = describe(
        teacher, find_samples(teacher, own_dataset).orientation() or Samples(material.training).orientation()
    )
    _claim(work, job, teacher, material)
    logger.info(
        "Distilling on %s from %d cases, with %d held out.", device, len(material.training), len(material.validation)
    )

    if not (work / "schedule.json").exists():
        _preprocess(
            Store(work / "preprocessed", setup), material, dataset, partial(Labeller, teacher, spec, device), budget
        )
        export_started = time.monotonic()
        export_model(
            _exportable(teacher),
            work / "teacher.onnx",
            Samples(),
            precision="fp32",
            orientation=spec.orientation,
        )
        # A student is traced for any size and then quantised, which takes about three of the teacher's exports.
        deadline -= min(3 * (time.monotonic() - export_started) + 5, budget / 4)
    baseline, judged = run_baseline(
        work / "teacher.onnx",
        spec,
        material.validation,
        work / "teacher",
        min(BASELINE_SHARE * budget, BASELINE_SECONDS),
    )
    if not (work / "schedule.json").exists():
        left = max(deadline - time.monotonic(), TRAINING_SHARE * budget)
        write_json(work / "schedule.json", {} if job.minutes is None else {"minutes": left / 60})
    student = _train(
        _student_setup(planned, material, job.settings | read_json(work / "schedule.json")), teacher, device, work
    )

    references = material.labels or baseline.run(judged, work).masks
    held_out = [(case, references[case.name]) for case in material.validation if case.name in references]
    _export(student, job.output, Samples(material.training, held_out[:MAX_CHECKED]), spec)
    labels = {case.name: references[case.name] for case in judged} if material.labels else None
    folds, notes = len(_exportable(teacher).networks), list(material.notes)
    if folds < len(teacher.networks):
        notes.append(f"The teacher is shown with {folds} of its folds, since more do not fit into one ONNX file.")
    comparison = compare([baseline, Contender("Student", job.output)], judged, labels, work / "comparison", notes=notes)
    page = job.output.with_suffix(".report.html")
    write_report(comparison, page)
    return comparison.facts, page


def _student_setup(teacher: Setup, material: Material, settings: dict[str, Any]) -> Setup:
    """The teacher's own plans, with this job's settings in place of any that it had."""
    configuration = {
        key: value
        for key, value in teacher.configuration.configuration.items()
        if key not in ("inherits_from", "next_stage")
    }
    plans = teacher.plans.plans | {"configurations": {teacher.configuration_name: configuration | {"dpu": settings}}}
    return Setup(PlansManager(plans), teacher.configuration_name, material.dataset_json)


def _claim(work: Path, job: Job, teacher: TrainedModel, material: Material) -> None:
    """Resume only the same job, and replace only an output that this job wrote."""
    cases = [*material.training, *material.validation]
    files = [file for case in cases for file in case.files] + list(material.labels.values())
    listing = repr([[case.name for case in material.validation], [(file.name, file.stat().st_size) for file in files]])
    identity = {
        "teacher": teacher.digest(),
        "cases": hashlib.sha256(listing.encode()).hexdigest(),
        "budget": job.minutes,
        "settings": job.settings,
        "output": job.output.name,
    }
    before = read_json(work / "job.json") if (work / "job.json").exists() else {}
    # Until training starts, all but the teacher may change: what was preprocessed still holds.
    trained = (work / "schedule.json").exists()
    if changed := [key for key in before if identity[key] != before[key] and (trained or key == "teacher")]:
        raise DPUError(f"{work} holds a run with other {' and '.join(changed)}. Choose another output, or delete it.")
    if job.output.exists() and not trained:
        raise DPUError(f"{job.output} exists already. Choose another output, or delete it.")
    if identity != before:
        (work / "teacher").mkdir(parents=True, exist_ok=True)
        (work / "teacher" / RECORD).unlink(missing_ok=True)
        write_json(work / "job.json", identity)


def _exportable(teacher: TrainedModel) -> TrainedModel:
    """As many of its folds as fit into one ONNX file."""
    size = sum(parameter.numel() for parameter in next(iter(teacher.networks.values())).parameters())
    return replace(
        teacher, networks=dict(list(teacher.networks.items())[: max(MAX_PARAMETERS // size, 1)]), leaked=False
    )


def _preprocess(
    store: Store, material: Material, dataset: Path | None, labeller: Callable[[], Labeller], budget: float
) -> None:
    keep_freed_memory()
    # Evenly mixed, so that both parts keep their shares if the budget cuts the labelling short.
    places = [
        (index / len(part), case)
        for part in (material.validation, material.training)
        for index, case in enumerate(part)
    ]
    cases = [case for _, case in sorted(places, key=lambda place: place[0])]
    if dataset is not None:
        store.add_labelled([case for case in cases if case.name in material.labels], material.labels, dataset)
    if unlabelled := [case for case in cases if case.name not in material.labels]:
        store.add_unlabelled(unlabelled, labeller(), LABELLING_SHARE * budget)
    store.write_split(material.training, material.validation)


def _train(setup: Setup, teacher: TrainedModel, device: torch.device, work: Path) -> TrainedModel:
    with variables(nnUNet_preprocessed=work / "preprocessed", nnUNet_results=work / "results"):
        trainer = nnUNetTrainerDPUFastMAVKD(setup.plans.plans, setup.configuration_name, 0, setup.dataset, device)
        return train(trainer, teacher)


def _export(student: TrainedModel, output: Path, samples: Samples, teacher: ModelSpec) -> None:
    about = export_model(student, output, samples, orientation=teacher.orientation).about
    logger.info("Wrote %s in %s: %s.", output, about["precision"], about["precision_reason"])
