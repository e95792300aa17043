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
    def of(cls, strength: float | str, angle: float) -> "Augmentation":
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
    """Resample a batch to `size`: images linearly, and maps from a neighbour that has the winning label.

    Args:
        images: (batch, channel, z, y, x), two voxels or more along each warped axis. Beyond it, the edge repeats.
        maps: (batch, map, z, y, x), the labels first.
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
    maps = maps.view(count, maps.shape[1], -1, math.prod(extent))
    below = positions.floor().minimum(last - 1)
    sources = _winners(maps[:, 0], below.flatten(2).long(), (positions - below).flatten(2), extent)
    maps = maps.gather(3, sources[:, None].expand(-1, maps.shape[1], -1, -1))
    return images.view(count, -1, *size), maps.view(count, -1, *size)


def _winners(labels: Tensor, below: Tensor, beyond: Tensor, extent: Sequence[int]) -> Tensor:
    """For each position, a neighbour whose label weighs the most under linear interpolation.

    That keeps borders smooth, as interpolating each label on its own does, at a cost that the classes do not change.
    It is exact wherever a label has a majority: that is found in one pass, by the vote of Boyer and Moore.

    Args:
        labels: (batch, slice, voxel), flat over `extent`.
        below: (batch, axis, position): the lowest neighbour.
        beyond: In the same shape, from 0 to 1: how far the position is from that.
        extent: The size along each axis.
    """
    corner, neighbours = torch.zeros_like(below[:, :1]), [(0, torch.ones_like(beyond[:, :1]))]
    for length, low, share in zip(extent, below.split(1, 1), beyond.split(1, 1)):
        corner, sides = corner * length + low, list(enumerate([1 - share, share]))
        neighbours = [(offset * length + step, weight * side) for offset, weight in neighbours for step, side in sides]
    corner = corner.expand(-1, labels.shape[1], -1)
    leader, lead, source = labels.gather(2, corner), neighbours[0][1], torch.zeros_like(corner, dtype=torch.int32)
    for offset, weight in neighbours[1:]:
        label = labels[..., offset:].gather(2, corner)
        lead = torch.addcmul(lead, weight, (label == leader).float().mul_(2).sub_(1))
        overtaken = lead < 0
        leader, lead = label.where(overtaken, leader), lead.abs_()
        source.masked_fill_(overtaken, offset)
    return corner + source
