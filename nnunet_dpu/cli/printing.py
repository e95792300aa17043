"""Results, for a terminal."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from nnunet_dpu.runtime.spec import ModelSpec

T = TypeVar("T")


def progress(items: Iterable[T], total: int) -> Iterable[T]:
    """With a progress bar, if someone is watching."""
    if total < 2 or not sys.stderr.isatty():
        return items
    from tqdm import tqdm

    return tqdm(items, total=total, unit="scan")


def table(rows: Sequence[Sequence[str]]) -> None:
    """Aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def model(spec: "ModelSpec", path: Path) -> None:
    """An exported model."""
    about = spec.about
    rows = {
        "File": f"{path}, {path.stat().st_size / 1e6:.2f} MB",
        "Trained by": f"{about['trainer']}, {about['configuration']}, fold {' '.join(about['folds'])}",
        "Network": f"{about['parameters']:,} parameters, {about['macs'] / 1e9:.2f} GMAC a patch of {spec.patch}",
        "Precision": f"{about['precision']}: {about['precision_reason']}",
        "Channels": ", ".join(f"{channel['name']} ({channel['scheme']})" for channel in spec.channels),
        "Labels": ", ".join(f"{name} {value}" for name, value in spec.labels.items()),
        "Spacing": " × ".join(f"{step:.4g}" for step in spec.spacing),
        "Orientation": spec.orientation or "unknown: scans are taken as stored",
        "Validation": about.get("validation"),
    }
    table([[title, text] for title, text in rows.items() if text])


def summary(scores: dict[str, Any]) -> None:
    """The summary of an evaluation."""
    rows = [["", "Dice", "95% interval", "IoU", "HD95", "Surface Dice", "Misses"]]
    for name, each in [*scores["structures"].items(), ("Mean", scores["mean"])]:
        dice, iou, nsd = (_number(each[metric]["mean"], 100) for metric in ("dice", "iou", "nsd"))
        interval = " to ".join(_number(bound, 100) for bound in each["dice"]["ci95"] or ())
        rows.append([name, dice, interval, iou, _number(each["hd95"]["mean"]), nsd, str(each["misses"])])
    table(rows)
    print(f"{scores['cases']} cases. HD95 is {scores['conventions']['hd95']}.")


def comparison(facts: dict[str, Any], page: Path) -> None:
    """Models side by side."""
    measure = "Dice" if facts["measure"] == "dice" else f"Agreement with {facts['models'][0]['name']}"
    rows = [["", measure, "Seconds a scan", "File, MB", "Parameters", f"Within {facts['tolerance']:g}?"]]
    for each in facts["models"]:
        dice, size = _number(each["scores"]["mean"]["dice"]["mean"], 100), _number(each["file_bytes"], 1e-6)
        rows.append(
            [
                each["name"],
                dice,
                f"{each['seconds_per_scan']:.3f}",
                size,
                f"{each['parameters']:,}",
                each.get("verdict", ""),
            ]
        )
    print()
    table(rows)
    print(
        f"{facts['models'][0]['scores']['cases']} cases, on {facts['hardware']}.",
        *facts["notes"],
        f"Report: {page}",
        sep="\n",
    )


def _number(value: float | None, scale: float = 1) -> str:
    return "-" if value is None else f"{value * scale:.2f}"
