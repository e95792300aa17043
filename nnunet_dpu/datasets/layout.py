"""Writing a one-channel NIfTI dataset in nnU-Net's raw layout."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import nibabel
import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import write_json
from nnunet_dpu.scans.nifti import stream

Part = Literal["train", "val", "test"]


class LabelledScan(NamedTuple):
    """Voxels in the file's axis order, (x, y, z), and the part of the split that they belong to."""

    name: str
    part: Part
    image: np.ndarray
    labels: np.ndarray
    affine: np.ndarray


def write_dataset(folder: Path, scans: Iterable[LabelledScan], *, channel: str, labels: Iterable[str]) -> None:
    """Write `folder` whole or not at all, with the split as fold 0 of `splits_final.json`."""
    if folder.exists():
        raise DPUError(f"{folder} exists already. Name a new folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
        partial = Path(scratch, folder.name)
        parts: Mapping[Part, list[str]] = {"train": [], "val": [], "test": []}
        for scan in scans:
            if scan.image.shape != scan.labels.shape:
                raise DPUError(f"{scan.name} has shape {scan.image.shape}, but its labels have {scan.labels.shape}.")
            suffix = "Ts" if scan.part == "test" else "Tr"
            for kind, channel_mark, voxels in [
                ("images", "_0000", scan.image),
                ("labels", "", scan.labels.astype(np.uint8)),
            ]:
                (partial / f"{kind}{suffix}").mkdir(parents=True, exist_ok=True)
                with stream(partial / f"{kind}{suffix}" / f"{scan.name}{channel_mark}.nii.gz", "wb") as file:
                    file.write(nibabel.Nifti1Image(voxels, scan.affine).to_bytes())
            parts[scan.part].append(scan.name)
        description = {
            "channel_names": {"0": channel},
            "labels": {name: value for value, name in enumerate(["background", *labels])},
            "numTraining": len(parts["train"]) + len(parts["val"]),
            "file_ending": ".nii.gz",
        }
        write_json(partial / "dataset.json", description)
        write_json(partial / "splits_final.json", [{"train": parts["train"], "val": parts["val"]}])
        partial.rename(folder)
