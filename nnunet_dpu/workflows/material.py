"""What `distill` learns from and is judged on, and which of the teacher's folds may teach."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.utilities.crossval_split import generate_crossval_split
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from nnunet_dpu.distillation.selection import clean_folds
from nnunet_dpu.errors import DPUError
from nnunet_dpu.export.samples import MAX_CHECKED, known_splits
from nnunet_dpu.files import read_json
from nnunet_dpu.runtime.cases import Case, find_cases
from nnunet_dpu.trained.location import Location
from nnunet_dpu.trained.model import Setup


@dataclass(frozen=True)
class Material:
    """Cases in a seeded random order, so that any first few are a fair sample.

    Attributes:
        labels: The label file of each case that has one. Either all validation cases have one, or none.
        teacher: The folds that teach.
        leaked: Whether those trained on the validation cases.
    """

    training: list[Case]
    validation: list[Case]
    labels: dict[str, Path]
    dataset_json: dict[str, Any]
    teacher: Location
    leaked: bool = False
    notes: list[str] = field(default_factory=list)


def gather(teacher: Location, setup: Setup, dataset: Path | None, images: Path | None) -> Material:
    """Split a labelled `dataset`, unlabelled `images`, or both."""
    unlabelled = _shuffled(find_cases(images, len(setup.channels))) if images else []
    if dataset is None:
        if len(unlabelled) < 2:
            raise DPUError(
                "There is nothing to learn from. Name a folder of two scans or more with --images, or a labelled "
                f"dataset with --dataset (nnUNet_raw has no {setup.plans.dataset_name})."
            )
        held = min(-(-len(unlabelled) // 7), MAX_CHECKED // 2)
        return Material(unlabelled[held:], unlabelled[:held], {}, setup.dataset, teacher.usual_folds())
    description = read_json(dataset / "dataset.json")
    files = get_filenames_of_train_images_and_targets(str(dataset), description)
    if len(files) < 2:
        raise DPUError(f"{dataset} has {len(files)} labelled cases. Expected two or more.")
    cases = _shuffled([Case(str(name), list(map(Path, each["images"]))) for name, each in sorted(files.items())])
    labels = {str(name): Path(each["label"]) for name, each in files.items()}
    if missing := [file for file in labels.values() if not file.exists()]:
        raise DPUError(f"{missing[0]} is missing. Give scans without labels to --images.")
    splits, notes = known_splits(dataset), []
    if not splits:
        splits = generate_crossval_split(sorted(labels), seed=12345, n_splits=min(len(labels), 5))
        notes.append("No splits_final.json was found, so nnU-Net's default split by case is assumed.")
    fold = next((fold for fold in teacher.checkpoints if fold.isdigit() and int(fold) < len(splits)), "0")
    held_out, trained_on = set(splits[int(fold)]["val"]), set(splits[int(fold)]["train"])
    if not held_out & set(labels) or not trained_on & set(labels):
        raise DPUError(f"The training or validation cases of fold {fold} in splits_final.json are not in {dataset}.")
    clean = clean_folds(teacher, fold, splits)
    if dataset.resolve().name != setup.plans.dataset_name and len(labels) != setup.dataset.get("numTraining"):
        clean = list(teacher.checkpoints)
        notes.append("This is not the teacher's dataset. If the teacher trained on these cases, their Dice is leaked.")
    return Material(
        training=[case for case in cases if case.name in trained_on] + [c for c in unlabelled if c.name not in labels],
        validation=[case for case in cases if case.name in held_out],
        labels=labels,
        dataset_json=description,
        teacher=(teacher.only(clean) if clean else teacher).usual_folds(),
        leaked=not clean,
        notes=notes,
    )


def _shuffled(cases: Sequence[Case]) -> list[Case]:
    return [cases[index] for index in np.random.default_rng(0).permutation(len(cases))]
