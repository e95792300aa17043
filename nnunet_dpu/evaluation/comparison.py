"""Comparing models on the same cases: the facts behind the report."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_dpu.errors import DPUError, differences
from nnunet_dpu.evaluation.folders import conventions, score_files
from nnunet_dpu.evaluation.measurement import Measurement, measure, processor
from nnunet_dpu.evaluation.statistics import Scores, estimates, means, scan_numbers, summarise, table
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.evaluation.verdicts import Loss, verdict
from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.spec import ModelSpec

DICE_TOLERANCE, AGREEMENT_TOLERANCE = 1.0, 5.0
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contender:
    """An exported model and how to run it. One that has no file has a spec, and a run that was `measured` earlier."""

    name: str
    file: Path | ModelSpec
    mirror: bool = False
    sliding_window: bool = False
    measured: Measurement | None = None

    @property
    def spec(self) -> ModelSpec:
        return Segmenter(self.file).spec if isinstance(self.file, Path) else self.file

    def run(self, cases: Sequence[Case], folder: Path) -> Measurement:
        """Segment `cases` into `folder`."""
        if self.measured is not None:
            return self.measured
        if not isinstance(self.file, Path):
            raise TypeError(f"{self.name} has neither a file nor an earlier run.")
        logger.info("Running %s on %d cases.", self.name, len(cases))
        return measure(self.file, cases, folder, mirror=self.mirror, sliding_window=self.sliding_window)


@dataclass(frozen=True)
class Comparison:
    """The facts, as the report's JSON holds them, and the files that its pictures need."""

    facts: dict[str, Any]
    cases: Sequence[Case]
    masks: list[tuple[str, Mapping[str, Path]]]
    structures: Structures


def compare(
    contenders: Sequence[Contender],
    cases: Sequence[Case],
    references: Mapping[str, Path] | None,
    scratch: Path,
    *,
    tolerance: float | None = None,
    notes: Sequence[str] = (),
) -> Comparison:
    """Run and score each contender. The first is the baseline and, without `references`, also the reference.

    Args:
        contenders: Two or more.
        cases: The scans.
        references: Each case's label file.
        scratch: Where the masks go.
        tolerance: The Dice points that a model may lose against the baseline.
        notes: Caveats to show with the verdict.
    """
    specs = [contender.spec for contender in contenders]
    structures = Structures.from_labels(specs[0].labels)
    for contender, spec in zip(contenders, specs):
        labels = [{"labels": list(Structures.from_labels(side.labels).members.values())} for side in (specs[0], spec)]
        if found := differences(labels[0], labels[1], (contenders[0].name, contender.name)):
            raise DPUError(f"The models segment different things:{found}")
    if tolerance is None:
        tolerance = AGREEMENT_TOLERANCE if references is None else DICE_TOLERANCE
    runs = [contender.run(cases, scratch / str(index)) for index, contender in enumerate(contenders)]
    names = list(structures.members)
    scores = [score_files(references or runs[0].masks, run.masks, structures, quiet=run is not runs[0]) for run in runs]
    models = [
        {
            "name": contender.name,
            **{key: spec.about[key] for key in ("parameters", "macs", "precision")},
            "mirrored": contender.mirror and bool(spec.mirror_axes),
            "file_bytes": contender.file.stat().st_size if isinstance(contender.file, Path) else None,
            "seconds_per_scan": run.seconds / len(cases),
            "peak_bytes": run.peak_bytes,
            "scores": summarise(scored, names),
            "case_dice": _case_dice(scored, names),
        }
        for contender, spec, run, scored in zip(contenders, specs, runs, scores)
    ]
    for model, scored in zip(models[1:], scores[1:]):
        model |= judge(scored, scores[0], names, tolerance)
    leaks = [
        f"{c.name}: validation {s.about['validation']}." for c, s in zip(contenders, specs) if "validation" in s.about
    ]
    facts = {
        "measure": "agreement" if references is None else "dice",
        "tolerance": tolerance,
        "passed": all(model["verdict"] == "pass" for model in models[1:]),
        "notes": [*notes, *leaks],
        "hardware": processor(),
        "labels": {name: list(members) for name, members in structures.members.items()},
        "conventions": conventions(2.0),
        "models": models,
    }
    masks = [(contender.name, run.masks) for contender, run in zip(contenders, runs)]
    return Comparison(facts, cases, [("Reference", references), *masks] if references else [*masks], structures)


def judge(scores: Scores, baseline: Scores, names: Sequence[str], tolerance: float) -> dict[str, Any]:
    """A model's paired differences in Dice from the baseline, and its verdict with the reason."""
    scans, ours, theirs = scan_numbers(scores), table(scores, names, "dice"), table(baseline, names, "dice")
    overall = estimates(ours, theirs, scans=scans)[-1]
    # A structure that the baseline rightly finds nowhere has no Dice, but a model that invents it does lose.
    each = estimates(ours, np.where(np.isnan(theirs).all(0), 1, theirs), scans=scans)[:-1]
    shown = ~np.isnan(ours)  # A scan that shows nothing is no evidence.
    telling = len(set(scans[shown.any(1)]))
    losses = {name: Loss.of(one, len(set(scans[rows]))) for name, one, rows in zip(names, each, shown.T)}
    outcome, reason = verdict(Loss.of(overall, telling), losses, tolerance)
    return {
        "dice_difference": {"mean": overall, "structures": dict(zip(names, each))},
        "telling_cases": telling,
        "verdict": outcome,
        "reason": reason,
    }


def _case_dice(scores: Scores, names: Sequence[str]) -> dict[str, float | None]:
    rows = (means(row[None])[-1] for row in table(scores, names, "dice"))
    return {case: None if np.isnan(dice) else float(dice) for case, dice in zip(scores, rows)}
