"""Damage that ITK reads without complaint, and so would turn into a wrong mask."""

import mmap
import re
import struct
import zlib
from pathlib import Path

from nnunet_dpu.runtime.formats import ending_of

_GIPL_HEADER = 256


def check_whole(path: Path, voxel_bytes: int) -> None:
    """Raise if a file that ITK has read as `voxel_bytes` bytes of voxels is truncated or corrupt."""
    ending = ending_of(path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if ending == ".gipl" and len(content) < _GIPL_HEADER + voxel_bytes:
            raise EOFError("voxels are missing")
        if ending in (".tif", ".tiff"):
            _check_pages(content)
        elif ending in (".mha", ".mhd") and (data := re.search(rb"ElementDataFile *= *(.*?)\r?\n", content)):  # type: ignore[call-overload]
            _check_stream(path, content, data.end(), data[1].decode(), voxel_bytes)


def _check_stream(path: Path, content: mmap.mmap, start: int, source: str, voxel_bytes: int) -> None:
    """A compressed MetaImage must unpack, with the right checksum, to all of its voxels."""
    if re.search(rb"CompressedData *= *[Tt1]", content[:start]):
        stream, unpacker = (
            content[start:] if source.upper() == "LOCAL" else (path.parent / source).read_bytes(),
            zlib.decompressobj(47),
        )
        if len(unpacker.decompress(stream, voxel_bytes + 1)) != voxel_bytes or not unpacker.eof:
            raise EOFError("voxels are missing")


def _check_pages(content: mmap.mmap) -> None:
    """Follow a TIFF's chain of pages, which raises if it leaves the file."""
    order = "<" if content[:2] == b"II" else ">"
    big = struct.unpack_from(f"{order}H", content, 2)[0] == 43
    count, pointer, entry_bytes = (
        (struct.Struct(f"{order}Q"), struct.Struct(f"{order}Q"), 20)
        if big
        else (struct.Struct(f"{order}H"), struct.Struct(f"{order}I"), 12)
    )
    link, seen = pointer.size, set()
    while (page := pointer.unpack_from(content, link)[0]) and page not in seen:
        seen.add(page)
        link = page + count.size + entry_bytes * count.unpack_from(content, page)[0]
