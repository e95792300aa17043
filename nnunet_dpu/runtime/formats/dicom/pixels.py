"""Pixel values, through highdicom. Also a plugin for pydicom, whose own decoder of lossless JPEG is under the GPL."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.pixels import get_decoder

from nnunet_dpu.runtime.formats.scan import reading
from nnunet_dpu.runtime.grid import check_size

_PLUGIN = "nnunet-dpu"
_CODECS = {
    **dict.fromkeys([uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1], "jpeg_decode"),
    **dict.fromkeys([uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K], "jpeg2k_decode"),
}
"""The functions of imagecodecs for what highdicom's dependencies cannot decode."""
_SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
"""Of a file that does not name its own, by whether it is implicit and little-endian."""


def read_pixels(path: Path, indices: Sequence[int]) -> np.ndarray:
    """Frames (index, y, x) in the modality's units, with bright as high. Padding is NaN."""
    with reading(path):
        tags = pydicom.dcmread(path, force=True)
        if not tags.file_meta.get("TransferSyntaxUID"):
            tags.file_meta.TransferSyntaxUID = _SYNTAXES[tags.original_encoding]  # type: ignore[index]
        if "PixelData" not in tags:
            raise ValueError("no pixel data")
        check_size([int(tags.get("NumberOfFrames") or 1), tags.Rows, tags.Columns], f"{path.name} claims")
        stored = tags.pixel_array.reshape(-1, tags.Rows, tags.Columns)[indices]
        values = _image(tags, stored, indices).get_frames(dtype=np.float32, apply_real_world_transform=False)
        if (padding := tags.get("PixelPaddingValue")) is not None:
            limit = tags.get("PixelPaddingRangeLimit")
            low, high = np.sort(np.array([padding, padding if limit is None else limit]).astype(stored.dtype))
            values[(low <= stored) & (stored <= high)] = np.nan
        return values


def _image(tags: Dataset, stored: np.ndarray, indices: Sequence[int]) -> highdicom.Image:
    """Decoded frames with only what gives them their values.

    highdicom refuses a file that is big-endian, or lax in tags that pixels do not need, and leaves unused bits set.
    """
    image = tags.group_dataset(0x0028)
    image.file_meta = pydicom.FileMetaDataset()
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    image.SOPClassUID, image.NumberOfFrames = uid.EnhancedMRImageStorage, len(stored)
    image.PixelData = stored.astype(stored.dtype.newbyteorder("<"), copy=False).tobytes()
    if own := tags.get("PerFrameFunctionalGroupsSequence"):
        image.PerFrameFunctionalGroupsSequence = [own[index].group_dataset(0x0028) for index in indices]
    if shared := tags.get("SharedFunctionalGroupsSequence"):
        image.SharedFunctionalGroupsSequence = [shared[0].group_dataset(0x0028)]
    return highdicom.Image.from_dataset(image, copy=False)


def is_available(syntax: str) -> bool:
    """Asked by pydicom of a plugin."""
    return syntax in _CODECS


def decode(frame: bytes, runner: Any) -> bytes:
    """Called by pydicom, which corrects the sign."""
    import imagecodecs

    return getattr(imagecodecs, _CODECS[runner.transfer_syntax])(frame).astype(runner.pixel_dtype).tobytes()


for _syntax in _CODECS:
    get_decoder(_syntax).add_plugin(_PLUGIN, (__name__, "decode"))
