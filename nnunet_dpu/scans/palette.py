"""A mask's structures and their colours, which are the same in every file and picture."""

import colorsys
from typing import NamedTuple

_FIRST_COLOURS = [(230, 159, 0), (86, 180, 233), (204, 121, 167), (0, 158, 115), (240, 228, 66), (213, 94, 0)]


class Structure(NamedTuple):
    """A class or a region: the voxels that hold one of its `members`. `label` is the one that it paints."""

    name: str
    members: tuple[int, ...]
    label: int


def colour(label: int) -> tuple[int, ...]:
    """Red, green and blue to 255: Okabe and Ito's colour-blind-safe colours first, then evenly spread hues."""
    if label <= len(_FIRST_COLOURS):
        return _FIRST_COLOURS[label - 1]
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.7, 0.95))
