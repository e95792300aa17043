"""What `distill` learns from and is judged on, and which of the teacher's folds may teach."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.verdicts import MIN_CASES
from nnunet_dpu.runtime.cases import Case, find_cases
from nnunet_dpu.trained.dataset import RawDataset, Split, case_digest, takes_pictures, teaching_folds
from nnunet_dpu.trained.location import Location
from nnunet_dpu.trained.model import Setup

MAX_UNLABELLED_HELD_OUT = 20
SCANS_FOR_A_VERDICT = 3 * MIN_CASES
"""With fewer, holding out enough for a verdict would cost the student too much of its data."""


@dataclass(frozen=True)
class Sources:
    """The cases and the teacher of one distillation.

    Attributes:
        split: In a seeded random order, so that any first few are a fair sample. Either all validation cases have
            labels, or none.
        teacher: The folds that teach.
        leaked: Whether those trained on the validation cases.
    """

    split: Split
    dataset_json: dict[str, Any]
    teacher: Location
    leaked: bool = False
    notes: list[str] = field(default_factory=list)


def gather(
    teacher: Location, setup: Setup, dataset: RawDataset | None, images: Path | None, work: Path | None = None
) -> Sources:
    """Split a labelled `dataset`, unlabelled `images`, or both. The `work` folder is not searched for images."""
    found = find_cases(images, len(setup.channels), output=work, pictures=takes_pictures(setup)) if images else []
    unlabelled = _shuffled(found)
    if dataset is None:
        if len(unlabelled) < 2:
            raise DPUError(
                "There is nothing to learn from. Name a folder of two scans or more with --images, or a labelled "
                f"dataset with --dataset (nnUNet_raw has no {setup.plans.dataset_name})."
            )
        fewest = MIN_CASES if len(unlabelled) >= SCANS_FOR_A_VERDICT else 1
        held = min(max(len(unlabelled) // 7, fewest), MAX_UNLABELLED_HELD_OUT)
        return Sources(Split(unlabelled[held:], unlabelled[:held]), setup.dataset, teacher.usual_folds())
    if len(dataset.cases) < 2:
        raise DPUError(f"{dataset.folder} has {len(dataset.cases)} labelled cases. Expected two or more.")
    if missing := [file for file in dataset.labels.values() if not file.exists()]:
        raise DPUError(f"{missing[0]} is missing. Give scans without labels to --images.")
    fold = dataset.fold_of(teacher.checkpoints)
    split = dataset.split(fold)
    if not split.training or not split.validation:
        raise DPUError(
            f"The training or validation cases of fold {fold} in splits_final.json are not in {dataset.folder}."
        )
    notes = ["No splits_final.json was found, so nnU-Net's default split by case is assumed."] * dataset.assumed
    if dataset.is_of(setup):
        teacher, leaked = teaching_folds(teacher, fold, dataset.splits)
    else:
        teacher, leaked = teacher.usual_folds(), False
        notes.append("This is not the teacher's dataset. If the teacher trained on these cases, their Dice is leaked.")
    # A labelled scan that is also among the images, under any name, stays on its own side of the split.
    labelled = {case_digest(case) for case in dataset.cases} if unlabelled else set()
    extra = [case for case in unlabelled if case.name not in split.labels and case_digest(case) not in labelled]
    split = Split(_shuffled(split.training) + extra, _shuffled(split.validation), split.labels)
    return Sources(split, dataset.description, teacher, leaked, notes)


def _shuffled(cases: Sequence[Case]) -> list[Case]:
    return [cases[index] for index in np.random.default_rng(0).permutation(len(cases)).tolist()]
