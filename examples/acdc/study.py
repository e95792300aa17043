"""The paper's comparisons on ACDC, each network and method on the same schedule. Run again, it resumes.

Needs what `train.py` needs, with the dataset preprocessed. Writes `tables.md` and two overlay figures.
"""

import argparse
import contextlib
import os
import statistics
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunet_dpu.evaluation.comparison import processor
from nnunet_dpu.evaluation.folders import evaluate
from nnunet_dpu.evaluation.measurement import measure
from nnunet_dpu.evaluation.overlays import overlays
from nnunet_dpu.export.exporter import export_model
from nnunet_dpu.export.samples import Samples
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.runtime.cases import find_cases
from nnunet_dpu.trained.location import locate
from nnunet_dpu.trained.model import TrainedModel
from nnunet_dpu.trainers.variants import nnUNetTrainerDPU

RAW, PREPROCESSED = (Path(os.environ[f"nnUNet_{kind}"], "Dataset027_ACDC") for kind in ("raw", "preprocessed"))
SEEDS = (0, 1, 2)
# Each row's setting, and the Dice that the paper gives for it, where we know it.
NETWORKS = {
    "PocketU-Net": ("pocket", "88.49"),
    "DPU-Net-A": ("dpu_a", "88.83"),
    "DPU-Net": ("dpu", "89.76"),
    "DPU-Net Fast": ("fast", ""),
    "MobileNetV1": ("mobilenetv1", ""),
    "MobileNetV2": ("mobilenetv2", "89.08"),
    "ESPNet": ("espnet", ""),
}
METHODS = {
    "No teacher": (None, "89.76"),
    "KD": ("kd", ""),
    "MSKD": ("mskd", ""),
    "FNKD": ("fnkd", ""),
    "SPKD": ("spkd", ""),
    "AKD": ("akd", ""),
    "MAVKD": ("mavkd", "91.26"),
    "MAVKD, teacher projected": ("mavkd_projected", ""),
}


def result(output: Path, schedule: dict[str, Any], network: str, method: str | None, seed: int) -> dict[str, Any]:
    """Train, export and score one model on the test patients, unless that has been done."""
    name = f"study_{network}_{method}_{seed}_{schedule['epochs']}x{schedule['teacher_interval']}"
    folder = output / name
    if not (folder / "result.json").exists():
        print(name, flush=True)
        plans = deepcopy(read_json(PREPROCESSED / "nnUNetPlans.json"))
        settings = schedule | {"network": network, "method": method, "seed": seed}
        plans["configurations"][name] = {"inherits_from": "2d", "dpu": settings}
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        with contextlib.redirect_stdout(None):  # The trainer's log file has it all.
            trainer = nnUNetTrainerDPU(plans, name, 0, read_json(PREPROCESSED / "dataset.json"), device)
            maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
            trainer.run_training()
        model = TrainedModel.load(locate(Path(trainer.output_folder)))
        about = export_model(model, folder / "model.onnx", Samples(), precision="fp32", orientation="LPS").about
        cases = find_cases(RAW / "imagesTs", 1)
        seconds = measure(folder / "model.onnx", cases, folder / "masks").seconds / len(cases)
        scores = evaluate(RAW / "labelsTs", folder / "masks", folder)
        write_json(folder / "result.json", {"about": about, "seconds": seconds, "scores": scores})
    return read_json(folder / "result.json") | {"masks": folder / "masks"}


def quality(runs: list[dict[str, Any]]) -> list[str]:
    """Dice by class, mean Dice with its spread over seeds, mIoU and HD95."""

    def values(part: str | None, metric: str, scale: int = 100) -> list[float]:
        parts = (run["scores"]["structures"][part] if part else run["scores"]["mean"] for run in runs)
        return [scale * each[metric]["mean"] for each in parts]

    columns = [
        *(values(part, "dice") for part in ("RV", "MYO", "LV", None)),
        values(None, "iou"),
        values(None, "hd95", 1),
    ]
    cells = [f"{statistics.mean(column):.2f}" for column in columns]
    cells[3] += f" ± {statistics.stdev(columns[3]):.2f}" if len(runs) > 1 else ""
    return cells


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def draw(runs: dict[str, dict[str, Any]], path: Path) -> None:
    """Three test scans, with the reference and each model."""
    figure = Figure(figsize=(1.6 * (len(runs) + 1), 5.1), layout="constrained")
    cases = find_cases(RAW / "imagesTs", 1)
    for row, (panels, case) in enumerate(zip(figure.subplots(3, len(runs) + 1), cases[:: len(cases) // 3])):
        masks = [
            folder / f"{case.name}.nii.gz" for folder in (RAW / "labelsTs", *(run["masks"] for run in runs.values()))
        ]
        for panel, title, picture in zip(panels, ["Reference", *runs], overlays(case, masks)[1]):
            panel.imshow(picture)
            panel.set_axis_off()
            panel.set_title("" if row else title, fontsize=8)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--epochs", type=int, default=6, help="of 250 steps")
    parser.add_argument("--teacher-interval", type=int, default=8)
    options = parser.parse_args()
    schedule = {"epochs": options.epochs, "teacher_interval": options.teacher_interval, "val_iterations_per_epoch": 1}
    networks = {title: result(options.output, schedule, network, None, 0) for title, (network, _) in NETWORKS.items()}
    methods = {
        title: [result(options.output, schedule, "fast", method, seed) for seed in SEEDS]
        for title, (method, _) in METHODS.items()
    }

    scores = ["RV", "MYO", "LV", "Dice", "mIoU", "HD95, mm", "The paper's Dice"]
    first = markdown(
        ["Network", *scores, "Parameters, M", "GMAC", "Seconds a scan"],
        [
            [
                title,
                *quality([run]),
                NETWORKS[title][1],
                *(
                    f"{value:.3g}"
                    for value in (run["about"]["parameters"] / 1e6, run["about"]["macs"] / 1e9, run["seconds"])
                ),
            ]
            for title, run in networks.items()
        ],
    )
    second = markdown(
        ["Method", *scores], [[title, *quality(runs), METHODS[title][1]] for title, runs in methods.items()]
    )
    text = f"{250 * options.epochs} steps each, on {processor()}.\n\n{first}\n{second}"
    (options.output / "tables.md").write_text(text, encoding="utf-8")
    print(text)
    draw(networks, options.output / "networks.png")
    draw({title: runs[0] for title, runs in methods.items()}, options.output / "methods.png")


if __name__ == "__main__":
    main()
