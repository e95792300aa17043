"""DICOM. `series` makes cases from the slices that `headers` reads, and `volume` opens them.

This module does not import pydicom, so that telling DICOM from other files costs no time.
"""

import re
from pathlib import Path

_FIRST_ELEMENT = re.compile(rb"[\x02\x08]\0[\0-\x18]\0([A-Z]{2}|.\0\0\0)|\0\x08\0[\0-\x18][A-Z]{2}", re.DOTALL)
"""How a file without a preamble starts: an early tag of group 2 or 8, then its value's type or length."""


def is_dicom(path: Path) -> bool:
    """By its extension, the standard's mark, or its first element."""
    if path.suffix.lower() in (".dcm", ".dicom", ".ima"):
        return True
    with path.open("rb") as file:
        start = file.read(132)
    return start[128:] == b"DICM" or bool(_FIRST_ELEMENT.match(start))
