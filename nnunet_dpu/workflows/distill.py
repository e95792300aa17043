"""`nnunet-dpu distill`: from any nnU-Net model to an exported student and its report."""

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
from nnunet_dpu.export.survey import commonest_orientation, training_range
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.trained.dataset import RawDataset, Split
from nnunet_dpu.trained.location import locate
from nnunet_dpu.trained.model import Setup, TrainedModel, read_setup
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFastMAVKD
from nnunet_dpu.workflows.baseline import RECORD, run_baseline
from nnunet_dpu.workflows.environment import naming_a_full_disk, variables
from nnunet_dpu.workflows.preprocessing import PreprocessedCases
from nnunet_dpu.workflows.pseudo_labels import Labeller
from nnunet_dpu.workflows.sources import Sources, gather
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
    with naming_a_full_disk(work, job.output):
        return _run(job, work, budget, deadline)


def _run(job: Job, work: Path, budget: float, deadline: float) -> tuple[dict[str, Any], Path]:
    device = torch.device(job.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    require_device(device, "--device cpu")
    location = locate(job.teacher)
    planned = read_setup(location, location.load(next(iter(location.checkpoints))))
    own_dataset = RawDataset.find(planned, job.dataset)
    dataset = own_dataset if job.dataset or not job.images else None
    sources = gather(location, planned, dataset, job.images, work)
    split, teacher = sources.split, TrainedModel.load(sources.teacher).marked(sources.leaked)
    setup = _student_setup(planned, sources, job.settings)
    check_teacher(teacher.setup, setup)
    settings = nnUNetTrainerDPUFastMAVKD.plan(setup)[0]  # Bad settings fail now, not after the preprocessing.
    orientation = commonest_orientation(own_dataset.cases if own_dataset else [])
    spec = describe(teacher, orientation or commonest_orientation(split.training))
    fingerprint = location.read_json("dataset_fingerprint.json")
    spec = replace(spec, trained_on=training_range(spec, Split(), fingerprint))
    _claim(work, job, teacher, split)
    logger.info("Distilling on %s from %d cases, with %d held out.", device, len(split.training), len(split.validation))

    preprocessed = PreprocessedCases(work / "preprocessed", setup)
    if not (work / "schedule.json").exists():
        labeller = partial(Labeller, teacher, spec, device, mixed_precision=settings.mixed_precision)
        _preprocess(preprocessed, split, dataset, labeller, budget)
        export_started = time.monotonic()
        export_model(
            _exportable(teacher),
            work / "teacher.onnx",
            precision="fp32",
            orientation=spec.orientation,
            fingerprint=fingerprint,
        )
        # A student is traced for any size and then quantised, which takes about three of the teacher's exports.
        deadline -= min(3 * (time.monotonic() - export_started) + 5, budget / 4)
    baseline, judged = run_baseline(
        work / "teacher.onnx",
        spec,
        split.validation,
        work / "teacher",
        min(BASELINE_SHARE * budget, BASELINE_SECONDS),
    )
    if not (work / "schedule.json").exists():
        left = max(deadline - time.monotonic(), TRAINING_SHARE * budget)
        write_json(work / "schedule.json", {} if job.minutes is None else {"minutes": left / 60})
    student = _train(
        _student_setup(planned, sources, job.settings | read_json(work / "schedule.json")), teacher, device, work
    )

    references = split.labels or baseline.run(judged, work).masks
    learnt = [case for case in split.training if preprocessed.stored(case, split.labels.get(case.name))]
    exported = _export(student, job.output, Split(learnt, split.validation, references), spec)
    labels = {case.name: references[case.name] for case in judged} if split.labels else None
    folds, notes = len(_exportable(teacher).networks), list(sources.notes)
    if exported.keep_largest:
        notes.append("The student's islands are removed, which was decided on these cases. The teacher's are kept.")
    if folds < len(teacher.networks):
        notes.append(f"The teacher is shown with {folds} of its folds, since more do not fit into one ONNX file.")
    comparison = compare([baseline, Contender("Student", job.output)], judged, labels, work / "comparison", notes=notes)
    page = job.output.with_suffix(".report.html")
    write_report(comparison, page)
    return comparison.facts, page


def _student_setup(teacher: Setup, sources: Sources, settings: dict[str, Any]) -> Setup:
    """The teacher's own plans, with this job's settings in place of any that it had."""
    configuration = {
        key: value
        for key, value in teacher.configuration.configuration.items()
        if key not in ("inherits_from", "next_stage")
    }
    plans = teacher.plans.plans | {"configurations": {teacher.configuration_name: configuration | {"dpu": settings}}}
    return Setup(PlansManager(plans), teacher.configuration_name, sources.dataset_json)


def _claim(work: Path, job: Job, teacher: TrainedModel, split: Split) -> None:
    """Resume only the same job, and replace only an output that this job wrote."""
    identity = {
        "teacher": teacher.digest(),
        "cases": split.digest(),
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
    store: PreprocessedCases, split: Split, dataset: RawDataset | None, labeller: Callable[[], Labeller], budget: float
) -> None:
    keep_freed_memory()
    # Evenly mixed, so that both parts keep their shares if the budget cuts the labelling short.
    places = [
        (index / len(part), case) for part in (split.validation, split.training) for index, case in enumerate(part)
    ]
    cases = [case for _, case in sorted(places, key=lambda place: place[0])]
    if dataset is not None:
        store.add_labelled([case for case in cases if case.name in split.labels], split.labels, dataset.folder)
    if unlabelled := [case for case in cases if case.name not in split.labels]:
        store.add_unlabelled(unlabelled, labeller(), LABELLING_SHARE * budget)
    store.write_split(split)


def _train(setup: Setup, teacher: TrainedModel, device: torch.device, work: Path) -> TrainedModel:
    with variables(nnUNet_preprocessed=work / "preprocessed", nnUNet_results=work / "results"):
        trainer = nnUNetTrainerDPUFastMAVKD(setup.plans.plans, setup.configuration_name, 0, setup.dataset, device)
        return train(trainer, teacher)


def _export(student: TrainedModel, output: Path, split: Split, teacher: ModelSpec) -> ModelSpec:
    spec = export_model(student, output, split, orientation=teacher.orientation)
    logger.info("Wrote %s in %s: %s.", output, spec.about["precision"], spec.about["precision_reason"])
    return spec
