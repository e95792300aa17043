"""Measuring what a job's parts will cost, before any of them has run."""

import math
import time

import numpy as np
import torch

from nnunet_dpu.architectures.dpunet import DPUNet
from nnunet_dpu.runtime.engine import usable_cores
from nnunet_dpu.runtime.findings import geometry
from nnunet_dpu.trainers import ranks
from nnunet_dpu.trainers.planner import expected_minutes
from nnunet_dpu.workflows.distill.answering import Answering
from nnunet_dpu.workflows.distill.budget import Budget
from nnunet_dpu.workflows.distill.job import Inputs
from nnunet_dpu.workflows.distill.preprocessing import MAX_THREADS

SIZED_CASES = 8


def measure_budget(inputs: Inputs, answering: Answering, seconds: float, started: float) -> Budget:
    """From some headers, one window of the teacher and one crop of the student. All ranks get the same."""
    split, spec, examiner = inputs.split, inputs.spec, answering.passes.examiner()
    windows, voxels = [], []
    for case in [*split.validation[: SIZED_CASES // 2], *split.training][:SIZED_CASES]:
        with case.named_errors():
            scan = case.open(spec)[0]
            spacing, extent = geometry(scan.grid, spec)
        shape = (
            np.nan_to_num(extent / [spacing[0], *spec.spacing][-3:], nan=1).round().clip(1, 2048).astype(int).tolist()
        )
        windows.append(scan.frames * examiner.windows(shape))
        voxels.append(scan.frames * math.prod(shape))
    one_step = inputs.settings.model_copy(update={"minutes": None, "epochs": 1, "iterations_per_epoch": 1})
    return Budget(
        seconds=seconds,
        teacher_share=inputs.settings.teacher_share,
        teacher_case=ranks.agreed(examiner.seconds_a_window() * float(np.mean(windows)) / ranks.count()),
        student_case=ranks.agreed(_student_seconds_a_voxel(inputs) * float(np.mean(voxels))),
        step=60 * expected_minutes(one_step, inputs.plan, inputs.device),
        training=len(split.training),
        held_out=len(split.validation),
        answered=int(ranks.agreed(sum(map(answering.is_answered, [*split.validation, *split.training])))),
        preprocessing=ranks.agreed(_preprocessing_seconds(inputs, answering) if ranks.index() == 0 else 0),
        spent=ranks.agreed(time.monotonic() - started),
    )


def _preprocessing_seconds(inputs: Inputs, answering: Answering) -> float:
    """From the second of two labelled cases, since the first also loads the readers."""
    labels, seconds = inputs.split.labels, 0.0
    missing = [
        c for c in inputs.split.training if c.name in labels and answering.stored.stored(c, labels[c.name]) is None
    ]
    for case in missing[:2]:
        start = time.monotonic()
        answering.frames(case)
        seconds = time.monotonic() - start
    return seconds * len(missing[2:]) / min(usable_cores(), MAX_THREADS)


@torch.no_grad()
def _student_seconds_a_voxel(inputs: Inputs) -> float:
    """On the CPU in fp32, as export and the report will run it."""
    student = DPUNet(inputs.plan.network, len(inputs.spec.channels), len(inputs.spec.head_labels)).eval()
    image = torch.zeros(1, len(inputs.spec.channels), *inputs.plan.patch)
    student(image)
    start = time.monotonic()
    student(image)
    return (time.monotonic() - start) / math.prod(inputs.plan.patch)
