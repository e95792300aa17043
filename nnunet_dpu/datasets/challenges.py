"""Importers for the paper's two datasets. Both split by patient."""

import re
from collections.abc import Iterator
from pathlib import Path

import nibabel
import numpy as np

from nnunet_dpu.datasets.layout import LabelledScan, Part, write_dataset
from nnunet_dpu.errors import DPUError
from nnunet_dpu.scans.nifti import stream
from nnunet_dpu.scans.scan import reading

ACDC_TEST_PATIENTS = (2, 3, 8, 9, 12, 14, 17, 24, 42, 48, 49, 53, 55, 64, 67, 79, 81, 88, 92, 95)
"""The list that nnFormer publishes. Every tenth patient validates, which is two from each disease group."""

SYNAPSE_ORGANS = {
    "aorta": 8,
    "gallbladder": 4,
    "left kidney": 3,
    "right kidney": 2,
    "liver": 6,
    "pancreas": 11,
    "spleen": 1,
    "stomach": 7,
}
"""With their values among the challenge's 13 labels. The other five become background."""


def convert_acdc(download: Path, output: Path) -> None:
    """From `training/patient001/{Info.cfg, patient001_frame01.nii.gz, patient001_frame01_gt.nii.gz}`: 70/10/20."""
    folders = sorted(f for f in download.rglob("patient[0-9][0-9][0-9]") if f.is_dir() and int(f.name[-3:]) <= 100)
    _require_distinct([folder.name for folder in folders], download, "training/patient001/Info.cfg")

    def scans() -> Iterator[LabelledScan]:
        for folder in folders:
            number, info = int(folder.name[-3:]), (folder / "Info.cfg").read_text(encoding="utf-8-sig")
            part: Part = "test" if number in ACDC_TEST_PATIENTS else "train" if number % 10 else "val"
            for phase in ("ED", "ES"):
                if not (frame := re.search(rf"^\s*{phase}\s*:\s*(\d+)\s*$", info, re.MULTILINE)):
                    raise DPUError(f"{folder / 'Info.cfg'} has no line such as '{phase}: 1'.")
                stem = f"{folder.name}_frame{int(frame[1]):02d}"
                image, affine = _read(folder / f"{stem}.nii.gz")
                yield LabelledScan(
                    f"{folder.name}_{phase}", part, image, _read(folder / f"{stem}_gt.nii.gz")[0], affine
                )

    write_dataset(output, scans(), channel="cineMRI", labels=["RV", "MYO", "LV"])


def convert_synapse(download: Path, output: Path) -> None:
    """From `Training/img/img0001.nii.gz` and `Training/label/label0001.nii.gz`: 20/10, with 8 organs.

    The paper does not list its cases. Every third one tests, and fold 0 validates on 2 of the other 20.
    """
    files = sorted(download.rglob("label/label[0-9][0-9][0-9][0-9].nii.gz"))
    _require_distinct([file.name for file in files], download, "Training/label/label0001.nii.gz")
    lookup = np.zeros(256, np.uint8)
    lookup[list(SYNAPSE_ORGANS.values())] = range(1, len(SYNAPSE_ORGANS) + 1)

    def scans() -> Iterator[LabelledScan]:
        for index, file in enumerate(files):
            image, affine = _read(file.parent.parent / "img" / file.name.replace("label", "img"))
            part: Part = "test" if index % 3 == 2 else "val" if index % 15 == 0 else "train"
            yield LabelledScan(f"case{file.name[5:9]}", part, image, lookup[_read(file)[0].astype(np.uint8)], affine)

    write_dataset(output, scans(), channel="CT", labels=SYNAPSE_ORGANS)


def _require_distinct(names: list[str], download: Path, example: str) -> None:
    if not names or len(set(names)) < len(names):
        raise DPUError(f"{download} should hold the unpacked download exactly once, with files such as {example}.")


def _read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Voxels, and an affine that agrees with `pixdim`, which ACDC's own does not."""
    with reading(path), stream(path, "rb") as file:
        image = nibabel.Nifti1Image.from_bytes(file.read())
        affine = image.affine.copy()
        affine[:3, :3] *= image.header.get_zooms()[:3] / np.linalg.norm(affine[:3, :3], axis=0)
        return np.asarray(image.dataobj), affine
