"""The real cases that export learns the orientation from, calibrates on, and checks INT8 with."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import read_json
from nnunet_dpu.runtime.cases import Case, find_cases
from nnunet_dpu.trained.model import Setup, TrainedModel

MAX_CHECKED = 40


@dataclass(frozen=True)
class Samples:
    """Training cases, and other cases with the files of their reference labels."""

    training: Sequence[Case] = ()
    held_out: Sequence[tuple[Case, Path]] = ()

    def orientation(self) -> str | None:
        """The commonest among the training cases."""
        counts: Counter[str | None] = Counter()
        for case in self.training[:: max(len(self.training) // 100, 1)]:
            with case.named_errors():
                counts[case.open()[0].grid.orientation] += 1
        return counts.most_common(1)[0][0] if counts else None


def raw_dataset(setup: Setup, named: Path | None) -> Path | None:
    """The dataset folder that the user named, or else the model's own in `nnUNet_raw`, if it is there."""
    if named is not None:
        if not (named / "imagesTr").is_dir():
            raise DPUError(f"{named} has no imagesTr. Expected a dataset in nnU-Net's raw layout.")
        return named
    root = os.environ.get("nnUNet_raw")  # noqa: SIM112
    return folder if root and ((folder := Path(root, setup.plans.dataset_name)) / "imagesTr").is_dir() else None


def known_splits(dataset: Path) -> list[dict[str, list[str]]]:
    """A raw dataset's folds: those that nnU-Net trained with, or else those stored beside its images."""
    root = os.environ.get("nnUNet_preprocessed")  # noqa: SIM112
    files = [folder / "splits_final.json" for folder in ([Path(root, dataset.name)] if root else []) + [dataset]]
    return next((read_json(file) for file in files if file.exists()), [])


def find_samples(model: TrainedModel, dataset: Path | None) -> Samples:
    """Split a raw dataset by the model's first fold; without one, hold out every fifth case."""
    if dataset is None:
        return Samples()
    cases = find_cases(dataset / "imagesTr", len(model.setup.channels))
    splits = {str(index): split["val"] for index, split in enumerate(known_splits(dataset))}
    held = set(splits.get(next(iter(model.networks))) or [case.name for case in cases[1::5]])
    labelled = [(case, dataset / "labelsTr" / f"{case.name}{case.ending}") for case in cases if case.name in held]
    return Samples(
        [case for case in cases if case.name not in held],
        [(case, labels) for case, labels in labelled if labels.exists()][:MAX_CHECKED],
    )
