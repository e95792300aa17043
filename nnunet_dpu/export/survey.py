"""What a model's training scans were like: their orientation, and the range that new scans are compared with."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.labels import read_labels
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.channels import read_channels
from nnunet_dpu.runtime.findings import Intensities, geometry, intensities
from nnunet_dpu.runtime.legend import structures_of
from nnunet_dpu.runtime.spec import ModelSpec, TrainingRange
from nnunet_dpu.runtime.volumes import label_counts, membership, voxel_volume
from nnunet_dpu.trained.dataset import Split

READ_VOXELS, READ_CASES = 2**29, 20
"""Every header is read. Scans and labels are read until there have been this many of both."""
logger = logging.getLogger(__name__)


def commonest_orientation(cases: Sequence[Case]) -> str | None:
    """Among a hundred or so of `cases`."""
    counts: Counter[str | None] = Counter()
    for case in cases[:: max(len(cases) // 100, 1)]:
        with case.named_errors():
            counts[case.open()[0].grid.orientation] += 1
    return counts.most_common(1)[0][0] if counts else None


def training_range(spec: ModelSpec, split: Split, fingerprint: Mapping[str, Any] | None) -> TrainingRange:
    """From the scans of `split`, or else from nnU-Net's dataset_fingerprint.json, or else from the plans."""
    known = spec.planned_range()
    measured, channels, volumes = _read(spec, split)
    if not measured and fingerprint and "spacings" in fingerprint and "shapes_after_crop" in fingerprint:
        spacings, shapes = (np.array(fingerprint[key])[:, spec.transpose] for key in ("spacings", "shapes_after_crop"))
        measured = [np.where(shape > 1, [steps, steps * shape], np.nan) for steps, shape in zip(spacings, shapes)]
        # Its shapes lack the zeros around each scan.
        whole = fingerprint.get("median_relative_size_after_cropping", 1) ** (-1 / 3)
        known["cases"] = len(measured)
        measured += [values * [[1], [whole]] for values in measured]
    else:
        known["cases"] = len(measured)
    if measured:
        known["spacing"], known["extent"] = ([_span(axis) for axis in part] for part in np.stack(measured, -1))
    for channel, found in enumerate(channels):
        if found:
            known["intensity"][channel] = dict(zip(Intensities._fields, map(_span, np.transpose(found))))  # type: ignore[arg-type]
    if volumes:
        *each, known["foreground"] = map(_span, np.transpose(volumes))
        known["volumes"] = dict(zip((one.name for one in structures_of(spec)), each))  # type: ignore[arg-type]
    return known


def _read(spec: ModelSpec, split: Split) -> tuple[list[np.ndarray], list[list[Intensities]], list[list[float]]]:
    """Each case's geometry, each channel's intensities, and each frame's volumes with the foreground's last."""
    table = membership(spec)
    table = np.vstack([table, table.any(0) & (np.arange(table.shape[1]) > 0)])
    measured, volumes, voxels = [], [], 0
    channels: list[list[Intensities]] = [[] for _ in spec.channels]
    cases = [*split.training, *split.validation]
    for count, index in enumerate(np.random.default_rng(0).permutation(len(cases))):
        case = cases[index]
        try:
            with case.named_errors():
                scans = case.open(spec)
                measured.append(geometry(scans[0].grid, spec))
                if count >= READ_CASES and voxels >= READ_VOXELS:
                    continue
                voxels += scans[0].frames * math.prod(scans[0].grid.shape)
                for found, values, channel in zip(channels, read_channels(scans, spec)[0], spec.channels):
                    found += filter(None, [intensities(values, channel["scheme"])])
                for frame in read_labels(split.labels[case.name])[0] if case.name in split.labels else ():
                    counts = label_counts(max(int(frame.max()) + 1, table.shape[1]), frame)[: table.shape[1]]
                    volumes.append(list(table @ counts * voxel_volume(scans[0].grid, spec)))
        except DPUError as error:
            logger.warning("Left out of the training range: %s", error)
    return measured, channels, volumes


def _span(values: np.ndarray) -> list[float] | None:
    values = values[~np.isnan(values)]
    return [float(f"{end:.5g}") for end in (values.min(), values.max())] if len(values) else None
