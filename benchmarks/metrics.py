"""Our metrics beside MONAI's and nnU-Net's: `metrics.py REFERENCES PREDICTIONS`, and a generated large volume.

Both sides get arrays in memory. MONAI's one-hot encoding is not timed.
"""

import sys
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measuring import call, record
from monai import metrics as monai
from nnunetv2.evaluation.evaluate_predictions import compute_tp_fp_fn_tn

from nnunet_dpu.evaluation.folders import label_files, read_labels
from nnunet_dpu.evaluation.metrics import score_masks

Pair = tuple[np.ndarray, np.ndarray, tuple[float, ...]]


def compare(pairs: Iterable[Pair]) -> dict[str, Any]:
    ours = theirs = 0.0
    worst = np.zeros(4)
    for truth, guess, spacing in pairs:
        ours += call(lambda pair=(truth, guess, spacing): score_masks(*pair), 3)
        for label, score in score_masks(truth, guess, spacing).items():
            masks = [torch.from_numpy(labels == int(label))[None, None] for labels in (guess, truth)]
            start, options = time.perf_counter(), {"include_background": True, "spacing": spacing}
            monai.compute_dice(*masks), monai.compute_iou(*masks)
            hd95 = monai.compute_hausdorff_distance(*masks, percentile=95, **options).item()
            nsd = monai.compute_surface_dice(*masks, [2.0], **options).item()
            theirs += time.perf_counter() - start
            tp, fp, fn, _ = compute_tp_fp_fn_tn(masks[1].numpy(), masks[0].numpy())
            expected = [2 * tp / (2 * tp + fp + fn), tp / (tp + fp + fn), score.hd95 if score.miss else hd95, nsd]
            worst = np.maximum(worst, np.abs(np.array(score[:4]) - expected))
    return {
        "ours_seconds": round(ours, 3),
        "monai_seconds": round(theirs, 3),
        "speed_up": round(theirs / ours, 1),
        "largest_difference": dict(zip(("dice", "iou", "hd95", "nsd"), worst.tolist())),
    }


def folders(references: Path, predictions: Path) -> Iterable[Pair]:
    for name, file in label_files(references).items():
        truth, grid = read_labels(file)
        yield truth[0], read_labels(label_files(predictions)[name], grid)[0][0], grid.spacing


def organs() -> Iterable[Pair]:
    """15 ellipsoids in 512×512×300; in the prediction each is moved and resized by a few voxels."""
    rng, maps = np.random.default_rng(0), np.zeros((2, 300, 512, 512), np.uint8)
    for label in range(1, 16):
        centre, radii = rng.uniform(0.25, 0.75, 3) * maps.shape[1:], rng.uniform(15, 70, 3)
        for labels in maps:
            axes = zip(np.ogrid[:300, :512, :512], centre + rng.normal(0, 1.5, 3), radii + rng.normal(0, 1.5, 3))
            labels[sum((((grid - middle) / radius) ** 2).astype(np.float32) for grid, middle, radius in axes) < 1] = (
                label
            )
    yield maps[0], maps[1], (1.5, 0.8, 0.8)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    record("metrics", "acdc", compare(folders(Path(sys.argv[1]), Path(sys.argv[2]))))
    record("metrics", "512x512x300, 15 classes", compare(organs()))
