"""Distil an ACDC teacher through nnU-Net's own commands, then segment the test scans with both predictors.

Needs nnU-Net's three variables, `Dataset027_ACDC` in `nnUNet_raw` (see `nnunet-dpu convert`), and a 2d teacher of
fold 0 in `nnUNet_results`. Run again, it resumes.
"""

import argparse
import os
import subprocess
from pathlib import Path

from nnunet_dpu.files import read_json, write_json

DATASET = "Dataset027_ACDC"
SETTINGS = {
    "nnUNetTrainerDPUFastMAVKD": {"augmentation": "strong", "teacher_interval": 8},
    "nnUNetTrainerDPUMAVKD": {"epochs": 8, "teacher_interval": 8},
}


def run(*command: object) -> None:
    print("$", *command, flush=True)
    subprocess.run(list(map(str, command)), check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=SETTINGS)
    parser.add_argument("output", type=Path, help="a folder for the exported model, masks and scores")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    trainer, output = options.trainer, options.output
    raw, preprocessed, results = (
        Path(os.environ[f"nnUNet_{kind}"], DATASET) for kind in ("raw", "preprocessed", "results")
    )

    if not (preprocessed / "gt_segmentations").exists():  # nnU-Net writes that last.
        run("nnUNetv2_plan_and_preprocess", "-d", 27, "-c", "2d")
    plans = read_json(preprocessed / "nnUNetPlans.json")
    plans["configurations"]["2d"]["dpu"] = SETTINGS[trainer]
    write_json(preprocessed / "nnUNetPlans.json", plans)
    run("nnUNetv2_train", 27, "2d", 0, "-tr", trainer, "-device", options.device, "--c")

    scans, model = raw / "imagesTs", output / "model.onnx"
    run("nnunet-dpu", "export", results / f"{trainer}__nnUNetPlans__2d", "-o", model)
    run("nnunet-dpu", "predict", "-m", model, "-i", scans, "-o", output / "ours", "--keep-islands")
    # Neither side mirrors: nnunet-dpu does so only with --mirror.
    stock = ["-d", 27, "-c", "2d", "-f", 0, "-tr", trainer, "-device", options.device, "--disable_tta"]
    run("nnUNetv2_predict", "-i", scans, "-o", output / "stock", *stock)
    run("nnunet-dpu", "evaluate", raw / "labelsTs", output / "ours", "-o", output / "test")
    run("nnunet-dpu", "evaluate", output / "stock", output / "ours", "-o", output / "agreement")


if __name__ == "__main__":
    main()
