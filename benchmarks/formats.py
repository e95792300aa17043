"""Writing one mask of 512 × 512 × 300 voxels and 118 classes in each format, and reading it as `evaluate` does.

The mask is the model-labelled one of `torsos.py`, enlarged. Times are CPU seconds, and memory is what writing adds.
"""

import time
import tracemalloc
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pydicom
from many_classes import torsos
from measuring import STUDENT, run_chosen

from nnunet_dpu.evaluation.labels import read_mask
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.cases import only_case
from nnunet_dpu.runtime.outputs import ENDINGS, save_mask, written_as

SHAPE, CLASSES = (300, 512, 512), 118


def blank_series(folder: Path) -> Path:
    if not folder.exists():
        folder.mkdir()
        image = pydicom.Dataset()
        image.SOPClassUID, image.StudyInstanceUID, image.SeriesInstanceUID = pydicom.uid.CTImageStorage, "1.2", "1.3"
        image.ImageOrientationPatient, image.PixelSpacing = [1, 0, 0, 0, 1, 0], [0.8, 0.8]
        for z in range(SHAPE[0]):
            image.set_pixel_data(np.zeros(SHAPE[1:], np.uint8), "MONOCHROME2", 8)
            image.ImagePositionPatient = [0, 0, 1.5 * z]
            image.save_as(folder / f"{z}.dcm", enforce_file_format=True)
    return folder


def measure(work: Path, ending: str) -> dict[str, Any]:
    small = np.asarray(nibabel.load(next(torsos(work).glob("raw/*/labelsTr/*"))).dataobj, np.uint8).T
    mask = np.ascontiguousarray(small[np.ix_(*(np.arange(n) * m // n for n, m in zip(SHAPE, small.shape)))])[None]
    labels = {f"organ{label}": label for label in range(CLASSES)}
    spec = replace(Segmenter(STUDENT).spec, labels=labels, head_labels=list(range(CLASSES)))
    path = work / f"mask{ending}"
    case = written_as(only_case(blank_series(work.with_name("blank_series")), 1), path)
    scan = case.open()[0]
    tracemalloc.start()
    save_mask(case, scan, mask, spec, path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    start = time.process_time()
    save_mask(case, scan, mask, spec, path)
    written = time.process_time()
    same = np.array_equal(read_mask(path, scan.grid, Structures.from_labels(labels)), mask)
    return {
        "write_seconds": round(written - start, 2),
        "read_seconds": round(time.process_time() - written, 2),
        "peak_mb": round(peak / 1e6),
        "file_mb": round(path.stat().st_size / 1e6, 1),
        "same_mask": bool(same),
    }


if __name__ == "__main__":
    run_chosen("formats", {name: partial(measure, ending=ending) for name, ending in ENDINGS.items()}, __doc__)
