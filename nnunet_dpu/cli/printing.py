"""Results, for a terminal."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnunet_dpu.runtime.spec import ModelSpec


def progress[T](items: Iterable[T], total: int) -> Iterable[T]:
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


def model(spec: ModelSpec, path: Path) -> None:
    """An exported model."""
    from nnunet_dpu.runtime.findings import range_text

    about = spec.about
    names = {tuple(value) if isinstance(value, list) else (value,): name for name, value in spec.labels.items()}
    largest = ", ".join(names.get(tuple(step), "+".join(map(str, step))) for step in spec.keep_largest)
    rows = {
        "File": f"{path}, {path.stat().st_size / 1e6:.2f} MB",
        "Trained by": f"{about['trainer']}, {about['configuration']}, fold {' '.join(about['folds'])}",
        "Network": f"{about['parameters']:,} parameters, {about['macs'] / 1e9:.2f} GMAC a patch of {spec.patch}",
        "Precision": f"{about['precision']}: {about['precision_reason']}",
        "Channels": ", ".join(f"{channel['name']} ({channel['scheme']})" for channel in spec.channels),
        "Labels": ", ".join(f"{name} {value}" for name, value in spec.labels.items()),
        "Spacing": " × ".join(f"{step:.4g}" for step in spec.spacing),
        "Orientation": spec.orientation or "unknown: scans are taken as stored",
        "Trained on": spec.trained_on and range_text(spec, spec.trained_on),
        "Islands": f"only the largest component is kept of {largest}" if largest else "kept",
        "Validation": about.get("validation"),
    }
    table([[title, text] for title, text in rows.items() if text])
