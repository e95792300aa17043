"""How far a training has come, in steps or in minutes, and what follows from that."""

import time

from nnunet_dpu.distillation.lead import Lead
from nnunet_dpu.trainers.settings import Settings

WARM_UP = 0.03


class Schedule:
    """The clock of a training. It starts when created, from the `step` and `seconds` already spent."""

    def __init__(self, settings: Settings, lead: Lead, *, step: int = 0, seconds: float = 0.0) -> None:
        self._settings, self._start = settings, time.monotonic() - seconds
        self._lead, self.step, self.seconds = lead, step, seconds

    def advance(self) -> None:
        """Count one step."""
        self.step += 1
        self.seconds = time.monotonic() - self._start

    @property
    def progress(self) -> float:
        """From 0 to 1. `minutes`, if set, replaces `epochs`."""
        if self._settings.minutes is not None:
            return min(self.seconds / 60 / self._settings.minutes, 1)
        return min(self.step / (self._settings.epochs * self._settings.iterations_per_epoch), 1)

    @property
    def seconds_left(self) -> float:
        return self.seconds * (1 - self.progress) / max(self.progress, 1e-9)

    @property
    def learning_rate(self) -> float:
        """A short warm-up, then a straight line to zero."""
        if self._settings.schedule == "constant":
            return self._settings.learning_rate
        return self._settings.learning_rate * min(0.05 + self.progress / WARM_UP, 1 - self.progress)

    @property
    def asks_teacher(self) -> bool:
        """Every `teacher_interval`-th step, for as long as the teacher's terms have any weight."""
        due = self._settings.method is not None and self.step % self._settings.teacher_interval == 0
        return due and self._lead.weight > 0

    @property
    def on_crops(self) -> bool:
        """Small crops come first. The teacher always gets full patches: with InstanceNorm it misreads crops."""
        return self.progress < self._settings.crop_share and not self.asks_teacher
