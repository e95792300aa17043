"""Making a model's input channels from the files of a case."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.scans.grid import check_size
from nnunet_dpu.scans.scan import Scan


def as_model_takes(scans: Sequence[Scan], spec: ModelSpec) -> list[Scan]:
    """Settle whether a TIFF's third axis holds slices or channels. nnU-Net's two readers of TIFF differ on that.

    Neither reads ImageJ's calibration, so that counts only for a model that was trained with a spacing.
    """
    spaced = spec.reader != "pixels" and spec.native_spacing[1:] != [1, 1]

    def settled(scan: Scan) -> Scan:
        if (other := scan.alternative) is None:
            return scan
        if spec.reader == "pixels":
            return other if other.components == len(spec.channels) - len(scans) + 1 > 1 else scan
        return other if other.axes == 3 else scan

    return [replace(one, grid=one.calibrated) if spaced and one.calibrated else one for one in map(settled, scans)]


def read_channels(scans: Sequence[Scan], spec: ModelSpec) -> np.ndarray:
    """The voxels as (frame, channel, z, y, x), on the first file's grid."""
    wanted, first = len(spec.channels), scans[0]
    check_size([sum(scan.frames * scan.components for scan in scans), *first.grid.shape], "Its header claims")
    # As in nnU-Net, a fourth axis holds channels if that is what the model lacks.
    stacked = first.frames > 1 and sum(scan.frames * scan.components for scan in scans) == wanted
    parts = []
    for index, scan in enumerate(scans):
        try:
            turn = scan.grid.turn_onto(first.grid) if index else None
            if scan.frames != first.frames and not stacked:
                raise DPUError(f"it has {scan.frames} frames, not {first.frames}")
        except DPUError as error:
            raise DPUError(f"Channel {_channel(index, spec)} is not on the grid of channel 0000: {error}.") from None
        voxels = scan.load() if turn is None else turn(scan.load())
        if stacked:
            voxels = voxels.reshape(1, -1, *voxels.shape[2:])
        parts.append(plain_colours(voxels, wanted - len(scans) + 1) if scan.is_colour and not stacked else voxels)
    voxels = np.concatenate(parts, 1) if len(parts) > 1 else parts[0]
    if (found := voxels.shape[1]) != wanted:
        missing = f" Channel {_channel(found, spec)} is missing." if found == len(scans) < wanted else ""
        raise DPUError(f"It has {found} channel{'s' * (found > 1)}, and the model takes {wanted}.{missing}")
    return voxels


def plain_colours(voxels: np.ndarray, wanted: int) -> np.ndarray:
    """Drop what a picture's format added to `wanted` channels: an opaque alpha, and copies of grey."""
    if wanted < voxels.shape[1] in (2, 4) and voxels[:, -1].min() == voxels[:, -1].max() > 0:
        voxels = voxels[:, :-1]
    if wanted < voxels.shape[1] == 3 and (voxels[:, 1:] == voxels[:, :1]).all():
        voxels = voxels[:, :1]
    return voxels


def _channel(index: int, spec: ModelSpec) -> str:
    return f"{index:04d}" + (f" ({spec.channels[index]['name']})" if index < len(spec.channels) else "")
