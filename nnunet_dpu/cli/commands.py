"""One function a command. Each imports what it needs, so that `predict` starts fast and works without torch."""

import os
import sys
import time
from argparse import Namespace
from collections import Counter
from pathlib import Path

from nnunet_dpu.cli import printing
from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import read_json


def demo(options: Namespace) -> None:
    """Do the whole job on a generated cardiac phantom."""
    from nnunet_dpu.workflows.demo import run_demo

    printing.comparison(*run_demo(options.folder))


def distill(options: Namespace) -> None:
    """Turn an nnU-Net model into a small exported student, with or without labels. Run again, it resumes."""
    started = time.monotonic()
    from nnunet_dpu.workflows.distill import Job, run_job

    job = Job(
        teacher=options.teacher,
        output=options.output,
        images=options.images,
        dataset=options.dataset,
        minutes=options.budget,
        settings=read_json(options.settings) if options.settings else {},
        device=options.device,
        work=options.work,
    )
    printing.comparison(*run_job(job, started))


def export(options: Namespace) -> None:
    """Write any trained nnU-Net v2 model as one ONNX file."""
    from nnunet_dpu.export.exporter import export_model
    from nnunet_dpu.export.samples import find_samples, raw_dataset
    from nnunet_dpu.trained.location import locate
    from nnunet_dpu.trained.model import TrainedModel

    location = locate(options.model)
    model = TrainedModel.load(location.only(options.folds) if options.folds else location.usual_folds())
    samples = find_samples(model, raw_dataset(model.setup, options.dataset))
    spec = export_model(model, options.output, samples, precision=options.precision, orientation=options.orientation)
    printing.model(spec, options.output)


def predict(options: Namespace) -> int:
    """Segment scans with an exported model."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Our own threads fill the cores. Read when numpy loads.
    from nnunet_dpu.runtime import Segmenter, batch
    from nnunet_dpu.runtime.cases import find_cases
    from nnunet_dpu.runtime.formats import hidden

    if not 0 <= options.part_id < options.num_parts:
        raise DPUError(
            f"-part_id is {options.part_id}. Expected 0 or more, and below -num_parts ({options.num_parts})."
        )
    segmenter = Segmenter(
        options.model,
        device=options.device,
        threads=options.threads,
        mirror=options.mirror,
        sliding_window=options.sliding_window,
    )
    with hidden("requests"):
        cases = find_cases(options.input, len(segmenter.spec.channels))
    batch.refuse_replacing(cases, options.output)
    if options.output.resolve() == options.input.resolve():
        raise DPUError("The next run would take the masks for scans. Choose an output folder other than the input.")
    cases = cases[options.part_id :: options.num_parts]
    if options.skip_finished:
        cases = [
            case for case in cases if not batch.is_finished(case, options.output, probabilities=options.probabilities)
        ]
    failed, seconds = 0, Counter[str]()
    outcomes = batch.segment_cases(segmenter, cases, options.output, probabilities=options.probabilities)
    with hidden("pydicom"):
        for outcome in printing.progress(outcomes, len(cases)):
            seconds.update(outcome.seconds)
            if outcome.error:
                failed += 1
                print(f"\rFailed: {outcome.error}", file=sys.stderr)
    print(f"Wrote {len(cases) - failed} of {len(cases)} masks to {options.output}.")
    if options.timing:
        printing.table(
            [["Stage", "Seconds, over all threads"], *([stage, f"{spent:.3f}"] for stage, spent in seconds.items())]
        )
    return int(failed > 0)


def info(options: Namespace) -> None:
    """Describe an exported model."""
    from nnunet_dpu.runtime import Segmenter

    spec = Segmenter(options.model).spec
    if options.json:
        print(spec.to_json())
    else:
        printing.model(spec, options.model)


def evaluate(options: Namespace) -> None:
    """Score predictions against reference labels."""
    from nnunet_dpu.evaluation import folders
    from nnunet_dpu.runtime.formats import hidden

    with hidden("pydicom"):
        summary = folders.evaluate(
            options.reference,
            options.predictions,
            options.output,
            dataset_json=options.dataset_json,
            tolerance=options.nsd_tolerance,
        )
    printing.summary(summary)


def report(options: Namespace) -> int:
    """Compare models on the same scans, on one page."""
    from nnunet_dpu.workflows.report import report_on

    models: list[Path] = [options.baseline, *options.others]
    facts = report_on(
        models, options.input, options.labels, options.output, names=options.names, tolerance=options.tolerance
    )
    printing.comparison(facts, options.output)
    return 3 if options.check and not facts["passed"] else 0


def convert(options: Namespace) -> None:
    """Turn the ACDC or Synapse download into an nnU-Net dataset, split by patient."""
    from nnunet_dpu.datasets.challenges import convert_acdc, convert_synapse

    {"acdc": convert_acdc, "synapse": convert_synapse}[options.challenge](options.download, options.output)
    print(f"Wrote {options.output}. nnUNetv2_plan_and_preprocess takes its split from there.")
