"""The stages, in a straight line. Each finds what an earlier run made of the same inputs, and does only the rest."""

import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from nnunet_dpu.devices import require_device, tune
from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.report import write_report
from nnunet_dpu.evaluation.verdicts import MIN_CASES
from nnunet_dpu.export.exporter import check_output, export_model
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.trained.dataset import Split
from nnunet_dpu.trained.model import TrainedModel
from nnunet_dpu.trainers import ranks
from nnunet_dpu.trainers.teaching import answers_of, is_live, teacher_seconds
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFastMAVKD as Trainer
from nnunet_dpu.workflows.distill import judging
from nnunet_dpu.workflows.distill.answering import Answering
from nnunet_dpu.workflows.distill.estimates import measure_budget
from nnunet_dpu.workflows.distill.folder import WorkFolder, key, logger
from nnunet_dpu.workflows.distill.job import Inputs, Job, open_inputs
from nnunet_dpu.workflows.distill.orientation import check_orientation
from nnunet_dpu.workflows.distill.preprocessing import PreprocessedCases
from nnunet_dpu.workflows.distill.rounds import Round, Rounds
from nnunet_dpu.workflows.distill.sources import SCANS_FOR_A_VERDICT
from nnunet_dpu.workflows.environment import naming_a_full_disk


def run_job(job: Job, started: float | None = None) -> tuple[dict[str, Any], Path]:
    """Do or resume `job`, and return the report's facts and page. The budget counts from the monotonic `started`.

    Under torchrun, all ranks but the first return no facts.
    """
    started = time.monotonic() if started is None else started
    check_output(job.output)
    work, page = (
        WorkFolder((job.work or job.output.with_suffix(".work")).absolute()),
        job.output.with_suffix(".report.html"),
    )
    work.refuse_replacing(job.output, page, page.with_suffix(".json"))
    with _device(job) as device, naming_a_full_disk(work.path, job.output):
        inputs = open_inputs(job, work.path, device)
        with work.locked():
            stored = PreprocessedCases(work.path / "cases", inputs.setup, inputs.spec)
            answering = Answering(inputs, stored, answers_of(inputs.digest, work.path))
            identity = (
                inputs.digest,
                inputs.split.digest(),
                inputs.spec.orientation,
                inputs.setup.configuration.configuration,
            )
            rounds = Rounds(work.path / "students" / key(*identity, inputs.setup.describe()))
            if ranks.agreed(rounds.covers(job.minutes)):
                logger.info("An earlier run had this budget or a larger one, and its training is kept.")
                _restock(inputs, answering, rounds.all()[-1])
            else:
                rounds.begin(_prepare_round(job, inputs, answering, started))
            student, steps = rounds.train(inputs, job.settings, answering, work.log)
            if ranks.index() > 0:
                return {}, page
            with tempfile.TemporaryDirectory(dir=work.path) as scratch:
                made = [Path(scratch, name) for name in ("model.onnx", "report.html", "report.json")]
                facts = _export_and_judge(job, inputs, answering, student, rounds.all()[-1], steps, made)
                work.publish(dict(zip(made, [job.output, page, page.with_suffix(".json")])))
            logger.info("Wrote %s, %.0f s after the start.", job.output, time.monotonic() - started)
            return facts, page


@contextmanager
def _device(job: Job) -> Iterator[torch.device]:
    """This process's device, and under torchrun its group."""
    device = torch.device(job.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    require_device(device, "--device cpu")
    tune(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
        yield device
        return
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        torch.distributed.destroy_process_group()


def _prepare_round(job: Job, inputs: Inputs, answering: Answering, started: float) -> Round:
    """Measure, check the orientation, preprocess, and have the teacher answer."""
    split, settings = inputs.split, inputs.settings
    logger.info(
        "Distilling on %s from %d cases, with %d held out.", inputs.device, len(split.training), len(split.validation)
    )
    if len(split.validation) < MIN_CASES:
        logger.warning(
            "A pass needs %d held-out cases, for which --images must hold %d.", MIN_CASES, SCANS_FOR_A_VERDICT
        )
    budget = measure_budget(inputs, answering, job.seconds, started)
    logger.info("The teacher takes about %.2g s a scan.", budget.teacher_case)
    budget.require_enough()
    if inputs.assumed and not budget.answered:
        check_orientation(answering.passes.examiner(), inputs.spec, split.training)

    judged = list(split.validation[: budget.judged])
    labelled = [case for case in (*judged, *split.training) if case.name in split.labels]
    answering.stored.add_labelled(ranks.share(labelled), split.labels)
    ranks.wait()
    # Scans without labels come first, since they are of no use without an answer.
    asked = judged + [case for case in split.training if case.name not in split.labels]
    if settings.method is not None and not is_live(settings, Trainer.methods):
        asked += [case for case in split.training if case.name in split.labels]
    essential, seconds = asked[: budget.essential], budget.teacher
    if job.minutes is None:
        essential, seconds = asked, teacher_seconds(settings, inputs.plan, inputs.device)
    answering.answer(ranks.share(asked), seconds, essential=len(ranks.share(essential)))
    answering.label(ranks.share(asked))
    ranks.wait()

    usable = [case for case in split.training if case.name in split.labels or answering.is_answered(case)]
    if len(usable) < len(split.training):
        logger.warning(
            "The budget let the teacher answer %d of %d scans. A larger one goes on.", len(usable), len(split.training)
        )
    if not all(any(map(answering.frames, side)) for side in (usable, judged)):
        raise DPUError("No scan is left for training or for validation: all are blank.")
    seconds = budget.for_training(time.monotonic() - started)
    return Round(
        budget=job.minutes,
        minutes=None if job.minutes is None else seconds / 60,
        training=[case.name for case in usable],
        judged=[case.name for case in judged],
    )


def _restock(inputs: Inputs, answering: Answering, settled: Round) -> None:
    """Store again whichever of a round's cases a run with other inputs has replaced since."""
    names, labels = {*settled.judged, *settled.training}, inputs.split.labels
    cases = ranks.share([case for case in (*inputs.split.validation, *inputs.split.training) if case.name in names])
    answering.stored.add_labelled([case for case in cases if case.name in labels], labels)
    needed = [case for case in cases if case.name in settled.judged or case.name not in labels]
    answering.answer(needed, 0, essential=len(needed))
    answering.label(needed)
    ranks.wait()


def _export_and_judge(
    job: Job, inputs: Inputs, answering: Answering, student: TrainedModel, settled: Round, steps: int, made: list[Path]
) -> dict[str, Any]:
    model, page, _ = made
    learnt, judged = (
        [case for case in side if case.name in names]
        for side, names in [(inputs.split.training, set(settled.training)), (inputs.split.validation, settled.judged)]
    )
    teacher = answering.masks(judged, model.parent / "teacher")
    logger.info("Exporting the student.")
    split = _for_export(inputs, answering, learnt, judged, teacher.masks, model.parent / "teacher")
    spec = export_model(student, model, split, orientation=inputs.spec.orientation)
    logger.info("It is exported in %s: %s.", spec.about["precision"], spec.about["precision_reason"])
    notes = ["The student's islands are removed, which was decided on these cases. The teacher's are kept."]
    comparison = judging.judge(
        inputs, answering, teacher, model, judged, tolerance=job.tolerance, notes=notes * bool(spec.keep_largest)
    )
    if comparison.facts["models"][1]["verdict"] == "fail":
        unused = len(inputs.split.training) - len(learnt)
        comparison.facts["notes"].insert(0, judging.after_a_fail(comparison, answering, model, learnt, steps, unused))
    write_report(comparison, page)
    return comparison.facts


def _for_export(
    inputs: Inputs,
    answering: Answering,
    learnt: list[Case],
    judged: list[Case],
    masks: Mapping[str, Path],
    folder: Path,
) -> Split:
    """Without labels the teacher's masks stand in, and learnt scans make up the number on which export decides."""
    if inputs.split.labels:
        return Split(learnt, judged, inputs.split.labels)
    lent = learnt[:-1][: max(MIN_CASES - len(judged), 0)]
    return Split(learnt[len(lent) :], judged + lent, {**masks, **answering.masks(lent, folder).masks})
