"""A generated short-axis heart: shapes and noise, not anatomy."""

from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from nnunet_dpu.datasets.layout import LabelledScan, write_dataset


def phantom(rng: np.random.Generator, shape: tuple[int, int, int] = (80, 80, 6)) -> tuple[np.ndarray, np.ndarray]:
    """An image and its labels, (x, y, z): a bright pool in a dark ring, with a crescent beside it."""
    x, y, z = np.indices(shape)
    centre, angle = rng.uniform(0.42, 0.58, 2) * shape[:2], rng.uniform(0, 2 * np.pi)
    radius = rng.uniform(0.12, 0.16) * min(shape[:2]) * (1 - 0.3 * z / shape[2])
    left = np.hypot(x - centre[0], (y - centre[1]) * rng.uniform(0.9, 1.1)) / radius
    right = (
        np.hypot(x - centre[0] - 1.4 * radius * np.cos(angle), y - centre[1] - 1.4 * radius * np.sin(angle)) / radius
    )
    labels = np.select([left < 1, left < 1.5, right < 1.4], [3, 2, 1]).astype(np.uint8)
    tissue = 250 + 900 * gaussian_filter(rng.standard_normal(shape), (5, 5, 1))
    image = np.where(labels > 0, np.array([0, 480, 110, 540])[labels], tissue)
    image = gaussian_filter(image, (0.7, 0.7, 0)) + rng.normal(0, 25, shape)
    return (image.clip(1) * rng.uniform(0.7, 1.3)).astype(np.int16), labels


def write_phantom(folder: Path, *, train: int = 24, val: int = 8, test: int = 4) -> None:
    """A seeded dataset of phantoms with slightly different spacings."""
    rng = np.random.default_rng(0)
    scans = []
    for index in range(train + val + test):
        step, part = rng.uniform(1.4, 1.7), "train" if index < train else "val" if index < train + val else "test"
        scans.append(LabelledScan(f"phantom{index:03d}", part, *phantom(rng), np.diag([-step, -step, 8, 1])))  # type: ignore[arg-type]
    write_dataset(folder, scans, channel="phantom", labels=["RV", "MYO", "LV"])
