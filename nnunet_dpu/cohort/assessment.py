"""One scan's mask, volumes and review, in memory."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.cases import only_case
from nnunet_dpu.runtime.volumes import Volume, measure_volumes
from nnunet_dpu.scans.scan import Scan, scan_from_array

if TYPE_CHECKING:
    import SimpleITK


class Assessment(NamedTuple):
    """A mask as `Segmenter.segment_file` returns it, with what `volumes.csv` and `review.csv` would say of it."""

    mask: np.ndarray
    volumes: list[Volume]
    score: float | None
    flags: list[str]


def assess(
    segmenter: Segmenter,
    scan: str | os.PathLike[str] | np.ndarray | SimpleITK.Image,
    *channels: SimpleITK.Image,
    spacing: Sequence[float] | None = None,
    series: int | str | None = None,
    review: bool = True,
) -> Assessment:
    """Segment a scan, measure its mask and review it.

    Args:
        segmenter: The model.
        scan: What `segment_file`, `segment_image` or `segment_array` takes.
        channels: Further SimpleITK images, if the model takes several.
        spacing: For an array, as in `segment_array`.
        series: For a DICOM folder, as in `segment_file`.
        review: Without it, there is no second pass of the network, no score and no flag.
    """
    if isinstance(scan, np.ndarray) == (spacing is None):
        raise DPUError("An array needs a spacing, and nothing else takes one.")
    if isinstance(scan, str | os.PathLike):
        case = only_case(Path(scan), len(segmenter.spec.channels), series)
        with case.named_errors():
            return _assess(segmenter, case.open(segmenter.spec), case.name, review)
    if spacing is not None:
        return _assess(segmenter, [scan_from_array(scan, spacing)], "The scan", review)
    from nnunet_dpu.scans import itk

    return _assess(segmenter, [itk.scan_from_image(image) for image in (scan, *channels)], "The scan", review)


def _assess(segmenter: Segmenter, scans: Sequence[Scan], name: str, review: bool) -> Assessment:
    from nnunet_dpu.cohort.review import Reviewer

    reviewer = Reviewer(segmenter.spec, scans[0].grid) if review else None
    result = segmenter.segment_scans(scans, name=name, follower=reviewer)
    score, flags = reviewer.conclude(result.findings)[:2] if reviewer else (None, [])
    volumes = measure_volumes(result.mask, scans[0].grid, segmenter.spec)
    return Assessment(scans[0].natural(result.mask), volumes, score, flags)
