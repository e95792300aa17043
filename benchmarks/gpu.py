"""Training, resuming, `distill` and prediction on a GPU, beside stock nnU-Net on ACDC. It takes five minutes.

Prediction needs onnxruntime-gpu. `NNUNET_DPU_DEVICE=cpu` only tries the script itself, on a few steps and scans.
"""

import contextlib
import os
import shutil
import time
from pathlib import Path
from typing import Any

import torch
from measuring import ACDC, STUDENT, TEACHER, copies, dice, process, run_chosen
from nnunetv2.paths import nnUNet_preprocessed
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from prediction import ours, stock

from nnunet_dpu.distillation.selection import VARIABLE
from nnunet_dpu.files import read_json
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFastMAVKD
from nnunet_dpu.workflows.environment import variables

DEVICE = torch.device(os.environ.get("NNUNET_DPU_DEVICE", "cuda"))
STEPS, SCANS = (100, 40) if DEVICE.type == "cuda" else (1, 2)


def named(result: dict[str, Any]) -> dict[str, Any]:
    return result | {"device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu"}


def training(work: Path) -> dict[str, Any]:
    """Two epochs, and a third after resuming; neither side compiles. Our first run includes the teacher's pass."""
    shutil.rmtree(work)
    result = {}
    for name, kind in {"stock": nnUNetTrainer, "ours": nnUNetTrainerDPUFastMAVKD}.items():
        seconds = []
        for epochs in (2, 3):
            plans, dataset = (
                read_json(Path(nnUNet_preprocessed, ACDC.name, f"{n}.json")) for n in ("nnUNetPlans", "dataset")
            )
            with (
                variables(nnUNet_results=work, nnUNet_compile="f", **{VARIABLE: TEACHER}),
                contextlib.redirect_stdout(None),
            ):
                start = time.perf_counter()
                trainer = kind(plans | {"continue_training": False}, "2d", 0, dataset, DEVICE)
                trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = (
                    epochs,
                    STEPS,
                    1,
                )
                if DEVICE.type == "cpu":
                    trainer.do_split = lambda split=trainer.do_split: [part[:SCANS] for part in split()]
                if (final := Path(trainer.output_folder, "checkpoint_final.pth")).exists():
                    trainer.load_checkpoint(str(final.rename(final.with_name("checkpoint_latest.pth"))))
                trainer.run_training()
                seconds.append(round(time.perf_counter() - start, 1))
        begun, ended = (trainer.logger.get_value(f"epoch_{edge}_timestamps", step=1) for edge in ("start", "end"))
        result[name] = {
            "first_run": seconds[0],
            "resumed": seconds[1],
            "steps_a_second": round(STEPS / (ended - begun), 2),
        }
    return named(result)


def distill(work: Path) -> dict[str, Any]:
    """With no labels, in two minutes."""
    shutil.rmtree(work)
    scans, model = copies(ACDC / "imagesTr", work / "scans", 4 * SCANS), work / "model.onnx"
    run = process(
        "nnunet-dpu", "distill", TEACHER, "--images", scans, "--budget", "2m", "--device", DEVICE, "-o", model
    )
    ours(model, ACDC / "imagesTs", work / "masks", repeats=1)
    return named(run | {"test_dice": dice(ACDC / "labelsTs", work / "masks")})


def prediction(work: Path) -> dict[str, Any]:
    scans = copies(ACDC / "imagesTs", work / "scans", SCANS)
    return named(
        {
            "ours": ours(STUDENT, scans, work / "ours", "--device", str(DEVICE), repeats=3),
            "ours_on_the_cpu": ours(STUDENT, scans, work / "ours", repeats=3),
            "stock": stock(TEACHER, scans, work / "stock", "-device", str(DEVICE)),
        }
    )


if __name__ == "__main__":
    # `training` is last because a child's peak memory counts this process's, which it raises.
    run_chosen("gpu", {run.__name__: run for run in (prediction, distill, training)}, __doc__)
