"""Checking an assumed orientation. A teacher that is shown a scan the wrong way round is unsure of what it sees."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from nnunet_dpu.distillation.examiner import Examiner
from nnunet_dpu.errors import DPUError
from nnunet_dpu.losses.answers import unpack
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.preparation import model_turn
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.workflows.distill.folder import logger
from nnunet_dpu.workflows.distill.preprocessing import prepared_frames

USUAL = ("LPS", "RAS", "LAS", "LPI")
CLEARLY = 1.5
"""So many times less doubt, on each of the scans that are tried."""
SCANS, SIDE = 2, 128


def check_orientation(examiner: Examiner, spec: ModelSpec, cases: Sequence[Case]) -> None:
    """Stop if the teacher is clearly surer of the scans in another orientation than in that of `spec`."""
    rivals = _distinct(spec, cases[0])
    for case in cases[:SCANS]:
        if not rivals:
            return
        logger.info(
            "The teacher's orientation is unknown. Trying %s beside %s on %s.",
            ", ".join(rivals),
            spec.orientation,
            case.name,
        )
        ours, *theirs = (doubt(examiner, replace(spec, orientation=code), case) for code in (spec.orientation, *rivals))
        rivals = [code for other, code in sorted(zip(theirs, rivals)) if CLEARLY * other < ours]
    if rivals:
        raise DPUError(
            f"The teacher does not seem to have been trained on scans that lie as yours do ({spec.orientation}): it is "
            f"far surer of them as {' or '.join(rivals)}. Give its training files' orientation, as in --orientation "
            f"{rivals[0]}. Take care with left and right, which this test can seldom tell apart."
        )


def doubt(examiner: Examiner, spec: ModelSpec, case: Case) -> float:
    """The probability that the teacher gives to second choices, for each voxel of foreground in the scan's middle."""
    for _, prepared in prepared_frames(case, spec):
        sizes = [max(size, SIDE) for size in spec.patch] if spec.stride else spec.patch
        excess = np.maximum(np.array(prepared.image.shape[1:]) - [8, *sizes][-3:], 0)
        middle = (
            slice(extra // 2, length - extra + extra // 2) for extra, length in zip(excess, prepared.image.shape[1:])
        )
        best = unpack(torch.from_numpy(examiner.answer(prepared.image[:, *middle]).best), len(spec.head_labels))
        if spec.regions:
            unsure, found = (-best.scores.abs()).sigmoid(), best.scores > 0
        else:
            unsure, found = best.scores.softmax(0)[1:], best.heads[0] > 0
        return float(unsure[unsure > 0.01].sum() + 1) / float(found.sum() + 1)
    return 1.0


def _distinct(spec: ModelSpec, case: Case) -> list[str]:
    """The usual orientations that would show the teacher something else. It cannot tell flips that it trained with."""
    with case.named_errors():
        grid = case.open(spec)[0].grid
    blind = [0] * (len(spec.patch) == 2) + [axis + 3 - len(spec.patch) for axis in spec.mirror_axes]
    views: dict[object, str] = {}
    for code in (str(spec.orientation), *USUAL):
        turn = model_turn(grid, replace(spec, orientation=code))
        views.setdefault((turn.order, *(flip for axis, flip in enumerate(turn.flips) if axis not in blind)), code)
    return list(views.values())[1:]
