"""One experiment on a preprocessed dataset: train with some settings, export, and score."""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from nnunetv2.paths import nnUNet_preprocessed, nnUNet_raw
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_dpu import __version__
from nnunet_dpu.distillation.selection import VARIABLE
from nnunet_dpu.errors import DPUError, differences
from nnunet_dpu.evaluation.folders import files_for, score_files
from nnunet_dpu.evaluation.measurement import processor
from nnunet_dpu.evaluation.statistics import summarise, table
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.export.exporter import export_model
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.batch import mask_path, segment_cases
from nnunet_dpu.runtime.cases import Case, find_cases
from nnunet_dpu.trained.dataset import RawDataset, Split, teaching_folds
from nnunet_dpu.trained.folds import open_teacher
from nnunet_dpu.trained.location import locate
from nnunet_dpu.trained.model import Setup, TrainedModel
from nnunet_dpu.trained.schema import read_dataset_json
from nnunet_dpu.trainers.base import DPUTrainer
from nnunet_dpu.trainers.teaching import answers_of
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFast
from nnunet_dpu.workflows.environment import variables
from nnunet_dpu.workflows.training import train

INSTALLED = {"builtins", "nnunet_dpu", "nnunetv2", "torch"}
UNTELLING = {"__doc__", "__firstlineno__", "__module__"}


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Fold 0 of a dataset in `nnUNet_raw` and `nnUNet_preprocessed`.

    Attributes:
        settings: A `dpu` block.
        teacher: Its path, if the settings or the trainer name a method.
        test: Whether to score `imagesTs` against `labelsTs` too. Keep that for final models.
    """

    dataset: str
    configuration: str
    settings: dict[str, Any] = field(default_factory=dict)
    trainer: type[DPUTrainer] = nnUNetTrainerDPUFast
    teacher: Path | None = None
    test: bool = False

    def run(self, folder: Path) -> dict[str, Any]:
        """Do or resume the trial in `folder`, which gets `model.onnx` in fp32, `masks/` and the returned result.

        The model's islands are decided on the validation cases, so only the test cases are scored without islands.
        """
        preprocessed = Path(nnUNet_preprocessed, self.dataset)
        plans = read_json(preprocessed / "nnUNetPlans.json")
        if self.configuration not in plans["configurations"]:
            raise DPUError(f"{self.dataset} has no {self.configuration}. It has: {', '.join(plans['configurations'])}.")
        plans["configurations"][self.configuration]["dpu"] = self.settings
        setup = Setup(PlansManager(plans), self.configuration, read_dataset_json(preprocessed / "dataset.json"))
        raw = RawDataset.open(Path(nnUNet_raw, self.dataset), setup)
        split, teacher = raw.split("0"), None
        if missing := set(raw.splits[0]["val"]) - set(split.labels):
            raise DPUError(f"{raw.folder} lacks the scan or the labels of the validation case {min(missing)}.")
        if self.teacher:
            location, leaked = teaching_folds(locate(self.teacher), "0", raw.splits)
            teacher = open_teacher(location, leaked=leaked)
        cases = find_cases(raw.folder / "imagesTs", len(setup.channels)) if self.test else []
        test = Split([], cases, files_for([c.name for c in cases], raw.folder / "labelsTs", "labels") if cases else {})
        asked = {
            "version": __version__,
            "dataset": self.dataset,
            "configuration": self.configuration,
            "settings": repr(sorted(self.settings.items())),
            "trainer": f"{self.trainer.__name__} {_digest(_definition(self.trainer))}",
            "plans": _digest([setup.configuration.configuration | {"dpu": None}, setup.describe()]),
            "cases": split.digest(),
            "teacher": teacher.digest() if teacher else os.environ.get(VARIABLE),
            "test": self.test and test.digest(),
        }
        if not (folder / "trial.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / "trial.json", asked)
        if changes := differences(read_json(folder / "trial.json"), asked, ("was", "is now")):
            raise DPUError(f"{folder} holds another trial. Choose another folder, or delete it:{changes}")
        if not (folder / "result.json").exists():
            write_json(folder / "result.json", self._result(folder, plans, setup, teacher, split, test))
        return read_json(folder / "result.json")

    def _result(
        self, folder: Path, plans: dict[str, Any], setup: Setup, teacher: TrainedModel | None, split: Split, test: Split
    ) -> dict[str, Any]:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        shared = os.environ.get("nnUNet_results")  # noqa: SIM112 (trials share a teacher's answers there)
        with variables(nnUNet_results=folder), contextlib.redirect_stdout(None):  # The trainer's log file has it all.
            trainer = self.trainer(plans, self.configuration, 0, setup.dataset, device)
            if teacher and shared:
                trainer.answers = answers_of(teacher.digest(), Path(shared, self.dataset))
            model = train(trainer, teacher)
        spec = export_model(model, folder / "model.onnx", split, precision="fp32")
        result = {
            "settings": self.settings,
            "hardware": torch.cuda.get_device_name() if device.type == "cuda" else processor(),
            **{key: trainer.record[key] for key in ("step", "seconds")},
            **{key: spec.about[key] for key in ("parameters", "macs")},
            "keep_largest": spec.keep_largest,
            "leaked": model.leaked,
        }
        structures = Structures.from_labels(spec.labels)
        for part, cases in {"validation": split, "test": test}.items():
            if cases.validation:
                segmenter = Segmenter(folder / "model.onnx", postprocess=part == "test")
                masks = _masks(segmenter, cases.validation, folder / "masks")
                scores = score_files({name: cases.labels[name] for name in masks}, masks, structures)
                names = list(structures.members)
                dice = [
                    [None if np.isnan(one) else one for one in row] for row in table(scores, names, "dice").tolist()
                ]
                result[part] = summarise(scores, names) | {"case_dice": dict(zip(scores, dice))}
        return result


def _masks(segmenter: Segmenter, cases: Sequence[Case], folder: Path) -> dict[str, Path]:
    if errors := [outcome.error for outcome in segment_cases(segmenter, cases, folder) if outcome.error]:
        raise DPUError("\n".join(errors))
    return {case.name: mask_path(case, folder) for case in cases}


def _definition(value: object, seen: tuple[object, ...] = ()) -> object:
    """What tells one trainer from another of its name: the plain values and the code in the user's own classes."""
    value = getattr(value, "__func__", value)
    if isinstance(value, type | FunctionType):
        if any(value is other for other in seen) or value.__module__.partition(".")[0] in INSTALLED:
            return value.__qualname__
        if isinstance(value, type):
            parts = [*value.__bases__, *(item for item in vars(value).items() if item[0] not in UNTELLING)]
        else:
            parts = [value.__code__, value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())]
        return _definition(parts, (*seen, value))
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, _definition(value.co_consts)]
    if isinstance(value, list | tuple | dict):
        return [_definition(part, seen) for part in (value.items() if isinstance(value, dict) else value)]
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
