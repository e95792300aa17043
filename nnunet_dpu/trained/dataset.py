"""A raw dataset, its splits, and the rule that keeps a teacher from leaking its student's validation cases."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnunetv2.utilities.crossval_split import generate_crossval_split
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import file_digest, read_json
from nnunet_dpu.runtime.cases import Case, find_cases
from nnunet_dpu.trained.location import Location
from nnunet_dpu.trained.model import Setup, TrainedModel
from nnunet_dpu.trained.schema import check_dataset

Splits = Sequence[Mapping[str, Sequence[str]]]


@dataclass(frozen=True)
class Split:
    """The cases that a model learns from, those held out, and the label file of each that has one."""

    training: Sequence[Case] = ()
    validation: Sequence[Case] = ()
    labels: Mapping[str, Path] = field(default_factory=dict)

    def digest(self) -> str:
        """Changes with any case's name, side or content."""
        sides = [
            sorted((case.name, case_digest(case, self.labels.get(case.name))) for case in side)
            for side in (self.training, self.validation)
        ]
        return hashlib.sha256(repr(sides).encode()).hexdigest()


@dataclass(frozen=True)
class RawDataset:
    """A folder in nnU-Net's raw layout.

    Attributes:
        description: Its dataset.json.
        labels: Where each case's label file belongs. It may be missing.
        splits: The folds that nnU-Net trained with, or else those stored beside the images, or else its default.
        assumed: Whether they are that default.
    """

    folder: Path
    description: dict[str, Any]
    cases: list[Case]
    labels: dict[str, Path]
    splits: Splits
    assumed: bool

    @classmethod
    def find(cls, setup: Setup, named: Path | None = None) -> RawDataset | None:
        """The dataset that the user named, or else the model's own in `nnUNet_raw`, if it is there."""
        if named is not None:
            if not (named / "imagesTr").is_dir():
                raise DPUError(f"{named} has no imagesTr. Expected a dataset in nnU-Net's raw layout.")
            return cls.open(named, setup)
        root = os.environ.get("nnUNet_raw")  # noqa: SIM112
        if root and ((folder := Path(root, setup.plans.dataset_name)) / "imagesTr").is_dir():
            return cls.open(folder, setup)
        return None

    @classmethod
    def open(cls, folder: Path, setup: Setup) -> RawDataset:
        """If the folder has no dataset.json, the model's stands in."""
        file = folder / "dataset.json"
        description = check_dataset(read_json(file), file) if file.exists() else setup.dataset
        if "dataset" in description:  # It lists the files itself.
            listed = get_filenames_of_train_images_and_targets(str(folder), description)
            cases = [Case(str(name), list(map(Path, each["images"]))) for name, each in sorted(listed.items())]
            labels = {str(name): Path(each["label"]) for name, each in listed.items()}
        else:
            images, ending = folder / "imagesTr", description["file_ending"] if file.exists() else ""
            cases = [  # As in nnU-Net, subfolders and files of other formats are no part of it.
                case
                for case in find_cases(images, len(setup.channels), pictures=takes_pictures(setup))
                if case.files[0].parent == images and case.files[0].name.endswith(ending)
            ]
            labels = {case.name: folder / "labelsTr" / f"{case.name}{ending or case.ending}" for case in cases}
        root = os.environ.get("nnUNet_preprocessed")  # noqa: SIM112
        places = [Path(root, folder.name or folder.resolve().name), folder] if root else [folder]
        known = next(filter(None, map(read_splits, places)), [])
        if known or len(cases) < 2:
            return cls(folder, description, cases, labels, known or [{"train": list(labels), "val": []}], not known)
        default = generate_crossval_split(sorted(labels), seed=12345, n_splits=min(len(labels), 5))
        return cls(folder, description, cases, labels, default, assumed=True)

    def fold_of(self, folds: Iterable[str]) -> str:
        """The first of a model's folds that this dataset has a split for; for `all`, fold 0."""
        return next((fold for fold in folds if fold.isdigit() and int(fold) < len(self.splits)), "0")

    def split(self, fold: str) -> Split:
        """The cases of a fold that are there."""
        training, validation = (set(self.splits[int(fold)][side]) for side in ("train", "val"))
        return Split(
            [case for case in self.cases if case.name in training],
            [case for case in self.cases if case.name in validation],
            {name: file for name, file in self.labels.items() if file.exists()},
        )

    def is_of(self, setup: Setup) -> bool:
        """Whether a model seems to have been trained on this dataset, by its name or its size."""
        return self.folder.resolve().name == setup.plans.dataset_name or len(self.cases) == setup.dataset.get(
            "numTraining"
        )


def takes_pictures(setup: Setup) -> bool:
    """Whether a model was trained on PNG files or the like, which beside other scans are only previews."""
    return bool(setup.plans.plans["image_reader_writer"] == "NaturalImage2DIO")


def own_split(model: TrainedModel, named: Path | None = None) -> Split:
    """The cases of a model's first fold, in the dataset that `RawDataset.find` finds. Empty if there is none."""
    dataset = RawDataset.find(model.setup, named)
    return Split() if dataset is None else dataset.split(dataset.fold_of(model.networks))


def read_splits(folder: Path) -> Splits:
    """The folds in a folder's splits_final.json; none if it has no such file."""
    if not (file := folder / "splits_final.json").exists():
        return []
    splits = read_json(file)
    if not isinstance(splits, list) or not all(
        isinstance(split, dict) and isinstance(split.get(side), list) for split in splits for side in ("train", "val")
    ):
        raise DPUError(f'{file} must be a list of folds, each with the lists "train" and "val".')
    return splits


def teaching_folds(teacher: Location, fold: str, splits: Splits) -> tuple[Location, bool]:
    """The leak rule, for a teacher and a student that both use `splits`.

    Returns:
        The teacher's folds that did not train on the validation cases of `fold`. If there are none, its usual folds,
        and the second value, which says that validation leaks, is true.
    """
    known = {str(index): split for index, split in enumerate(splits)}
    clean = [
        other
        for other in teacher.checkpoints
        if fold in ("all", other)  # With `all` nothing is held out, so nothing can leak.
        or (other in known and fold in known and set(known[other]["train"]).isdisjoint(known[fold]["val"]))
    ]
    return (teacher.only(clean) if clean else teacher).usual_folds(), not clean


def case_digest(case: Case, labels: Path | None = None) -> str:
    """A hash of the content of a case's files and, if given, of its label file."""
    return hashlib.sha256(
        repr([list(map(file_digest, case.files)), labels and file_digest(labels)]).encode()
    ).hexdigest()
