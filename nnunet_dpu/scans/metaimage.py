"""MetaImage, through SimpleITK, which must be kept from headers that crash it."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK

from nnunet_dpu.scans.integrity import check_raw, header_lines, inflate
from nnunet_dpu.scans.itk import arranged, describe, itk_reader, save_like, voxel_bytes, voxel_type
from nnunet_dpu.scans.scan import Scan, reading

_DATA_FILE = re.compile(r"[^%]{1,500}|[^%]{0,250}%\d?\d?d[^%]{0,250} \d{1,6} \d{1,6} [1-9]\d{0,5}")
"""ITK hands a name with a % to printf."""


def open_metaimage(path: Path) -> Scan:
    """Read the header of a `.mha` or `.mhd`."""
    with reading(path):
        lines, start = header_lines(path, b"ElementDataFile")
        entries = [match.groups() for line in lines if (match := re.match(r"\s*(\w+)\s*[=:][=:\s]*(.*)", line))]
        fields = {key: value.strip() for key, value in entries}
        if (axes := [value.strip() for key, value in entries if key == "NDims"]) not in (["2"], ["3"], ["4"]):
            raise ValueError(f"NDims is {' and '.join(axes) or 'missing'}, and 2 to 4 are read")
        if not _DATA_FILE.fullmatch(fields.get("ElementDataFile", "")):
            raise ValueError("ElementDataFile is neither a name nor a pattern such as slice%03d.raw 1 9 1")
        reader = itk_reader(path, "Meta")
        scan = describe(reader, reader.GetNumberOfComponents())

    def is_true(key: str, default: str = "False") -> bool:
        return fields.get(key, default).startswith(("T", "t", "1"))

    def load() -> np.ndarray:
        name = fields["ElementDataFile"]
        source, offset = (path, start) if name.upper() == "LOCAL" else (path.parent / name, 0)
        with reading(path):
            if source.is_file() and is_true("BinaryData", "True") and fields.get("HeaderSize", "0") == "0":
                if is_true("CompressedData"):  # ITK trusts CompressedDataSize, and returns garbage if that is wrong.
                    big = is_true("BinaryDataByteOrderMSB", fields.get("ElementByteOrderMSB", "False"))
                    kind = voxel_type(reader).newbyteorder(">" if big else "<")
                    return arranged(np.frombuffer(inflate(source, offset, voxel_bytes(reader)), kind), scan)
                check_raw(source, offset, voxel_bytes(reader))
            return arranged(SimpleITK.GetArrayFromImage(reader.Execute()), scan)

    return replace(scan, load=load, save=partial(save_like, reader))
