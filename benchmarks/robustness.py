"""The stock teacher and the example model on the ACDC validation scans, changed as other scanners might change them.

The changes are made on the scans' own grids, by other code than the training's augmentation.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from measuring import ACDC, STUDENT, TEACHER, dice, process, run_chosen
from scipy.ndimage import gaussian_filter

from nnunet_dpu.files import read_json

Change = Callable[[np.ndarray, np.ndarray, np.random.Generator], tuple[np.ndarray, np.ndarray]]


def noise(image: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rician, of 0.4 standard deviations."""
    real, imaginary = rng.normal(0, 0.4 * image.std(), (2, *image.shape))
    return np.hypot(image + real, imaginary), labels


def ghosting(image: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Every fourth line of k-space, but for the centre, at 40% of its strength."""
    axis = int(rng.integers(2))
    lines = np.moveaxis(np.fft.fft(image, axis=axis), axis, 0)
    lines[4::4] *= 0.4
    return np.abs(np.fft.ifft(np.moveaxis(lines, 0, axis), axis=axis)), labels


def blur(image: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A Gaussian of 1.5 pixels."""
    return gaussian_filter(image, (1.5, 1.5, 0)), labels


def bias_field(image: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The exponential of a cubic polynomial, with coefficients up to 0.5."""
    powers = np.indices((4, 4, 4)).sum(0)
    axes = (np.linspace(-1, 1, size) for size in image.shape)
    return image * np.exp(
        np.polynomial.polynomial.polygrid3d(*axes, rng.uniform(-0.5, 0.5, powers.shape) * (powers <= 3))
    ), labels


def tight_crop(image: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """To 15 pixels around the heart."""
    found = np.argwhere(labels)[:, :2]
    box = tuple(map(slice, np.maximum(found.min(0) - 15, 0), found.max(0) + 16))
    return image[box], labels[box]


def wide_field(image: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """64 more pixels of faintly noisy air on each side."""
    margins = [(64, 64), (64, 64), (0, 0)]
    wider = np.pad(image, margins)
    return wider + rng.rayleigh(0.02 * image.std(), wider.shape), np.pad(labels, margins)


def clean(image: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    return image, labels


def scores(work: Path, change: Change) -> dict[str, Any]:
    """Neither model mirrors or removes islands."""
    rng = np.random.default_rng(0)
    for name in read_json(ACDC / "splits_final.json")[0]["val"]:
        scan, labels = (
            nibabel.load(ACDC / f"imagesTr/{name}_0000.nii.gz"),
            nibabel.load(ACDC / f"labelsTr/{name}.nii.gz"),
        )
        changed = change(scan.get_fdata(), np.asarray(labels.dataobj, np.uint8), rng)
        for folder, voxels in zip(("scans", "labels"), (changed[0].astype(np.float32), changed[1])):
            (work / folder).mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels, scan.affine), work / folder / f"{name}.nii")
    if not (teacher := work.with_name("robustness_teacher.onnx")).exists():
        process("nnunet-dpu", "export", TEACHER, "-o", teacher)
    result = {}
    for name, model in {"teacher": teacher, "student": STUDENT}.items():
        process("nnunet-dpu", "predict", "-m", model, "-i", work / "scans", "-o", work / name, "--keep-islands")
        result[name] = dice(work / "labels", work / name)
    return result


if __name__ == "__main__":
    changes = (clean, noise, ghosting, blur, bias_field, tight_crop, wide_field)
    run_chosen("robustness", {change.__name__: partial(scores, change=change) for change in changes}, __doc__)
