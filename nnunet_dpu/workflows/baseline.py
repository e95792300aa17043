"""The teacher's side of `distill`'s comparison. It runs before training, so the budget knows what is left."""

import math
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnunet_dpu.evaluation.comparison import MIN_CASES, Contender
from nnunet_dpu.evaluation.measurement import Measurement
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.runtime.batch import mask_path
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.channels import read_channels
from nnunet_dpu.runtime.engine import Engine, usable_cores
from nnunet_dpu.runtime.preparation import prepare
from nnunet_dpu.runtime.spec import ModelSpec, read_model
from nnunet_dpu.runtime.tiling import plan_windows

RECORD = "baseline.json"
MAX_COMPARED = 40


def run_baseline(
    model: Path, spec: ModelSpec, cases: Sequence[Case], folder: Path, seconds: float
) -> tuple[Contender, Sequence[Case]]:
    """Run the exported teacher on as many of `cases` as fit in `seconds`, unless an earlier run did.

    It mirrors, as nnU-Net does, if that leaves enough cases for a verdict.
    """
    record = folder / RECORD
    if not record.exists():
        plain = seconds / _seconds_a_case(model, spec, cases[:MIN_CASES])
        mirror = plain / 2 ** len(spec.mirror_axes) >= min(MIN_CASES, len(cases))
        count = int(np.clip(plain / 2 ** len(spec.mirror_axes) if mirror else plain, 1, MAX_COMPARED))
        run = Contender("Teacher", model, mirror, sliding_window=True).run(cases[:count], folder)
        write_json(record, {"count": count, "mirror": mirror, "seconds": run.seconds, "peak_bytes": run.peak_bytes})
    facts = read_json(record)
    cases = cases[: facts["count"]]
    run = Measurement({case.name: mask_path(case, folder) for case in cases}, facts["seconds"], facts["peak_bytes"])
    return Contender("Teacher", model, facts["mirror"], sliding_window=True, measured=run), cases


def _windows(case: Case, spec: ModelSpec) -> int:
    with case.named_errors():
        scans = case.open()
        prepared = prepare(read_channels(scans, spec)[0], scans[0].grid, spec, case.name)
    return scans[0].frames * (
        math.prod(map(len, plan_windows(prepared.back.axes, spec, blend=True))) if prepared else 1
    )


def _seconds_a_case(model: Path, spec: ModelSpec, cases: Sequence[Case]) -> float:
    """One window's time, times the windows in a mean case: a large 3D teacher is too slow to try on a whole one."""
    windows = sum(_windows(case, spec) for case in cases) / len(cases)
    engine, patch = (
        Engine(read_model(model), device="cpu", threads=usable_cores()),
        np.zeros((1, len(spec.channels), *spec.patch), np.float32),
    )
    engine(patch)
    start = time.perf_counter()
    engine(patch)
    return (time.perf_counter() - start) * windows
