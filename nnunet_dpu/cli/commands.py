"""The commands that make models and datasets. Each imports what it needs, so that `predict` starts without torch."""

import time
from argparse import Namespace

from nnunet_dpu.cli import printing, scoring
from nnunet_dpu.files import read_json


def demo(options: Namespace) -> None:
    """Do the whole job on a generated cardiac phantom."""
    from nnunet_dpu.workflows.demo import run_demo

    scoring.print_comparison(*run_demo(options.folder))


def distill(options: Namespace) -> int:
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
        orientation=options.orientation,
        tolerance=options.tolerance,
    )
    facts, page = run_job(job, started)
    if not facts:  # Not the first of torchrun's ranks.
        return 0
    scoring.print_comparison(facts, page)
    return 3 if options.check and not facts["passed"] else 0


def export(options: Namespace) -> None:
    """Write any trained nnU-Net v2 model as one ONNX file."""
    from nnunet_dpu.export.exporter import export_model
    from nnunet_dpu.export.postprocessing import own_postprocessing
    from nnunet_dpu.trained.dataset import own_split
    from nnunet_dpu.trained.location import locate
    from nnunet_dpu.trained.model import TrainedModel

    location = locate(options.model)
    location = location.only(options.folds) if options.folds else location.usual_folds()
    model = TrainedModel.load(location)
    spec = export_model(
        model,
        options.output,
        own_split(model, options.dataset),
        precision=options.precision,
        orientation=options.orientation,
        fingerprint=location.read_json("dataset_fingerprint.json"),
        keep_largest=own_postprocessing(location),
    )
    printing.model(spec, options.output)


def info(options: Namespace) -> None:
    """Describe an exported model."""
    from nnunet_dpu.runtime import Segmenter

    segmenter = Segmenter(options.model)
    spec = segmenter.spec
    if options.itk_snap:
        segmenter.write_itk_snap_labels(options.itk_snap)
    if options.json:
        print(spec.to_json())
    else:
        printing.model(spec, options.model)


def convert(options: Namespace) -> None:
    """Turn the ACDC or Synapse download into an nnU-Net dataset, split by patient."""
    from nnunet_dpu.datasets.challenges import convert_acdc, convert_synapse

    {"acdc": convert_acdc, "synapse": convert_synapse}[options.challenge](options.download, options.output)
    print(f"Wrote {options.output}. nnUNetv2_plan_and_preprocess takes its split from there.")
