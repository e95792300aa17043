"""What every reader returns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime.grid import Grid, check_size


def _no_file(mask: np.ndarray, path: Path) -> None:
    raise TypeError("This scan came from no file, so it has no header to give a mask.")


@dataclass(frozen=True, kw_only=True)
class Scan:
    """A scan whose header is known. Its voxels are read on demand, once their number has been checked.

    Attributes:
        axes: 2 if the file is flat, else 3.
        load: Returns (frame, component, z, y, x).
        save: Writes a mask (frame, z, y, x) with this scan's header.
    """

    grid: Grid
    axes: int = 3
    frames: int = 1
    components: int = 1
    is_colour: bool = False
    load: Callable[[], np.ndarray]
    save: Callable[[np.ndarray, Path], None] = _no_file

    def __post_init__(self) -> None:
        check_size([self.frames, self.components, *self.grid.shape], "Its header claims")

    def natural(self, mask: np.ndarray) -> np.ndarray:
        """A mask (frame, z, y, x) without the axes that this scan lacks."""
        return mask if self.frames > 1 else mask.reshape(mask.shape[-self.axes :])


def padded_spacing(spacing: Sequence[float]) -> tuple[float, ...]:
    """(z, y, x) spacing. A flat image gets nnU-Net's stand-in for its thickness."""
    return tuple(float(step) for step in (999 * max(spacing), *spacing)[-3:])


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


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever a reading library raises."""
    try:
        yield
    except (DPUError, MemoryError, PermissionError, FileNotFoundError):
        raise
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise DPUError(f"{path.name} is truncated, damaged or not what its name says: {cause}") from error
