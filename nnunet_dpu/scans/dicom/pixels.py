"""Pixel values. Also a plugin for pydicom, whose own decoder of lossless JPEG is under the GPL."""

from collections.abc import Iterable, Iterator
from importlib import import_module
from itertools import batched, groupby
from pathlib import Path
from typing import Any, NamedTuple

import highdicom
import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.pixels import get_decoder, pixel_array

from nnunet_dpu.scans.dicom.headers import FrameTags
from nnunet_dpu.scans.grid import check_size
from nnunet_dpu.scans.scan import reading

_PADDING = ("PixelPaddingValue", "PixelPaddingRangeLimit")
_MEANING = (
    *("Rows", "Columns", "SamplesPerPixel", "BitsAllocated", "BitsStored", "PixelRepresentation"),
    *("PhotometricInterpretation", "RescaleSlope", "RescaleIntercept", "ModalityLUTSequence", *_PADDING),
)
"""The tags that give stored numbers their values."""
_FRAMES_A_CALL = 16
"""A call to highdicom costs as much as reading a slice."""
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


class _Frame(NamedTuple):
    path: Path
    meaning: dict[str, Any]
    stored: np.ndarray


def read_pixels(sources: Iterable[tuple[Path, int]]) -> Iterator[np.ndarray]:
    """The given frame (y, x) of each file, in the modality's units and with bright as high. Padding is NaN."""
    for _, run in groupby(_decoded(sources), lambda frame: frame.meaning):
        for frames in batched(run, _FRAMES_A_CALL, strict=False):
            with reading(frames[0].path):
                values = _values(np.stack([frame.stored for frame in frames]), frames[0].meaning)
            yield from values


def _decoded(sources: Iterable[tuple[Path, int]]) -> Iterator[_Frame]:
    for path, wanted in groupby(sources, lambda source: source[0]):
        with reading(path):
            tags = pydicom.dcmread(path, force=True)
            if not tags.file_meta.get("TransferSyntaxUID"):
                tags.file_meta.TransferSyntaxUID = _SYNTAXES[tags.original_encoding]  # type: ignore[index]
            if "PixelData" not in tags:
                raise ValueError("no pixel data")
            shape = int(tags.get("NumberOfFrames") or 1), tags.Rows, tags.Columns
            check_size(shape, f"{path.name} claims")
            if tags.file_meta.TransferSyntaxUID in _CODECS:
                import_module("imagecodecs")  # If it is not installed, pydicom would make that look like damage.
            stored = pixel_array(tags).reshape(shape)
            for _, index in wanted:
                get = FrameTags(tags, index)
                yield _Frame(path, {key: value for key in _MEANING if (value := get(key)) is not None}, stored[index])


def _values(stored: np.ndarray, meaning: dict[str, Any]) -> np.ndarray:
    """Apply rescaling, look-up tables, inversion and padding."""
    if meaning["PhotometricInterpretation"] == "MONOCHROME2" and "ModalityLUTSequence" not in meaning:
        values = stored.astype(np.float32)  # By hand, since highdicom would double the time that a CT takes to read.
        values *= np.float32(meaning.get("RescaleSlope", 1))
        values += np.float32(meaning.get("RescaleIntercept", 0))
    else:
        values = _by_highdicom(stored, meaning)
    if limits := [meaning[key] for key in _PADDING if key in meaning]:
        padding = np.array(limits).astype(stored.dtype)  # Files give it with or without a sign.
        values[(padding.min() <= stored) & (stored <= padding.max())] = np.nan
    return values


def _by_highdicom(stored: np.ndarray, meaning: dict[str, Any]) -> np.ndarray:
    """For look-up tables and inversion.

    highdicom gets decoded frames and no other tags: it refuses a file that is big-endian or lax in tags that pixels
    do not need, and leaves unused bits set.
    """
    image = Dataset()
    for key in meaning.keys() - _PADDING:
        setattr(image, key, meaning[key])
    image.file_meta = pydicom.FileMetaDataset()
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    image.SOPClassUID, image.NumberOfFrames = uid.EnhancedMRImageStorage, len(stored)
    image.PixelData = stored.astype(stored.dtype.newbyteorder("<"), copy=False).tobytes()
    return highdicom.Image.from_dataset(image, copy=False).get_frames(dtype=np.float32)


def is_available(syntax: str) -> bool:
    """Asked by pydicom of a plugin."""
    return syntax in _CODECS


def decode(frame: bytes, runner: Any) -> bytes:
    """Called by pydicom, which corrects the sign."""
    import imagecodecs

    return getattr(imagecodecs, _CODECS[runner.transfer_syntax])(frame).astype(runner.pixel_dtype).tobytes()


for _syntax in _CODECS:
    get_decoder(_syntax).add_plugin("nnunet-dpu", (__name__, "decode"))
