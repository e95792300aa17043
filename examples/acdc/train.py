"""Make one of this folder's teachers, or a student of `teacher.pth`, in OUTPUT. Run again, it resumes.

Needs nnU-Net's three variables, and `Dataset027_ACDC` (see `nnunet-dpu convert`) preprocessed for 2d.
"""

import argparse
import subprocess
from pathlib import Path
from typing import Any

import torch

from nnunet_dpu.trained.location import locate
from nnunet_dpu.workflows.trial import Trial

TEACHER = Path(__file__).with_name("teacher.pth")
SETTINGS: dict[str, dict[str, Any]] = {
    "teacher": {"width": [48, 96, 128], "batch_size": 32, "augmentation": "strong", "seed": 3},
    "small_teacher": {"width": [32, 64, 96], "seed": 3},
    "student": {"width": [16, 32, 48, 80], "augmentation": "strong", "method": "mavkd"},
}


def write_teacher(model: Path, target: Path) -> None:
    """A checkpoint that can teach but not resume: its convolutions in half precision, and no optimiser."""
    checkpoint = locate(model).load("0")
    weights = {name: each.half() if each.ndim > 1 else each for name, each in checkpoint["network_weights"].items()}
    kept = ("init_args", "trainer_name", "inference_allowed_mirroring_axes", "dpu")
    torch.save({key: checkpoint[key] for key in kept} | {"network_weights": weights}, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=SETTINGS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--minutes", type=float, required=True)
    options = parser.parse_args()
    folder, student = options.output / options.role, options.role == "student"
    settings = SETTINGS[options.role] | {"minutes": options.minutes}
    trial = Trial(
        dataset="Dataset027_ACDC", configuration="2d", settings=settings, teacher=TEACHER if student else None
    )
    result = trial.run(folder)
    print(f"{result['step']} steps, validation Dice {100 * result['validation']['mean']['dice']['mean']:.2f}")
    model = next(folder.glob(f"{trial.dataset}/nnUNetTrainer*"))
    if student:
        subprocess.run(["nnunet-dpu", "export", model, "-o", options.output / "model.onnx"], check=True)
    else:
        write_teacher(model, options.output / f"{options.role}.pth")


if __name__ == "__main__":
    main()
