"""What every reader returns."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.scans.grid import Grid, check_size

_MILLIMETRES = {
    r"mm|millimet(er|re)s?": 1.0,
    r"cm|centimet(er|re)s?": 10.0,
    r"m|met(er|re)s?": 1000.0,
    r"[uµμ\ufffd]m|microns?|micromet(er|re)s?": 1e-3,
    r"nm|nanomet(er|re)s?": 1e-6,
}


def _no_file(mask: np.ndarray, path: Path) -> None:
    raise TypeError("This scan came from no file, so it has no header to give a mask.")


@dataclass(frozen=True, kw_only=True)
class Scan:
    """A scan whose header is known. Its voxels are read on demand, once their number has been checked.

    Attributes:
        axes: 2 if the file is flat, else 3.
        is_colour: Whether the components may hold an alpha, or copies of one grey.
        tags: A NRRD's key/value fields, such as `Segment0_Name`.
        alternative: The other way to take a TIFF whose third axis may hold slices or channels.
        calibrated: The grid by ImageJ's calibration, which nnU-Net ignores, for a TIFF that has no other spacing.
        load: Returns (frame, component, z, y, x).
        save: Writes a mask (frame, z, y, x) with this scan's header.
    """

    grid: Grid
    axes: int = 3
    frames: int = 1
    components: int = 1
    is_colour: bool = False
    tags: Mapping[str, str] = field(default_factory=dict)
    alternative: Scan | None = None
    calibrated: Grid | None = None
    load: Callable[[], np.ndarray]
    save: Callable[[np.ndarray, Path], None] = _no_file

    def __post_init__(self) -> None:
        check_size([self.frames, self.components, *self.grid.shape], "Its header claims")

    def natural(self, mask: np.ndarray) -> np.ndarray:
        """A mask (frame, z, y, x) without the axes that this scan lacks."""
        return mask if len(mask) > 1 else mask.reshape(mask.shape[-self.axes :])


def padded_spacing(spacing: Iterable[float]) -> tuple[float, ...]:
    """(z, y, x) spacing. A flat image gets nnU-Net's stand-in for its thickness."""
    steps = [float(step) for step in spacing]
    return (999 * max(steps), *steps)[-3:]


def millimetres_in(unit: str) -> float | None:
    """In a unit of length, by its name or symbol."""
    return next((size for pattern, size in _MILLIMETRES.items() if re.fullmatch(pattern, unit, re.IGNORECASE)), None)


def scan_from_array(array: np.ndarray, spacing: Sequence[float]) -> Scan:
    """Wrap voxels that have one spacing for each of their last two or three axes."""
    if len(spacing) not in (2, 3) or array.ndim - len(spacing) not in (0, 1):
        raise DPUError(f"An array of shape {array.shape} cannot have the spacing {spacing}. Give one an image axis.")
    shape = (1, *array.shape[-len(spacing) :])[-3:]
    return Scan(
        grid=Grid(shape, padded_spacing(spacing)),
        axes=len(spacing),
        components=len(array) if array.ndim > len(spacing) else 1,
        load=lambda: array.reshape(1, -1, *shape),
    )


def check_length(found: int, claimed: int) -> None:
    """Raise unless a file holds just the bytes of voxels that its header claims."""
    if found != claimed:
        raise ValueError("voxels are missing" if found < claimed else "it holds more voxels than its header says")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever a reading library raises."""
    try:
        yield
    except DPUError, MemoryError, PermissionError, FileNotFoundError, ModuleNotFoundError:
        raise
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise DPUError(f"{path.name} is truncated, damaged or not what its name says: {cause}") from error
