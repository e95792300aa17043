"""Write the model and the CT that `prediction.py` only times, so that the weights may be random."""

import sys
from copy import deepcopy
from pathlib import Path

import nibabel
import numpy as np
import torch
from nnunetv2.paths import nnUNet_preprocessed
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_dpu.architectures.dpunet import DPUNet
from nnunet_dpu.export.exporter import export_model
from nnunet_dpu.files import read_json
from nnunet_dpu.trained.model import Setup, TrainedModel
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFast


def write_student(setup: Setup, path: Path) -> None:
    network = DPUNet(nnUNetTrainerDPUFast.plan(setup)[1].network, 1, len(setup.heads)).eval().requires_grad_(False)
    model = TrainedModel(setup, {"0": network}, "untrained", (0, 1, 2), leaked=False)
    export_model(model, path, precision="fp32", orientation="RAS")


def as_ct(setup: Setup) -> Setup:
    """Typical whole-body plans: a 128³ patch, six stages, 100 classes."""
    plans = deepcopy(setup.plans.plans)
    configuration = plans["configurations"]["3d_fullres"]
    configuration |= {
        "patch_size": [128] * 3,
        "spacing": [1.5, 0.85, 0.85],
        "normalization_schemes": ["CTNormalization"],
    }
    configuration["architecture"]["arch_kwargs"] |= {
        "kernel_sizes": [[3] * 3] * 6,
        "strides": [[1] * 3] + [[2] * 3] * 5,
    }
    plans["foreground_intensity_properties_per_channel"]["0"] = {
        "mean": 50,
        "std": 300,
        "percentile_00_5": -1000,
        "percentile_99_5": 1500,
    }
    labels = {"background": 0} | {f"organ{label}": label for label in range(1, 100)}
    return Setup(PlansManager(plans), "3d_fullres", setup.dataset | {"labels": labels})


def write_ct(path: Path) -> None:
    rng = np.random.default_rng(0)
    blocks = rng.integers(-1000, 1000, (16, 16, 10), np.int16).repeat(32, 0).repeat(32, 1).repeat(30, 2)
    nibabel.save(
        nibabel.Nifti1Image(blocks + rng.integers(40, size=blocks.shape, dtype=np.int16), np.diag([0.8, 0.8, 1.5, 1])),
        path,
    )


if __name__ == "__main__":
    output, source = Path(sys.argv[1]), Path(nnUNet_preprocessed, "Dataset004_Hippocampus")
    hippocampus = Setup(
        PlansManager(read_json(source / "nnUNetPlans.json")), "3d_fullres", read_json(source / "dataset.json")
    )
    torch.manual_seed(0)
    write_student(as_ct(hippocampus), output / "ct.onnx")
    write_ct(output / "ct.nii.gz")
