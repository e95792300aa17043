"""The final validation of a student with many classes. nnU-Net's own holds every class for every voxel of a scan."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset

from nnunet_dpu.distillation.answers import restore_answer
from nnunet_dpu.distillation.passes import Passes
from nnunet_dpu.runtime.resampling import Resize
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.trained.model import TrainedModel
from nnunet_dpu.trainers import ranks


def validate_cases(
    student: TrainedModel,
    spec: ModelSpec,
    device: torch.device,
    cases: nnUNetBaseDataset,
    folder: Path,
    *,
    mixed_precision: bool,
    report: Callable[[str], None],
) -> float | None:
    """Write the masks and `summary.json` as nnU-Net would. The first rank returns the mean Dice."""
    setup, passes = student.setup, Passes(teacher=student, device=device, mixed_precision=mixed_precision)
    examiner, writer = passes.examiner(), setup.plans.image_reader_writer_class()
    ending, names = setup.dataset["file_ending"], ranks.share(list(cases.identifiers))
    folder.mkdir(exist_ok=True)
    for index, name in enumerate(names, 1):
        image, _, _, facts = cases.load_case(name)
        line = f"Validating case {index} of {len(names)}"
        answer = examiner.answer(image[:], tick=partial(report, line))
        for _, flips in passes.order[1:]:
            answer = examiner.answer(image[:], answer, flips, partial(report, line))
        mask = np.zeros(facts["shape_before_cropping"], np.min_scalar_type(max(spec.head_labels)))
        inside = mask[*(slice(*ends) for ends in facts["bbox_used_for_cropping"])]
        native = [facts["spacing"][axis] for axis in spec.transpose]
        spacings = [native[0], *spec.spacing][-3:], native
        restore_answer(answer, Resize((image.shape[1:], inside.shape), spacings, **spec.logit_resampling), spec, inside)
        writer.write_seg(mask.transpose(setup.plans.transpose_backward), str(folder / f"{name}{ending}"), facts)
    ranks.wait()
    if ranks.index() > 0:
        return None
    labels, references = setup.labels, Path(cases.source_folder).with_name("gt_segmentations")
    scored = labels.foreground_regions if labels.has_regions else labels.foreground_labels
    summary = compute_metrics_on_folder(
        str(references), str(folder), str(folder / "summary.json"), writer, ending, scored, labels.ignore_label, 2
    )
    return float(summary["foreground_mean"]["Dice"])
