"""One experiment on a preprocessed dataset: train with some settings, export, and score."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from nnunetv2.paths import nnUNet_preprocessed, nnUNet_raw

from nnunet_dpu.errors import DPUError, differences
from nnunet_dpu.evaluation.folders import files_for, score_files
from nnunet_dpu.evaluation.measurement import measure, processor
from nnunet_dpu.evaluation.statistics import summarise
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.export.exporter import export_model
from nnunet_dpu.export.samples import Samples, find_samples
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.runtime.cases import find_cases
from nnunet_dpu.trained.location import locate
from nnunet_dpu.trained.model import TrainedModel
from nnunet_dpu.trainers.base import DPUTrainer
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFast
from nnunet_dpu.workflows.environment import variables
from nnunet_dpu.workflows.training import train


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
        """Do or resume the trial in `folder`, which gets `model.onnx` in fp32, `masks/` and the returned result."""
        asked = {"settings": self.settings, "teacher": str(self.teacher and self.teacher.resolve()), "test": self.test}
        if not (folder / "trial.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / "trial.json", asked)
        if changes := differences(read_json(folder / "trial.json"), asked, ("was", "is now")):
            raise DPUError(f"{folder} holds another trial. Choose another folder, or delete it:{changes}")
        if not (folder / "result.json").exists():
            write_json(folder / "result.json", self._result(folder))
        return read_json(folder / "result.json")

    def _result(self, folder: Path) -> dict[str, Any]:
        raw, preprocessed = (Path(root, self.dataset) for root in (nnUNet_raw, nnUNet_preprocessed))
        plans = read_json(preprocessed / "nnUNetPlans.json")
        plans["configurations"][self.configuration]["dpu"] = self.settings
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        with variables(nnUNet_results=folder), contextlib.redirect_stdout(None):  # The trainer's log file has it all.
            trainer = self.trainer(plans, self.configuration, 0, read_json(preprocessed / "dataset.json"), device)
            model = train(trainer, TrainedModel.load(locate(self.teacher)) if self.teacher else None)
        samples, exported = find_samples(model, raw), folder / "model.onnx"
        about = export_model(model, exported, Samples(samples.training), precision="fp32").about
        result = {
            "settings": self.settings,
            "hardware": torch.cuda.get_device_name() if device.type == "cuda" else processor(),
            **{key: trainer.record[key] for key in ("step", "seconds")},
            **{key: about[key] for key in ("parameters", "macs")},
        }
        parts = {"validation": ([case for case, _ in samples.held_out], raw / "labelsTr")}
        if self.test:
            parts["test"] = find_cases(raw / "imagesTs", len(model.setup.channels)), raw / "labelsTs"
        structures = Structures.from_file(raw / "dataset.json")
        for part, (cases, labels) in parts.items():
            masks = measure(exported, cases, folder / "masks").masks
            scores = score_files(files_for(list(masks), labels, "labels"), masks, structures)
            result[part] = summarise(scores, list(structures.members))
        return result
