"""The teacher's stage: it answers the cases, and its answers become labels and masks where there are none."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from nnunet_dpu.distillation.answers import Answer, Answers, labels_of, read_answer, restore_answer
from nnunet_dpu.distillation.passes import Passes, Question
from nnunet_dpu.evaluation.measurement import Measurement
from nnunet_dpu.files import atomic
from nnunet_dpu.runtime.batch import mask_path
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.workflows.distill.folder import Progress
from nnunet_dpu.workflows.distill.job import Inputs
from nnunet_dpu.workflows.distill.preprocessing import PreprocessedCases, prepared_frames


class Answering:
    """The teacher, the preprocessed cases and the stored answers of one job."""

    def __init__(self, inputs: Inputs, stored: PreprocessedCases, answers: Answers) -> None:
        self._spec, self._labels, self.stored, self.answers = inputs.spec, inputs.split.labels, stored, answers
        self._progress = Progress()
        self.passes = Passes(
            teacher=inputs.teacher,
            device=inputs.device,
            mixed_precision=inputs.settings.mixed_precision,
            report=self._progress,
        )

    def frames(self, case: Case) -> dict[str, int]:
        """Preprocess a case if need be."""
        return self.stored.add(case, self._labels.get(case.name))

    def is_answered(self, case: Case) -> bool:
        """Whether it is stored, with an answer to every frame."""
        is_stored = self.stored.stored(case, self._labels.get(case.name)) is not None
        return is_stored and all(path.exists() for path, _ in self._questions(case))

    def answer(self, cases: Sequence[Case], seconds: float, *, essential: int) -> None:
        """As `Passes.run`. A case is preprocessed when its turn comes."""
        self.passes.run([self._questions(case) for case in cases], seconds, essential=essential)

    def label(self, cases: Sequence[Case]) -> None:
        """Give the teacher's prediction to the answered cases that have no labels."""
        for index, case in enumerate(cases):
            if case.name not in self._labels and self.is_answered(case):
                self._progress(f"Labelling case {index + 1} of {len(cases)}")
                for name in self.frames(case):
                    self.stored.save_labels(name, labels_of(self._answer(name), self._spec))

    def masks(self, cases: Sequence[Case], folder: Path) -> Measurement:
        """Write the answers as masks on the scans' own grids. The seconds are those that the answers took."""
        seconds = 0.0
        for index, case in enumerate(cases):
            self._progress(f"Writing the teacher's mask {index + 1} of {len(cases)}")
            scan, names = (
                case.open(self._spec)[0],
                {number: name for name, number in self.frames(case).items()},
            )
            mask = np.zeros((scan.frames, *scan.grid.shape), np.min_scalar_type(max(self._spec.head_labels)))
            for number, prepared in prepared_frames(case, self._spec):
                seconds += (answer := self._answer(names[number])).seconds
                restore_answer(answer, prepared.back, self._spec, prepared.turn(mask[number])[prepared.crop])
            mask_path(case, folder).parent.mkdir(parents=True, exist_ok=True)
            with atomic(mask_path(case, folder)) as file:
                scan.save(mask, file)
        return Measurement({case.name: mask_path(case, folder) for case in cases}, seconds, None)

    def fewest_passes(self, cases: Sequence[Case]) -> int:
        """Behind the answers to these cases."""
        return min((self._answer(name).passes for case in cases for name in self.frames(case)), default=0)

    def _questions(self, case: Case) -> Iterator[Question]:
        for name in self.frames(case):
            yield self.answers.path(self.stored.image(name)), partial(self.stored.read, name)

    def _answer(self, name: str) -> Answer:
        return read_answer(self.answers.path(self.stored.image(name)))
