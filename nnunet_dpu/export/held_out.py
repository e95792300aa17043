"""What export decides on held-out cases: which structures lose their islands, and whether INT8 is safe."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.folders import score_files
from nnunet_dpu.evaluation.labels import read_labels
from nnunet_dpu.evaluation.statistics import Scores, means, scan_numbers, table
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.export.graph import affordable_patch, pack
from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.batch import mask_path, segment_cases
from nnunet_dpu.runtime.islands import remove_islands, stages
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.scans import open_scan
from nnunet_dpu.trained.dataset import Split

MAX_HELD_OUT = 40
MIN_ISLAND_CASES = 5
"""In fewer, a structure that usually has several parts, as lesions do, may have one by chance."""
ISLAND_DICE_COST = 0.5
"""The Dice points that a structure may lose for a lower HD95."""
INT8_MEAN, INT8_STRUCTURE, INT8_CASE, INT8_STRUCTURE_IN_CASE = 0.1, 0.5, 1.0, 5.0
"""The Dice points that INT8 may lose."""


class Masks(NamedTuple):
    """Each held-out case's mask, and their scores."""

    files: Mapping[str, Path]
    scores: Scores


class HeldOut:
    """The first labelled validation cases of a split. Masks go into `scratch`."""

    def __init__(self, split: Split, spec: ModelSpec, scratch: Path) -> None:
        self.cases = [case for case in split.validation if case.name in split.labels][:MAX_HELD_OUT]
        self._labels, self._scratch = {case.name: split.labels[case.name] for case in self.cases}, scratch
        self._spec = replace(spec, patch=affordable_patch(spec), trained_on=None)
        self._structures = Structures.from_labels(spec.labels)

    def predict(self, graph: onnx.ModelProto, keep_largest: list[list[int]]) -> Masks:
        """Through the whole pipeline. One scan at a time, so that memory does not grow with the cores."""
        folder, model = Path(tempfile.mkdtemp(dir=self._scratch)), self._scratch / "candidate.onnx"
        model.write_bytes(pack(graph, replace(self._spec, keep_largest=keep_largest)))
        segmenter = Segmenter(model)
        for case in self.cases:
            (outcome,) = segment_cases(segmenter, [case], folder)
            if outcome.error:
                raise DPUError(outcome.error)
        files = {case.name: mask_path(case, folder) for case in self.cases}
        return Masks(files, score_files(self._labels, files, self._structures))

    def choose_islands(self, masks: Masks) -> tuple[list[list[int]], Masks]:
        """The structures that keep only their largest component, and `masks` after that.

        As in nnU-Net, each is tried in turn and must raise its mean Dice. A lower mean HD95 also counts, since small
        distant islands barely move Dice.
        """
        names = {members: name for name, members in self._structures.members.items()}
        steps = []
        for stage in stages(list(names)):
            tried = self._without_islands(masks, stage)
            chosen = [list(each) for each in stage if _gains(masks.scores, tried.scores, names[tuple(each)])]
            masks = tried if len(chosen) == len(stage) else self._without_islands(masks, chosen)
            steps += chosen
        return steps, masks

    def _without_islands(self, masks: Masks, steps: Sequence[Sequence[int]]) -> Masks:
        folder, changed = Path(tempfile.mkdtemp(dir=self._scratch)), dict[str, Path]()
        for name, file in masks.files.items() if steps else ():
            before = read_labels(file)[0]
            after = before.copy()
            for frame in after:
                remove_islands(frame, steps)
            if not np.array_equal(before, after):
                changed[name] = folder / f"{len(changed)}-{file.name}"
                open_scan(file).save(after, changed[name])
        scores = score_files({name: self._labels[name] for name in changed}, changed, self._structures)
        return Masks({**masks.files, **changed}, {**masks.scores, **scores})


def _gains(before: Scores, after: Scores, name: str) -> bool:
    present = table(before, [name], "reference_volume")[:, 0] > 0
    if len(set(scan_numbers(before)[present])) < MIN_ISLAND_CASES:
        return False
    dice, hd95 = (
        means(table(after, [name], key))[0] - means(table(before, [name], key))[0] for key in ("dice", "hd95")
    )
    return bool(dice > 0 or (hd95 < 0 and 100 * dice >= -ISLAND_DICE_COST))


def unseen(scores: Scores, names: Sequence[str]) -> list[str]:
    """The structures that no case has, on which INT8 therefore cannot be checked."""
    return [name for name in names if not any(name in case for case in scores.values())]


def judge_int8(fp32: Scores, int8: Scores, names: Sequence[str]) -> tuple[bool, str]:
    """Whether INT8 keeps the Dice in the mean, in each structure, in each case and in each pair of those, and why."""
    before, after = (100 * table(scores, names, "dice") for scores in (fp32, int8))
    # A structure that is rightly absent has no Dice. One that only INT8 finds must count against it.
    scored = ~(np.isnan(before) & np.isnan(after))
    loss = np.where(scored, np.nan_to_num(before, nan=100) - np.nan_to_num(after, nan=100), np.nan)
    *structures, mean = means(loss)
    losses = [
        (mean, INT8_MEAN, "in the mean"),
        (max(structures), INT8_STRUCTURE, f"on {names[int(np.argmax(structures))]}"),
        (np.nanmax(means(loss.T)[:-1]), INT8_CASE, "in one case"),
        (np.nanmax(loss), INT8_STRUCTURE_IN_CASE, f"on {names[int(np.nanargmax(loss)) % len(names)]} in one case"),
    ]
    for lost, limit, where in losses:
        if lost > limit:
            return False, f"INT8 loses {lost:.2f} Dice points {where}, and the limit is {limit}"
    return True, (
        f"INT8 moves Dice by {-mean:+.2f} points on {len(fp32)} cases: {-max(structures):+.2f} for the worst "
        f"structure, and {-losses[2][0]:+.2f} for the worst case"
    )
