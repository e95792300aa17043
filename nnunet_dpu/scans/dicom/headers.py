"""What a DICOM file says about its slices. Classic files hold one, enhanced files many."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pydicom
from pydicom import Dataset
from pydicom.multival import MultiValue
from pydicom.tag import Tag

from nnunet_dpu.scans.scan import reading

LOCALISER = "a localiser"
LOCALISER_WORDS = re.compile(r"locali[sz]er|scout|topogram|surview|^(smart)?survey|pl(ane)?[ _]loc", re.IGNORECASE)
"""What scanners call them. MR scanners seldom set the standard's `LOCALIZER` flag."""
_GEOMETRY = {"ImagePositionPatient": 3, "ImageOrientationPatient": 6, "PixelSpacing": 2, "Rows": 1, "Columns": 1}
_GE_CREATOR, _GE_COMPONENT, _GE_COMPONENTS = 0x00430010, 0x0043102F, {1: "PHASE", 2: "REAL", 3: "IMAGINARY"}
_PHASE = {"P", "PHASE", "PHASE MAP", "I", "IMAGINARY"}


@dataclass(frozen=True, order=True)
class Series:
    """A series. `exam` is equal for those that share a patient and a study.

    The frame of reference does not count, since anonymisers may give each file its own.
    """

    number: int
    uid: str
    exam: tuple[str, ...]
    description: str = field(compare=False)


class Plane(NamedTuple):
    """What the slices of a stack share. `spacing` and `size` are (y, x)."""

    orientation: tuple[float, ...]
    spacing: tuple[float, ...]
    size: tuple[int, ...]


class Slice(NamedTuple):
    """One 2D image.

    Attributes:
        frame: Its index among the frames of its file.
        contrast: Echo time and number, b-value and image type. Images that differ in it are never time frames.
        phase: Its place in time, by the tags made for that. The last is the milliseconds since the R wave.
        acquired: Seconds since midnight, acquisition number and instance number.
    """

    path: Path
    frame: int
    uid: str
    series: Series
    plane: Plane
    position: tuple[float, ...]
    thickness: float
    contrast: tuple[float, float, float, str]
    phase: tuple[float, ...]
    acquired: tuple[float, ...]


class Unused(NamedTuple):
    """An image or file that goes into no mask. If `fails`, neither can the rest of its series."""

    path: Path
    series: Series | None
    reason: str
    fails: bool = False


def read_header(path: Path, *, localisers: bool = False) -> list[Slice | Unused]:
    """A file's slices, or why they are of no use, as `localisers` usually are. Raises if it is too damaged to tell."""
    with reading(path), pydicom.config.disable_value_validation():
        tags = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        kind = tags.file_meta.get("MediaStorageSOPClassUID") or tags.SOPClassUID
        if kind == pydicom.uid.MediaStorageDirectoryStorage:
            return []
        if "Image" not in kind.name and not (kind.is_private and "Rows" in tags and "ImagePositionPatient" in tags):
            if not tags:
                raise ValueError("it ends before its first tag")
            return [Unused(path, None, f"not a scan, but {kind.name.removesuffix(' Storage')}")]
        if max(tags.keys(), default=0) <= _tag("FrameOfReferenceUID"):
            raise ValueError("it ends before its series is known")
        frames = range(len(tags.get("PerFrameFunctionalGroupsSequence") or [None]))
        return [_read_slice(path, index, FrameTags(tags, index), kind.name, localisers) for index in frames]


class FrameTags:
    """A frame's tags: those of its own functional groups, then the shared ones, then the file's."""

    def __init__(self, tags: Dataset, index: int) -> None:
        own = tags.get("PerFrameFunctionalGroupsSequence")
        groups = [*tags.get("SharedFunctionalGroupsSequence", []), *([own[index]] if own else [])]
        self._tags = tags
        self._owners = {tag: item for group in groups for item in _items(group) for tag in item.keys()}  # noqa: SIM118

    def __call__(self, *keys: str | int) -> Any:
        """The first of these that has a value."""
        for tag in map(_tag, keys):
            if (element := self._owners.get(tag, self._tags).get(tag)) is not None and not element.is_empty:
                return element.value
        return None


def _items(groups: Dataset) -> list[Dataset]:
    public = (groups[tag] for tag in list(groups.keys()) if not tag.is_private)
    return [element.value[0] for element in public if element.VR == "SQ" and element.value]


def _read_slice(path: Path, index: int, get: FrameTags, kind: str, localisers: bool) -> Slice | Unused:
    exam = tuple(str(get(key)) for key in ("PatientID", "StudyInstanceUID"))
    description = str(get("SeriesDescription") or "")
    series = _series(int(get("SeriesNumber") or 0), str(get("SeriesInstanceUID")), exam, description)
    words = [*_values(get("FrameType", "ImageType")), *_values(get("ComplexImageComponent"))]
    if get("Modality") == "MR" and get(_GE_CREATOR) == "GEMS_PARM_01":
        words += [_GE_COMPONENTS[code] for code in _values(get(_GE_COMPONENT)) if code in _GE_COMPONENTS]
    if not localisers and ("LOCALIZER" in words or LOCALISER_WORDS.search(description)):
        return Unused(path, series, LOCALISER)
    if _PHASE & {*words}:
        return Unused(path, series, "phase or imaginary images")
    numbers = {key: tuple(map(float, _values(get(key)))) for key in _GEOMETRY}
    lacks = [
        key for key, count in _GEOMETRY.items() if len(numbers[key]) != count or not math.isfinite(sum(numbers[key]))
    ]
    if get("BitsAllocated") is None:
        return Unused(path, series, f"{path.name} is truncated: it ends before its pixels.", fails=True)
    fault = None
    if "MOSAIC" in words:
        fault = "is a Siemens mosaic, which is not read. Convert it to NIfTI, as dcm2niix does"
    elif not str(get("PhotometricInterpretation")).startswith("MONOCHROME"):
        fault = "is colour DICOM, which is not read"
    elif lacks:
        fault = f"has no geometry: it lacks {', '.join(lacks)}"
    elif int(get("NumberOfFrames") or 1) != len(get("PerFrameFunctionalGroupsSequence") or [None]):
        fault = "has frames with no position"
    if fault and "Secondary Capture" in kind and lacks:
        return Unused(path, None, "not a scan, but a screenshot")
    if fault and "DERIVED" in words and "MOSAIC" not in words:
        return Unused(path, series, "not a scan, but a derived picture")
    if fault:
        return Unused(path, series, f"{path.name} {fault}.", fails=True)

    def number(*keys: str) -> float:
        return float(next(iter(_values(get(*keys))), 0))

    position, orientation, spacing, rows, columns = numbers.values()
    echo = number("EffectiveEchoTime", "EchoTime"), number("EchoNumbers")
    return Slice(
        path,
        index,
        str(get("SOPInstanceUID")),
        series,
        _plane(orientation, spacing, (int(*rows), int(*columns))),
        position,
        number("SliceThickness") or 1.0,
        (*echo, number("DiffusionBValue"), " ".join(words[2:])),
        (
            number("TemporalPositionIndex", "TemporalPositionIdentifier"),
            number("NominalPercentageOfCardiacPhase"),
            number("NominalCardiacTriggerDelayTime", "TriggerTime"),
        ),
        (
            _seconds(str(get("FrameAcquisitionDateTime") or "")[8:] or str(get("AcquisitionTime") or "")),
            number("AcquisitionNumber"),
            number("InstanceNumber"),
        ),
    )


_tag = lru_cache(Tag)
# One object for equal values, since a cohort has millions of slices.
_series, _plane = lru_cache(256)(Series), lru_cache(256)(Plane)


def _values(value: Any) -> Sequence[Any]:
    return [] if value is None else value if isinstance(value, MultiValue | list) else [value]


def _seconds(time: str) -> float:
    """Of a time of day, which anonymisers may have replaced by anything."""
    match = re.match(r"(\d\d):?(\d\d):?(\d\d(\.\d+)?)", time)
    return int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3]) if match else 0.0
