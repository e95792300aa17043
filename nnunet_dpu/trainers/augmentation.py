"""How training patches are changed at random, and the geometric half of that. `intensities.py` is the other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from nnunet_dpu.devices import upload

KNOTS = 5
"""Along each axis of a patch. A warp is linear between them."""
STRENGTHS = {"light": 0.4, "strong": 1.0}


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """How often and how much.

    Attributes:
        spatial: The chance of a warp.
        intensity: The chance of each change of intensity.
        angle: The largest rotation in radians.
        shear: The largest shear in radians.
        zoom: The largest scaling, in either direction.
        elastic: The largest standard deviation of a knot's displacement, as a share of the distance between knots.
        overhang: How far a patch may hang over the image's edge, as a share of its size.
    """

    spatial: float = 0.0
    intensity: float = 0.0
    angle: float = 0.0
    shear: float = 0.0
    zoom: float = 1.0
    elastic: float = 0.0
    overhang: float = 0.0

    @classmethod
    def of(cls, strength: float | str, angle: float) -> Augmentation:
        """From the `augmentation` setting, and the largest rotation that suits the data."""
        if strength == "paper":
            return cls(spatial=0.75, angle=np.pi / 2, shear=np.pi / 9, overhang=0.2)
        share = STRENGTHS[strength] if isinstance(strength, str) else strength
        return cls(spatial=0.9 * share, intensity=0.4 * share, angle=angle, zoom=1.35, elastic=0.15, overhang=0.1)

    def knots(self, rng: np.random.Generator, size: Sequence[int]) -> np.ndarray:
        """A random warp: where each knot of a patch lies in the image, as (axis, *knots) offsets from its centre."""
        axes = len(size)
        rotate, scale, bend = rng.random(3) < 0.65
        angles = rng.uniform(-1, 1, 3) * self.angle * rotate * [axes == 3, axes == 3, 1]
        matrix = Rotation.from_euler("xyz", angles).as_matrix()[:axes, :axes]
        if scale:
            matrix[:, -1] += np.tan(rng.uniform(-self.shear, self.shear)) * matrix[:, -2]
            matrix *= self.zoom ** rng.uniform(-1, 1)
        half = (np.array(size).reshape(-1, 1) - 1) / 2
        knots = np.indices([KNOTS] * axes).reshape(axes, -1) / (KNOTS - 1) * 2 - 1
        knots += rng.normal(0, bend * rng.uniform(0, self.elastic) * 2 / (KNOTS - 1), knots.shape)
        return (matrix @ (knots * half)).reshape(axes, *[KNOTS] * axes)


def warp(images: Tensor, maps: Tensor, knots: np.ndarray, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Resample a batch to `size`: images linearly, and maps of labels from the nearest voxel.

    Args:
        images: (batch, channel, z, y, x), two voxels or more along each warped axis. Beyond it, the edge repeats.
        maps: (batch, map, z, y, x).
        knots: (batch, axis, *knots): their positions in `images`, in voxels. With two axes, slices are warped alike.
        size: (z, y, x).
    """
    count, axes = knots.shape[:2]
    extent = images.shape[-axes:]
    last = upload(np.array(extent, np.float32).reshape(-1, *[1] * axes) - 1, images.device)
    mode = "bilinear" if axes == 2 else "trilinear"
    positions = functional.interpolate(
        upload(knots.astype(np.float32), images.device), size[-axes:], mode=mode, align_corners=True
    )
    positions = positions.clamp_(torch.zeros_like(last), last)
    grid = (positions * (2 / last) - 1).flip(1).movedim(1, -1)
    images = functional.grid_sample(images.reshape(count, -1, *extent), grid, align_corners=True)
    nearest = torch.zeros_like(positions[:, 0], dtype=torch.int64)
    for length, along in zip(extent, positions.unbind(1)):
        nearest = nearest * length + (along + 0.5).long()
    rows = maps.view(count, -1, math.prod(extent))
    maps = rows.gather(2, nearest.view(count, 1, -1).expand(-1, rows.shape[1], -1))
    return images.view(count, -1, *size), maps.view(count, -1, *size)
