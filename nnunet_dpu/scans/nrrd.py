"""NRRD, through SimpleITK, with what that ignores in the header: units, key/value fields and Slicer's sequences."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK

from nnunet_dpu.errors import DPUError
from nnunet_dpu.scans.integrity import check_raw, header_lines, inflate
from nnunet_dpu.scans.itk import arranged, describe, itk_reader, save_like, voxel_bytes
from nnunet_dpu.scans.scan import Scan, millimetres_in, reading

_NO_UNIT = r"pixels?|px|voxels?|unknown|\?+"
_LONGEST_FIELD = 800
"""ITK crashes when it quotes a longer one in an error. Comments and key/value fields may have any length."""


def open_nrrd(path: Path) -> Scan:
    """Read a header. A list axis holds components, unless the file is one of Slicer's sequences."""
    with reading(path):
        lines, start = header_lines(path, b"")
        if any(len(line) > _LONGEST_FIELD and not re.match(r"#|(?:(?!: ).){1,200}:=", line) for line in lines):
            raise ValueError(f"a field of its header has over {_LONGEST_FIELD} characters")
        entries = [match.groups() for line in lines if (match := re.fullmatch(r"([^#].*?):([= ])(.*)", line))]
        fields = {key.lower().replace(" ", ""): value.strip() for key, mark, value in entries if mark == " "}
        tags = {key: _unescaped(value) for key, mark, value in entries if mark == "="}
        reader = itk_reader(path, "Nrrd")
        unit_name, unit = _unit(fields)
        stored = describe(reader, reader.GetNumberOfComponents(), unit)
    indexed = any(re.fullmatch(r"axis \d index type", key) for key in tags)
    marked = indexed or path.stem.lower().endswith(".seq") or "time" in fields.get("kinds", "").split()
    sequence = marked and stored.frames == 1

    def load() -> np.ndarray:
        with reading(path):
            _check_voxels(path, fields, start, voxel_bytes(reader))
            voxels = arranged(SimpleITK.GetArrayFromImage(reader.Execute()), stored)
        return voxels.swapaxes(0, 1) if sequence else voxels

    def save(mask: np.ndarray, target: Path) -> None:
        save_like(reader, mask, target)
        header, _, voxels = target.read_bytes().partition(b"\n\n")
        if sequence and len(mask) > 1:
            header = header.replace(b"kinds: vector", b"kinds: list") + b"\naxis 0 index type:=numeric"
            header += b"\naxis 0 index values:=" + _frame_times(tags, len(mask)).encode()
        if unit != 1:
            origin = re.findall(rb"\nspace origin: .*", header)[0]
            units = f' "{unit_name}"'.encode() * (origin.count(b",") + 1)
            header = header.replace(origin, origin + b"\nspace units:" + units)
        target.write_bytes(header + b"\n\n" + voxels)

    scan = replace(stored, tags=tags, load=load, save=save)
    return replace(scan, frames=scan.components, components=1, is_colour=False) if sequence else scan


def _unescaped(value: str) -> str:
    return re.sub(r"\\([n\\])", lambda match: match[1].replace("n", "\n"), value)


def _unit(fields: dict[str, str]) -> tuple[str, float]:
    """The name of the unit of length, and its millimetres. Units of other things, such as time, are passed over."""
    names = re.findall(r'"(.*?)"', fields.get("spaceunits") or fields.get("units", ""))
    found = {
        millimetres: name
        for name in names
        if (millimetres := 1.0 if re.fullmatch(_NO_UNIT, name, re.IGNORECASE) else millimetres_in(name))
    }
    if len(found) > 1 or (any(names) and not found and "spaceunits" in fields):
        raise DPUError(f"Its units are {', '.join(names)}. Expected one of nm, um, mm, cm and m for all axes.")
    return next(((name, millimetres) for millimetres, name in found.items()), ("mm", 1.0))


def _frame_times(tags: dict[str, str], frames: int) -> str:
    """A sequence's index values if they are numbers, since no free text goes into a mask; else 0, 1 and so on."""
    values = next((value for key, value in tags.items() if re.fullmatch(r"axis \d index values", key)), "")
    numeric = re.fullmatch(r"[-+.e\d ]+", values) and len(values.split()) == frames
    return values if numeric else " ".join(map(str, range(frames)))


def _check_voxels(path: Path, fields: dict[str, str], start: int, claimed: int) -> None:
    """Check the usual layout: one run of raw or gzipped voxels, with nothing to skip."""
    if "datafile" in fields:
        path, start = path.parent / fields["datafile"], 0
    if path.is_file() and fields.get("byteskip", "0") == fields.get("lineskip", "0") == "0":
        if (encoding := fields["encoding"].lower()) == "raw":
            check_raw(path, start, claimed)
        elif encoding in ("gz", "gzip"):
            inflate(path, start, claimed)
