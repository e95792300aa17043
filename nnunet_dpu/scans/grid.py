"""Where voxels lie in the patient, and turning a scan to lie as a model's training scans did."""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from nnunet_dpu.errors import DPUError

MAX_VOXELS = 2**30
"""In a scan, over all its frames and channels, before and after resampling."""

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0])
_LETTERS = ("LR", "PA", "IS")
_TIE_BREAK = np.array([[0, 3.1, 1.7], [-2.3, 0, 4.3], [0.7, -5.9, 0]]) * 1e-4
"""Settles 45° and 90° cases by anatomy, so that the order in which a file stores its axes never does."""


def check_size(shape: Sequence[int], what: str, remedy: str = "") -> None:
    """Refuse an array that is empty or over the limit, before it is allocated."""
    if min(shape) < 1 or math.prod(int(n) for n in shape) > MAX_VOXELS:
        size = " × ".join(str(n) for n in shape if n != 1)
        raise DPUError(f"{what} {size} voxels; the limits are 1 and {MAX_VOXELS:,}. {remedy}".strip())


@dataclass(frozen=True)
class Turn:
    """A transposition, then flips, of an array's last three axes."""

    order: tuple[int, ...] = (0, 1, 2)
    flips: tuple[bool, ...] = (False, False, False)

    def __call__(self, array: np.ndarray) -> np.ndarray:
        """A view, so that writing to it fills `array`."""
        lead = array.ndim - 3
        turned = array.transpose(*range(lead), *(lead + axis for axis in self.order))
        return np.flip(turned, tuple(lead + axis for axis, flip in enumerate(self.flips) if flip))


@dataclass(frozen=True, eq=False)
class Grid:
    """A voxel grid, with axes in nnU-Net's order: (z, y, x), the file's first axis last.

    Attributes:
        spacing: In millimetres, or None for a picture.
        direction: A unit column an axis, in RAS coordinates; None if the file does not say.
        origin: The first voxel's position in RAS coordinates.
        unit: The millimetres in the file's own unit, which some of nnU-Net's readers do not convert.
        readings: The grid as `itk` and `nibabel` take a NIfTI header, each choosing its own way among the affines.
    """

    shape: tuple[int, ...]
    spacing: tuple[float, ...] | None
    direction: np.ndarray | None = None
    origin: np.ndarray | tuple[float, ...] = (0.0, 0.0, 0.0)
    unit: float = 1.0
    readings: Mapping[str, Grid] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.spacing is not None and not all(0 < step < math.inf for step in self.spacing):
            raise DPUError(f"The voxel spacing is {self.spacing}. Expected positive numbers.")
        if self.direction is not None and not abs(np.linalg.det(self.direction)) > 0.1:
            raise DPUError("The header's orientation is degenerate: its axes are missing or parallel.")
        if not all(map(math.isfinite, self.origin)):
            raise DPUError("The header's origin is not finite.")

    @property
    def orientation(self) -> str | None:
        """The nearest anatomical direction of the file's first, second and third axis, such as `LPS`."""
        if self.direction is None:
            return None
        turn = closest_turn(self.direction, np.eye(3))
        letters = {axis: _LETTERS[world][not flip] for world, (axis, flip) in enumerate(zip(turn.order, turn.flips))}
        return letters[2] + letters[1] + letters[0]

    def turn_onto(self, other: Grid) -> Turn:
        """The turn that lays this grid's voxels on `other`'s. Raises if more than axis order and flips differ.

        What SimpleITK writes for a scan whose qform and sform differ keeps only one of them, so either may match.
        """
        turns = []
        try:
            turns.append(self._turn_onto(other))
        except DPUError as error:
            problem = str(error)
        if turns != [Turn()]:
            for ours, theirs in [(self._by_itk(), other), (self, other._by_itk())]:
                with contextlib.suppress(DPUError):
                    turns.append(ours._turn_onto(theirs))
        if turns:
            return Turn() if Turn() in turns else turns[0]
        if self._by_itk() is not self or other._by_itk() is not other:
            problem += ". The qform and sform of one file differ, and neither fits"
        raise DPUError(problem)

    def _by_itk(self) -> Grid:
        """The grid as ITK takes it, which is this very one unless the header is ambiguous."""
        grid = self.readings.get("itk", self)
        if self.direction is None or grid.direction is None:
            return self
        same = np.allclose(self.direction, grid.direction, atol=1e-3) and math.dist(self.origin, grid.origin) < 0.01
        return self if same else grid

    def _turn_onto(self, other: Grid) -> Turn:
        ours, theirs = self.direction, other.direction
        turn = Turn() if ours is None or theirs is None else closest_turn(ours, theirs)
        order, steps = list(turn.order), np.array(self.spacing or (1, 1, 1))
        long = np.array(other.shape) > 1
        if tuple(self.shape[axis] for axis in order) != other.shape:
            raise DPUError(f"its shape is {self.shape[::-1]}, not {other.shape[::-1]}")
        if (
            self.spacing
            and other.spacing
            and not np.allclose(steps[order][long], np.array(other.spacing)[long], rtol=1e-3)
        ):
            raise DPUError(
                f"its spacing is {steps[::-1].round(4).tolist()}, not {np.round(other.spacing[::-1], 4).tolist()}"
            )
        if ours is not None and theirs is not None:
            if not np.allclose((ours[:, order] * np.where(turn.flips, -1, 1))[:, long], theirs[:, long], atol=1e-3):
                raise DPUError("it is rotated")
            corner = self.origin + (ours * steps * (np.array(self.shape) - 1))[:, order] @ np.array(turn.flips)
            if (shift := np.linalg.norm(corner - other.origin)) > 0.1 * steps.min():
                raise DPUError(f"it is shifted by {shift:.3g} mm")
        return turn


def direction_of(orientation: str) -> np.ndarray:
    """The inverse of `Grid.orientation`."""
    signs = {letter: sign * row for pair, row in zip(_LETTERS, np.eye(3)) for letter, sign in zip(pair, (-1, 1))}
    columns = np.array([signs.get(letter, np.zeros(3)) for letter in orientation[::-1]]).T
    if len(orientation) != 3 or np.linalg.det(columns) == 0:
        raise DPUError(
            f"{orientation!r} is not an orientation. Expected one letter each of L/R, P/A and I/S, as in LPS."
        )
    return columns


def closest_turn(direction: np.ndarray, target: np.ndarray, pinned: tuple[int, int] | None = None) -> Turn:
    """The turn that best aligns axes with `target`'s. `pinned` says that one axis must become a certain other.

    As in ITK and nibabel, the closest pair of axes is matched first, then the closest of the rest.
    """
    cosines = (direction.T @ (target + _TIE_BREAK @ target)).tolist()
    orders = [order for order in itertools.permutations(range(3)) if pinned is None or order[pinned[1]] == pinned[0]]
    best = max(orders, key=lambda order: sorted(abs(cosines[axis][goal]) for goal, axis in enumerate(order))[::-1])
    return Turn(best, tuple(cosines[axis][goal] < 0 for goal, axis in enumerate(best)))
