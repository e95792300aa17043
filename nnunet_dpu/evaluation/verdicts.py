"""Whether a model is close enough to its baseline, and why. `docs/evaluating.md` states the rules."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

MIN_CASES = 5
"""With fewer scans, a bootstrap interval is too narrow to rest a verdict on."""
FAR, HOPELESS = 5.0, 10.0
"""Dice points beyond the tolerance: one structure that far off bars a pass, and a mean that far off fails."""


class Loss(NamedTuple):
    """The Dice points that a model loses on average, their 95% interval, and how many scans show them."""

    points: float
    least: float
    most: float
    scans: int

    @classmethod
    def of(cls, difference: Mapping[str, Any], scans: int) -> Loss:
        """From a paired difference in Dice, as `estimates` gives it."""
        low, high = difference["ci95"] or (-1, 1)
        return cls(-100 * (difference["mean"] or 0), -100 * high, -100 * low, scans)

    def shown_over(self, tolerance: float) -> bool:
        """Whether chance is ruled out."""
        return self.scans >= MIN_CASES and self.least > tolerance

    def __str__(self) -> str:
        interval = f" (95% interval {self.least + 0:.1f} to {self.most + 0:.1f})" if self.scans >= MIN_CASES else ""
        return f"{self.points + 0:.1f} points{interval} on {self.scans} scan{'s' * (self.scans != 1)}"


class Verdict(NamedTuple):
    """An outcome, and a sentence or two that give its reason."""

    outcome: Literal["pass", "fail", "inconclusive"]
    reason: str


def verdict(mean: Loss, structures: Mapping[str, Loss], tolerance: float) -> Verdict:
    """Judge the loss in mean Dice and that in each structure, with `tolerance` in points."""
    far = sorted(
        ((name, loss) for name, loss in structures.items() if loss.points > tolerance + FAR),
        key=lambda item: (not item[1].shown_over(tolerance), -item[1].points),
    )
    loses, worst = f"The mean loses {mean}", ""
    if far:
        others = f", and {len(far) - 1} more {'do' if far[2:] else 'does'} too" * (len(far) > 1)
        worst = f" {far[0][0]} loses {far[0][1]}, over {FAR:g} beyond the tolerance{others}."
    if mean.points > tolerance + HOPELESS:
        return Verdict("fail", f"{loses}, over {HOPELESS:g} beyond the tolerance.{worst}")
    if mean.shown_over(tolerance):
        return Verdict("fail", f"{loses}, more than the tolerance.{worst}")
    if far and far[0][1].shown_over(tolerance):
        return Verdict("fail", worst.strip())
    if mean.scans < MIN_CASES:
        return Verdict(
            "inconclusive", f"A pass needs {MIN_CASES} scans that show a structure. Got {mean.scans}.{worst}"
        )
    if far:
        return Verdict("inconclusive", f"{worst.strip()} More scans that show it would settle this.")
    if mean.most > tolerance:
        return Verdict("inconclusive", f"{loses}, on both sides of the tolerance. More scans would settle this.")
    return Verdict("pass", f"The mean loses {max(mean.most, 0) + 0:.1f} points at most, and no structure is far off.")
