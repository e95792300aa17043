"""A training step on ACDC and on head and neck, with stored MAVKD beside the same step with no teacher."""

import contextlib
import shutil
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from measuring import ACDC, HEAD_NECK, TEACHER, call, process, run_chosen, trained
from nnunetv2.paths import nnUNet_preprocessed

from nnunet_dpu.devices import tune
from nnunet_dpu.distillation.passes import Passes
from nnunet_dpu.files import read_json
from nnunet_dpu.trained.folds import open_teacher
from nnunet_dpu.trained.location import locate
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFast, nnUNetTrainerDPUFastMAVKD
from nnunet_dpu.workflows.environment import variables

CPU, CASES, ROUNDS, STEPS = torch.device("cpu"), 8, 7, 6


def steps(work: Path, dataset: Path, configuration: str, teacher: Path | str) -> dict[str, Any]:
    """Medians over rounds in which the two take turns. Drawing the batch is part of a step."""
    shutil.rmtree(work)
    tune(CPU)
    plans, description = (
        read_json(Path(nnUNet_preprocessed, dataset.name, f"{name}.json")) for name in ("nnUNetPlans", "dataset")
    )
    plans["configurations"][configuration]["dpu"] = {"teacher_share": 1e-9, "inherit": False, "augmentation": 0.6}
    trainers = {}
    for name, kind in {"alone": nnUNetTrainerDPUFast, "mavkd": nnUNetTrainerDPUFastMAVKD}.items():
        with variables(nnUNet_results=work), contextlib.redirect_stdout(None):
            trainers[name] = trainer = kind(plans, configuration, 0, description, CPU)
            split = [part[:CASES] for part in trainer.do_split()]
            trainer.do_split = lambda split=split: split
            if name == "mavkd":
                trainer.teacher = open_teacher(locate(trained(work, teacher) if isinstance(teacher, str) else teacher))
            trainer.on_train_start()
    result = {}
    for phase, crops in {"crops": True, "patches": False}.items():
        seconds: dict[str, list[float]] = {name: [] for name in trainers}
        for first in range(0, ROUNDS * STEPS, STEPS):
            for name, trainer in trainers.items():
                start = time.perf_counter()
                for step in range(first, first + STEPS):
                    trainer.stepper(*trainer.batches.for_step(step, crops=crops), step=step, learning_rate=1e-3)
                seconds[name].append((time.perf_counter() - start) / STEPS)
        medians = {name: round(statistics.median(values), 4) for name, values in seconds.items()}
        result[phase] = medians | {"ratio": round(medians["mavkd"] / medians["alone"], 3)}
    return result


def teacher_engines(work: Path) -> dict[str, Any]:
    """Seconds for one window of the stock teacher, in each engine that could make its pass."""
    tune(CPU)
    teacher = open_teacher(locate(TEACHER))
    result = {"export": process("nnunet-dpu", "export", TEACHER, "-o", work / "model.onnx")["seconds"]}
    for name, mixed in {"torch": True, "torch_fp32": False}.items():
        examiner = Passes(teacher=teacher, device=CPU, mixed_precision=mixed).examiner()
        result[name] = round(statistics.median(examiner.seconds_a_window() for _ in range(ROUNDS)), 4)
    session = onnxruntime.InferenceSession(work / "model.onnx")
    window = np.zeros((1, 1, *teacher.setup.configuration.patch_size), np.float32)
    return result | {"onnxruntime": call(lambda: session.run(None, {"image": window}), ROUNDS)}


RUNS = {
    "teacher_engines": teacher_engines,
    "acdc_step": partial(steps, dataset=ACDC, configuration="2d", teacher=TEACHER),
    "head_neck_step": partial(steps, dataset=HEAD_NECK, configuration="3d_fullres", teacher="head_neck_teacher"),
}

if __name__ == "__main__":
    run_chosen("step", RUNS, __doc__)
