"""How a budget is shared out. Pure arithmetic on seconds."""

import math
from dataclasses import dataclass, replace

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.verdicts import MIN_CASES
from nnunet_dpu.export.held_out import MAX_HELD_OUT

JUDGING_SHARE = 0.15
"""For the held-out cases, unless the few that a verdict needs take more."""
EXPORT_SECONDS = 10
STUDENT_RUNS = 4
"""Over each held-out case: in fp32, in INT8 and for the report, and as much again as one to score them."""
FEWEST_STEPS, FEWEST_TAUGHT = 300, 3


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What there is, and what things cost.

    Attributes:
        seconds: For the whole command. May be infinite.
        spent: So far.
        teacher_share: The most that the teacher's passes get, unless the fewest usable cases take more.
        teacher_case: One pass of the teacher over a typical case.
        student_case: The student's prediction of one.
        preprocessing: For all the labelled cases that still need it.
        step: One training step.
        training: How many cases there are to learn from.
        held_out: How many there are to judge on.
        answered: How many have the teacher's answer from an earlier run.
    """

    seconds: float
    spent: float
    teacher_share: float
    teacher_case: float
    student_case: float
    step: float
    training: int
    held_out: int
    answered: int = 0
    preprocessing: float = 0.0

    @property
    def judged(self) -> int:
        """How many held-out cases are used: never too few for a verdict, if there are enough."""
        affordable = JUDGING_SHARE * self.seconds / (self.teacher_case + STUDENT_RUNS * self.student_case)
        return int(min(max(affordable, MIN_CASES), self.held_out, MAX_HELD_OUT))

    @property
    def essential(self) -> int:
        """How many cases the teacher answers whatever that takes."""
        return self.judged + min(self.training, FEWEST_TAUGHT)

    @property
    def teacher(self) -> float:
        return self.teacher_share * self.seconds

    @property
    def closing(self) -> float:
        """Kept back for the export and the report. Export makes up too few held-out cases with others."""
        checked = max(self.judged, min(MIN_CASES, self.held_out + self.training - 1))
        return EXPORT_SECONDS + checked * STUDENT_RUNS * self.student_case

    @property
    def least(self) -> float:
        """The smallest budget in which training gets a third of the time, and some hundred steps."""
        barest = replace(self, seconds=0)
        asked = max(barest.essential - self.answered, 0)
        fixed = self.spent + self.preprocessing + asked * self.teacher_case + barest.closing
        return fixed + max(fixed / 2, FEWEST_STEPS * self.step)

    def require_enough(self) -> None:
        """Stop, naming a budget that would do, unless this one can give a usable student."""
        if self.seconds < self.least:
            raise DPUError(
                f"A budget of {self.seconds:.0f} s cannot give a usable student here: the teacher takes about "
                f"{self.teacher_case:.2g} s a scan, and a training step {self.step:.2g} s. "
                + f"Preprocessing takes {self.preprocessing:.0f} s. " * (self.preprocessing > 1)
                + f"Give it --budget {math.ceil(1.2 * self.least / 60)}m or more."
            )

    def for_training(self, spent: float) -> float:
        """What is left once the teacher is done, at `spent`. If that overran, the fewest usable steps still run."""
        return max(self.seconds - spent - self.closing, FEWEST_STEPS * self.step)
