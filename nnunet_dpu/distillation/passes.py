"""The teacher's passes over the cases, for as long as there is time."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch

from nnunet_dpu.distillation.answers import read_answer, write_answer
from nnunet_dpu.distillation.examiner import Examiner
from nnunet_dpu.runtime.inference import mirrorings
from nnunet_dpu.trained.model import TrainedModel

Question = tuple[Path, Callable[[], np.ndarray]]
"""Where a case's answer belongs, and a function that reads its preprocessed image."""


@dataclass(frozen=True, kw_only=True)
class Passes:
    """A pass is one fold under one mirroring. Together they make nnU-Net's prediction, and each can be the last.

    Attributes:
        report: Called often with a line about the progress.
    """

    teacher: TrainedModel
    device: torch.device
    mixed_precision: bool = True
    report: Callable[[str], None] = lambda line: None

    @property
    def order(self) -> list[tuple[str, tuple[int, ...]]]:
        """Every fold as the scans lie, then under each mirroring."""
        return [(fold, flips) for flips in mirrorings(self.teacher.mirror_axes) for fold in self.teacher.networks]

    def examiner(self, number: int = 0) -> Examiner:
        """For one of the passes."""
        network = self.teacher.networks[self.order[number][0]]
        return Examiner(network, self.teacher.setup, self.device, mixed_precision=self.mixed_precision)

    def run(self, cases: Sequence[Iterable[Question]], seconds: float, *, essential: int) -> None:
        """Answer the first `essential` cases, and more while the next is likely to end within `seconds`.

        If that leaves time, add folds and mirrorings, up to half of it. A case's questions are read in its turn.
        """
        started, asked, answered, examiner = time.monotonic(), 0, list[Question](), cache(self.examiner)
        for index, case in enumerate(cases):
            if index >= essential and (time.monotonic() - started) * (asked + 1) > seconds * max(asked, 1):
                return
            answered += (questions := list(case))
            missing = [question for question in questions if not question[0].exists()]
            asked += bool(missing)
            for question in missing:
                self._ask(examiner(), question, 0, f"case {index + 1} of {len(cases)}")
        del examiner
        self._further(answered, seconds / 2)

    def _further(self, answered: Sequence[Question], seconds: float) -> None:
        """Add whole passes over the answered cases, while all that were ever made take no more than `seconds`."""
        for number in range(1, len(self.order)):
            spent = [read_answer(path)[2:] for path, _ in answered]
            if (number + 1) * sum(took / passes for passes, took in spent) > seconds:
                return
            if behind := [question for question, (passes, _) in zip(answered, spent) if passes == number]:
                examiner = self.examiner(number)
                for index, question in enumerate(behind):
                    self._ask(examiner, question, number, f"case {index + 1} of {len(behind)}")
                del examiner

    def _ask(self, examiner: Examiner, question: Question, number: int, place: str) -> None:
        """Make one pass over one case."""
        path, read = question
        earlier = read_answer(path) if path.exists() else None
        if (earlier.passes if earlier else 0) == number:  # Another training may have been quicker.
            line = f"The teacher's pass {number + 1}: {place}"
            write_answer(path, examiner.answer(read(), earlier, self.order[number][1], lambda: self.report(line)))
