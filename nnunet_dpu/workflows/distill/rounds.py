"""The training stage. Each larger budget adds a round, which goes on from the student of the one before."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.trained.checkpoint import load_checkpoint
from nnunet_dpu.trained.location import FINAL
from nnunet_dpu.trained.model import TrainedModel
from nnunet_dpu.trainers import ranks
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFastMAVKD as Trainer
from nnunet_dpu.workflows.distill.answering import Answering
from nnunet_dpu.workflows.distill.folder import logger
from nnunet_dpu.workflows.distill.job import Inputs, with_settings
from nnunet_dpu.workflows.environment import variables
from nnunet_dpu.workflows.training import newest_checkpoint, train


@dataclass(frozen=True, kw_only=True)
class Round:
    """What was settled before a training began, so that a rerun resumes the same one.

    Attributes:
        budget: The command's, in minutes; None for the schedule in the settings.
        minutes: What was left of it for training.
        training: The names of the cases that have labels or answers.
        judged: Those of the held-out cases.
    """

    budget: float | None
    minutes: float | None
    training: list[str]
    judged: list[str]


class Rounds:
    """The rounds of one student, in a folder that is keyed by its teacher, cases and settings. Each is a fold there."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / "rounds.json"

    def all(self) -> list[Round]:
        """In order."""
        return [Round(**fields) for fields in read_json(self._file)] if self._file.exists() else []

    def covers(self, budget: float | None) -> bool:
        """Whether the last round had this budget, or has finished a larger one."""
        if not (rounds := self.all()):
            return False
        last, finished = rounds[-1].budget, any(self.folder.glob(f"*/*/fold_{len(rounds) - 1}/{FINAL}"))
        return last == budget or (finished and (last or math.inf) > (budget or math.inf))

    def begin(self, new: Round) -> None:
        """Record a further round."""
        if ranks.index() == 0:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(self._file, [vars(each) for each in (*self.all(), new)])
        ranks.wait()

    def train(self, inputs: Inputs, block: dict[str, Any], answering: Answering, log: Path) -> tuple[TrainedModel, int]:
        """Do or resume the last round. Returns the student, and its steps over all rounds."""
        *earlier, last = self.all()
        cases = {case.name: case for case in (*inputs.split.training, *inputs.split.validation)}
        if ranks.index() == 0:
            split = {
                side: [frame for name in names for frame in answering.frames(cases[name])]
                for side, names in {"train": last.training, "val": last.judged}.items()
            }
            write_json(answering.stored.base / "splits_final.json", [split] * (len(earlier) + 1))
            write_json(answering.stored.base / "dataset_fingerprint.json", {})
        ranks.wait()
        setup = with_settings(
            inputs.setup, block | {"teacher_share": 0} | ({"minutes": last.minutes} if last.minutes else {})
        )
        with variables(nnUNet_preprocessed=answering.stored.base.parent, nnUNet_results=self.folder):
            trainer = Trainer(setup.plans.plans, setup.configuration_name, len(earlier), setup.dataset, inputs.device)
            trainer.answers = answering.answers
            if ranks.index() == 0:
                trainer.log_file = str(log)
            folds = (Path(trainer.output_folder_base, f"fold_{number}") for number in range(len(earlier)))
            before = [load_checkpoint(file, file) for file in map(newest_checkpoint, folds) if file]
            if before:
                logger.info("Going on from the student of the earlier budget.")
                trainer.initialize()
                trainer.student.load_state_dict(before[-1]["network_weights"])
            student = train(trainer, inputs.teacher)
        steps = trainer.record.get("step", 0) + sum(checkpoint["dpu"]["step"] for checkpoint in before)
        return replace(student, networks={"0": student.networks[str(len(earlier))]}), steps
