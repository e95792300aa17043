"""The paper's comparisons on ACDC, each network and method on the same schedule. Run again, it resumes.

Needs what `train.py` needs, and in practice a GPU. Writes `tables.md` and two overlay figures.
"""

import argparse
import os
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from nnunet_dpu.evaluation.measurement import measure, processor
from nnunet_dpu.evaluation.overlays import overlays
from nnunet_dpu.evaluation.statistics import paired_gain
from nnunet_dpu.runtime.cases import find_cases
from nnunet_dpu.workflows.environment import variables
from nnunet_dpu.workflows.trial import Trial

RAW = Path(os.environ["nnUNet_raw"], "Dataset027_ACDC")  # noqa: SIM112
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
    "No teacher": (None, "89.76"),
    "MAVKD": ("mavkd", "91.26"),
    "MAVKD, teacher projected": ("mavkd_projected", ""),
    "KD": ("kd", ""),
    "MSKD": ("mskd", ""),
    "FNKD": ("fnkd", ""),
    "SPKD": ("spkd", ""),
    "AKD": ("akd", ""),
}
THE_PAIR = (None, "mavkd")
"""The paper's central comparison, which gets every seed. The other methods get one."""


def result(options: argparse.Namespace, network: str, seed: int, method: str | None = None) -> dict[str, Any]:
    """Train, export and score one model, unless that has been done."""
    folder = options.output / f"{250 * options.epochs}_steps" / f"{network}_{method or 'alone'}_seed{seed}"
    print(folder, flush=True)
    settings = {"network": network, "seed": seed, "epochs": options.epochs, "val_iterations_per_epoch": 1}
    trial = Trial(
        dataset=RAW.name,
        configuration="2d",
        settings=settings | (AS_IN_THE_PAPER | {"method": method} if method else {}),
        teacher=options.teacher if method else None,
        test=True,
    )
    with variables(nnUNet_compile="f"):  # Compiling would take longer than these trainings.
        return trial.run(folder) | {"folder": folder}


def gain(runs: list[dict[str, Any]], baselines: list[dict[str, Any]]) -> str:
    """In test Dice, with its interval over patients."""
    found = paired_gain(*([run["test"] for run in side] for side in (runs, baselines)), lambda case: case.split("_")[0])
    return "{:+.2f} ({:+.2f} to {:+.2f})".format(*(100 * value for value in (found["mean"], *found["ci95"])))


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
    parser.add_argument("--epochs", type=int, default=6, help="of 250 steps")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--teacher", type=Path, default=Path(__file__).with_name("teacher.pth"))
    options = parser.parse_args()
    seeds = range(options.seeds)
    networks = {title: [result(options, network, seed) for seed in seeds] for title, (network, _) in NETWORKS.items()}
    methods = {
        title: [result(options, "dpu", seed, method) for seed in (seeds if method in THE_PAIR else [0])]
        for title, (method, _) in METHODS.items()
    }

    scores = ["RV", "MYO", "LV", "Dice", "mIoU", "HD95, mm", "The paper's Dice", "Against DPU-Net alone"]
    rows = {
        title: [title, *quality(runs), (NETWORKS | METHODS)[title][1], gain(runs, networks["DPU-Net"])]
        for title, runs in (networks | methods).items()
    }
    first = markdown(
        ["Network", *scores, "Parameters, M", "GMAC", "ms a scan"],
        [rows[title] + costs(runs[0]) for title, runs in networks.items()],
    )
    second = markdown(["Method", *scores], [rows[title] for title in methods])
    text = f"{250 * options.epochs} steps each. Prediction on {processor()}.\n\n{first}\n{second}"
    (options.output / "tables.md").write_text(text, encoding="utf-8")
    print(text)
    for name, table in {"networks": networks, "methods": methods}.items():
        draw({title: runs[0] for title, runs in table.items()}, options.output / f"{name}.png")


if __name__ == "__main__":
    main()
