"""What ITK lets pass in NRRD and MetaImage files: damaged voxels, and lengths that disagree with the header."""

import zlib
from pathlib import Path

from nnunet_dpu.scans.scan import check_length

_LONGEST_HEADER = 2**24


def header_lines(path: Path, last: bytes) -> tuple[list[str], int]:
    """The lines of a text header, up to one that is blank or starts with `last`, and the offset that follows."""
    lines = []
    with path.open("rb") as file:
        while line := file.readline(_LONGEST_HEADER - file.tell()):
            lines.append(line.rstrip(b"\r\n").decode(errors="replace"))
            if line.lstrip().startswith(last) if last else not lines[-1]:
                break
        return lines, file.tell()


def check_raw(path: Path, start: int, claimed: int) -> None:
    """Raise unless just `claimed` bytes follow `start`, and perhaps a line's end."""
    with path.open("rb") as file:
        file.seek(start + claimed)
        if file.read(3) not in (b"\n", b"\r\n"):
            check_length(path.stat().st_size - start, claimed)


def inflate(path: Path, start: int, claimed: int) -> bytearray:
    """Unpack the zlib or gzip streams from `start` on, which must give `claimed` bytes and the right checksums."""
    with path.open("rb") as file:
        file.seek(start)
        rest, content = file.read(), bytearray()
    while len(content) < claimed:
        unpacker = zlib.decompressobj(47)
        content += unpacker.decompress(rest, claimed + 1 - len(content))
        if not unpacker.eof and len(content) <= claimed:
            raise EOFError("voxels are missing")
        rest = unpacker.unused_data
    check_length(len(content), claimed)
    return content
