"""The paper's comparisons on ACDC, each network and method on the same schedule. Run again, it resumes.

Needs what `train.py` needs, with the dataset preprocessed. Writes `tables.md` and two overlay figures.
"""

import argparse
import os
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from nnunetv2.paths import nnUNet_results

from nnunet_dpu.evaluation.measurement import measure, processor
from nnunet_dpu.evaluation.overlays import overlays
from nnunet_dpu.runtime.cases import find_cases
from nnunet_dpu.workflows.trial import Trial

RAW = Path(os.environ["nnUNet_raw"], "Dataset027_ACDC")  # noqa: SIM112
SEEDS = (0, 1, 2)
AS_IN_THE_PAPER = {"teacher_interval": 1, "inherit": False}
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
    "No teacher": ({}, "89.76"),
    "KD": ({"method": "kd"}, ""),
    "MSKD": ({"method": "mskd"}, ""),
    "FNKD": ({"method": "fnkd"}, ""),
    "SPKD": ({"method": "spkd"}, ""),
    "AKD": ({"method": "akd"}, ""),
    "MAVKD": ({"method": "mavkd"}, "91.26"),
    "MAVKD, teacher projected": ({"method": "mavkd_projected"}, ""),
}


def result(options: argparse.Namespace, network: str, seed: int, **method: Any) -> dict[str, Any]:
    """Train, export and score one model, unless that has been done."""
    name = "_".join(map(str, [network, *method.values(), f"seed{seed}"]))
    folder = options.output / f"{250 * options.epochs}_steps" / name
    print(folder, flush=True)
    settings = {"network": network, "seed": seed, "epochs": options.epochs, "val_iterations_per_epoch": 1}
    trial = Trial(
        dataset=RAW.name,
        configuration="2d",
        settings=settings | (AS_IN_THE_PAPER | method if method else {}),
        teacher=options.teacher if method else None,
        test=True,
    )
    return trial.run(folder) | {"folder": folder}


def costs(run: dict[str, Any]) -> list[str]:
    """Parameters, multiply-accumulates, and the median milliseconds a test scan, from files to files in fp32."""
    cases, folder = find_cases(RAW / "imagesTs", 1), run["folder"]
    seconds = statistics.median(measure(folder / "model.onnx", cases, folder / "masks").seconds for _ in range(3))
    return [f"{run['parameters'] / 1e6:.2f}", f"{run['macs'] / 1e9:.2f}", f"{1000 * seconds / len(cases):.0f}"]


def quality(runs: list[dict[str, Any]]) -> list[str]:
    """Dice by class, mean Dice with its spread over seeds, mIoU and HD95."""

    def values(part: str | None, metric: str, scale: int = 100) -> list[float]:
        parts = (run["test"]["structures"][part] if part else run["test"]["mean"] for run in runs)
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
    folders = [RAW / "labelsTs", *(run["folder"] / "masks" for run in runs.values())]
    for row, (panels, case) in enumerate(zip(figure.subplots(3, len(runs) + 1), cases[:: len(cases) // 3])):
        masks = [folder / f"{case.name}.nii.gz" for folder in folders]
        for panel, title, picture in zip(panels, ["Reference", *runs], overlays(case, masks)[1]):
            panel.imshow(picture)
            panel.set_axis_off()
            panel.set_title("" if row else title, fontsize=8)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--epochs", type=int, default=3, help="of 250 steps")
    parser.add_argument("--teacher", type=Path, help="a model folder; by default the one in nnUNet_results")
    options = parser.parse_args()
    options.teacher = options.teacher or Path(nnUNet_results, RAW.name, "nnUNetTrainer__nnUNetPlans__2d")
    networks = {title: result(options, network, 0) for title, (network, _) in NETWORKS.items()}
    methods = {
        title: [result(options, "fast", seed, **method) for seed in SEEDS] for title, (method, _) in METHODS.items()
    }

    scores = ["RV", "MYO", "LV", "Dice", "mIoU", "HD95, mm", "The paper's Dice"]
    first = markdown(
        ["Network", *scores, "Parameters, M", "GMAC", "ms a scan"],
        [[title, *quality([run]), NETWORKS[title][1], *costs(run)] for title, run in networks.items()],
    )
    second = markdown(
        ["Method", *scores, "Training, s"],
        [
            [title, *quality(runs), METHODS[title][1], f"{statistics.median(run['seconds'] for run in runs):.0f}"]
            for title, runs in methods.items()
        ],
    )
    text = f"{250 * options.epochs} steps each. Prediction on {processor()}.\n\n{first}\n{second}"
    (options.output / "tables.md").write_text(text, encoding="utf-8")
    print(text)
    draw(networks, options.output / "networks.png")
    draw({title: runs[0] for title, runs in methods.items()}, options.output / "methods.png")


if __name__ == "__main__":
    main()
