"""How far a training has come, in steps or in minutes, and what follows from that."""

import time

from nnunet_dpu.trainers.settings import Settings

WARM_UP = 0.03


class Schedule:
    """The clock of a training. It starts when created, from the `step` and `seconds` already spent."""

    def __init__(self, settings: Settings, *, step: int = 0, seconds: float = 0.0) -> None:
        self._settings, self._start = settings, time.monotonic() - seconds
        self.step, self.seconds = step, seconds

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
    def on_crops(self) -> bool:
        """Small crops come first."""
        return self.progress < self._settings.crop_share
