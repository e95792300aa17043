"""Writing DICOM SEG through highdicom: binary segments that refer to their scan's images, with its patient's tags."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import highdicom
import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.valuerep import format_number_as_ds

from nnunet_dpu import __version__
from nnunet_dpu.errors import DPUError
from nnunet_dpu.scans.dicom.headers import FrameTags
from nnunet_dpu.scans.dicom.ordering import grouped
from nnunet_dpu.scans.dicom.seg import segment_label
from nnunet_dpu.scans.dicom.volume import DicomVolume
from nnunet_dpu.scans.grid import LPS_TO_RAS
from nnunet_dpu.scans.palette import Structure, colour
from nnunet_dpu.scans.scan import reading

MAX_BYTES = 2**32 - 2
"""Of pixels, in one DICOM file."""
_ONE_AT_A_TIME = threading.Lock()
"""A file is built in memory, by Python code that threads do not speed up."""
_MAKER = "nnunet-dpu"
_TISSUE = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
_AI = highdicom.sr.CodedConcept("123110", "DCM", "Artificial Intelligence")
_PATIENT = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex")
_STUDY = ("AccessionNumber", "StudyID", "StudyDate", "StudyTime")
_UIDS = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID")


class _Source(NamedTuple):
    """What a reference to a file needs."""

    kind: str
    instance: str
    series: str
    multiframe: bool


class SegWriter:
    """Writes the frames of one case as the instances of one new series.

    highdicom takes only a tidy source: one series, valid tags, and one image at each position. So it is given a
    stand-in for each slice, and the real images and patient are filled in afterwards.
    """

    def __init__(self, volume: DicomVolume, structures: Sequence[Structure]) -> None:
        self._volume, self._structures = volume, structures
        self._sources = [_source(file) for file in volume.files]
        file, frame = volume.sources[0, 0]
        with reading(volume.files[file]):
            self._tags = pydicom.dcmread(volume.files[file], stop_before_pixels=True, force=True)
            self._get = FrameTags(self._tags, frame)
        if not self._tags.get("StudyInstanceUID"):
            raise DPUError("It has no StudyInstanceUID, so a DICOM SEG could not join its study.")
        self._tags.SOPClassUID = uid.CTImageStorage  # By which highdicom looks up the patient's and the study's tags.
        self._series, self._space = uid.generate_uid(), self._tags.get("FrameOfReferenceUID") or uid.generate_uid()

    def save(self, mask: np.ndarray, frame: int, path: Path) -> None:
        """Write one time frame's mask (z, y, x)."""
        with _ONE_AT_A_TIME:
            try:
                self._built(mask, frame).save_as(path)
            except DPUError, OSError, MemoryError:
                raise
            except Exception as error:  # What highdicom and pydicom raise for a tag shares no base class.
                cause = str(error).partition("\n")[0]
                raise DPUError(f"Its tags do not make a valid DICOM SEG: {cause}") from error

    def _built(self, mask: np.ndarray, frame: int) -> Dataset:
        # Empty slices are left out. A file needs one, and highdicom would give an empty mask them all.
        filled = np.flatnonzero(mask.any((1, 2))).tolist()
        slices = filled or [0]
        count = len(self._volume.sources)
        segmentation = highdicom.seg.Segmentation(
            [self._stand_in(index) for index in slices],
            self._segments(mask, slices),
            "BINARY",
            [_description(number, one) for number, one in enumerate(self._structures, 1)],
            series_instance_uid=self._series,
            series_number=1000 + abs(self._volume.series[0].number) % 10**6,
            sop_instance_uid=uid.generate_uid(),
            instance_number=frame + 1,
            manufacturer=_MAKER,
            manufacturer_model_name=_MAKER,
            software_versions=__version__,
            device_serial_number="0",
            omit_empty_frames=bool(filled),
            series_description=f"{_MAKER} segmentation",
            content_label="SEGMENTATION",
            content_description=f"Frame {frame} at {self._volume.seconds[frame] * 1000:.0f} ms" if count > 1 else None,
        )
        self._refer(segmentation, self._volume.sources[frame].tolist())
        segmentation.copy_patient_and_study_information(self._tags)
        if not all(one.name.isascii() for one in self._structures):
            list(segmentation.iterall())  # pydicom copies a value that nobody has read as the bytes that it was.
            segmentation.SpecificCharacterSet = "ISO_IR 192"
        elif "SpecificCharacterSet" in self._tags:
            segmentation.SpecificCharacterSet = self._tags.SpecificCharacterSet
        return segmentation

    def _segments(self, mask: np.ndarray, slices: list[int]) -> np.ndarray:
        """Segment numbers (z, y, x) or, if regions overlap, a mask for each (z, y, x, segment)."""
        table = np.zeros((np.iinfo(mask.dtype).max + 1, len(self._structures)), bool)
        for index, one in enumerate(self._structures):
            table[list(one.members), index] = True
        frames = sum(table[np.bincount(mask[z].ravel(), minlength=len(table)) > 0].any(0).sum() for z in slices)
        if int(frames) * mask[0].size / 8 > MAX_BYTES:
            raise DPUError(f"Its segments fill {frames} slices, over the 4 GB of a DICOM file. Choose another format.")
        values = table if table.sum(1).max() > 1 else (table @ np.arange(1, table.shape[1] + 1)).astype(mask.dtype)
        return np.stack([values.take(mask[z], 0) for z in slices])

    def _stand_in(self, index: int) -> Dataset:
        """A slice, where the scan's regular grid has it. Its UID ends in its index."""
        affine, image = self._volume.affine, Dataset()
        step = float(np.linalg.norm(affine[:3, 2]))
        for key in (*_PATIENT, *_STUDY):
            setattr(image, key, None)
        image.SOPClassUID, image.SOPInstanceUID, image.Modality = uid.CTImageStorage, f"1.{index}", "OT"
        image.StudyInstanceUID = image.SeriesInstanceUID = "1.0"
        image.FrameOfReferenceUID = self._space
        image.Rows, image.Columns = self._volume.size
        image.ImagePositionPatient = _decimals(LPS_TO_RAS @ affine[:3] @ [0, 0, index, 1])
        image.ImageOrientationPatient = _decimals(self._get("ImageOrientationPatient"))
        image.PixelSpacing = _decimals(self._get("PixelSpacing"))
        image.SliceThickness = image.SpacingBetweenSlices = _decimals([step])[0]
        image.LossyImageCompression = "01" if self._tags.get("LossyImageCompression") == "01" else "00"
        return image

    def _refer(self, segmentation: Dataset, places: list[list[int]]) -> None:
        """Replace the references to stand-ins. `places` has each slice's file, and its frame in that file."""
        references = []
        for file, frame in places:
            references.append(_reference(source := self._sources[file]))
            references[-1].ReferencedFrameNumber = frame + 1
            if not source.multiframe:
                del references[-1].ReferencedFrameNumber
        for groups in segmentation.PerFrameFunctionalGroupsSequence:
            derivation = groups.DerivationImageSequence[0]
            stand_in = derivation.SourceImageSequence[0]
            reference = references[int(stand_in.ReferencedSOPInstanceUID.rpartition(".")[2])]
            reference.update({element.tag: element for element in stand_in if element.tag not in reference})
            derivation.SourceImageSequence = [reference]
        sources = list(dict.fromkeys(self._sources[file] for file, _ in places))
        segmentation.SourceImageSequence = [_reference(source) for source in sources]
        segmentation.ReferencedSeriesSequence = []
        for members in grouped(sources, lambda source: source.series):
            series = Dataset()
            series.SeriesInstanceUID = members[0].series
            series.ReferencedInstanceSequence = [_reference(source) for source in members]
            segmentation.ReferencedSeriesSequence.append(series)


def _source(path: Path) -> _Source:
    with reading(path):
        tags = pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=[*_UIDS, "NumberOfFrames"])
        kind, instance, series = values = [tags.get(key) for key in _UIDS]
    if not all(values):
        raise DPUError(
            f"{path.name} has no {_UIDS[[*map(bool, values)].index(False)]}, so a DICOM SEG cannot refer to it."
        )
    return _Source(kind, instance, series, int(tags.get("NumberOfFrames") or 1) > 1)


def _reference(source: _Source) -> Dataset:
    reference = Dataset()
    reference.ReferencedSOPClassUID, reference.ReferencedSOPInstanceUID = source.kind, source.instance
    return reference


def _description(number: int, structure: Structure) -> highdicom.seg.SegmentDescription:
    description = highdicom.seg.SegmentDescription(
        number,
        segment_label(structure.name),
        segmented_property_category=_TISSUE,
        segmented_property_type=_TISSUE,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(_MAKER, _AI, __version__),
        display_color=highdicom.color.CIELabColor.from_rgb(*colour(structure.label)),
    )
    description.SegmentDescription = structure.name[:1024]
    return description


def _decimals(numbers: Any) -> list[str]:
    return [format_number_as_ds(round(float(number), 9)) for number in numbers]
