"""Random changes of geometry and intensity, after nnU-Net's but cheap enough for a student this small."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """How often and how much.

    Attributes:
        spatial: The chance of a rotation, and separately of a scaling.
        intensity: The chance of each change of intensity.
        angle: The largest rotation in radians, or None for nnU-Net's choice.
        shear: The largest shear in radians.
        zoom: The largest scaling, in either direction.
        overhang: How far a patch may hang over the image's edge, as a share of its size.
    """

    spatial: float
    intensity: float
    angle: float | None = None
    shear: float = 0.0
    zoom: float = 1.35
    overhang: float = 0.1

    def matrix(self, rng: np.random.Generator, axes: int, planned_angle: float) -> np.ndarray | None:
        """A random linear map from patch offsets to image offsets, or None for the identity."""
        rotate, scale = rng.random(2) < self.spatial
        if not (rotate or scale):
            return None
        matrix = np.eye(axes)
        if rotate:
            angles = rng.uniform(-1, 1, 3) * (self.angle or planned_angle) * [axes == 3, axes == 3, 1]
            matrix = Rotation.from_euler("xyz", angles).as_matrix()[:axes, :axes]
        if scale:
            matrix[:, -1] += np.tan(rng.uniform(-self.shear, self.shear)) * matrix[:, -2]
            matrix *= self.zoom ** rng.uniform(-1, 1)
        return matrix

    def distort(self, rng: np.random.Generator, image: Tensor) -> Tensor:
        """Change the intensities of one channel, shaped (z, y, x)."""
        blur, contrast, gamma, noise = rng.random(4) < self.intensity * np.array([1, 1.5, 1.5, 0.5])
        if blur:
            size, shrink = image.shape[1:], rng.uniform(0.5, 1)
            small = functional.interpolate(image[None], [max(round(n * shrink), 1) for n in size], mode="bilinear")
            image = functional.interpolate(small, size, mode="bilinear")[0]
        if gamma:
            sign, mean, spread = rng.choice([-1.0, 1.0, 1.0]), image.mean(), image.std()
            low, high = (sign * image).aminmax()
            curved = sign * ((sign * image - low) / (high - low + 1e-7)) ** rng.uniform(0.7, 1.5)
            image = (curved - curved.mean()) * (spread / (curved.std() + 1e-7)) + mean
        if contrast:
            image = image * rng.uniform(0.7, 1.3) + image.std() * rng.uniform(-0.25, 0.25)
        if noise:
            generator = torch.Generator(image.device).manual_seed(int(rng.integers(2**63)))
            image = image + torch.empty_like(image).normal_(0, rng.uniform(0, 0.1), generator=generator)
        return image


AUGMENTATIONS = {
    "none": Augmentation(spatial=0, intensity=0, overhang=0),
    "light": Augmentation(spatial=0.3, intensity=0.2),
    "strong": Augmentation(spatial=0.7, intensity=0.4),
    "paper": Augmentation(spatial=0.5, intensity=0, angle=np.pi / 2, shear=np.pi / 9, zoom=1, overhang=0.2),
}


def warp(
    image: Tensor, labels: Tensor, present: list[int], matrix: np.ndarray, size: list[int]
) -> tuple[Tensor, Tensor]:
    """Resample the middle of an image (channel, z, y, x) and its labels (z, y, x) to `size`.

    A 2×2 `matrix` acts on each slice alone. Labels, of which only those `present` occur, are interpolated one by one
    and the strongest wins, so that borders stay smooth.
    """
    axes = len(matrix)
    scaled = matrix * np.array(size[-axes:]) / np.array(labels.shape[-axes:])[:, None]
    theta = image.new_tensor(np.pad(scaled[::-1, ::-1], ((0, 0), (0, 1)))[None])
    grid = functional.affine_grid(theta, [1, 1, *size[-axes:]], align_corners=False)

    def sample(maps: Tensor) -> Tensor:
        return functional.grid_sample(maps.reshape(1, -1, *maps.shape[-axes:]), grid, align_corners=False).view(
            -1, *size
        )

    winners, strongest = labels.new_zeros(size), image.new_zeros(size)
    for label in present:
        strength = sample((labels == label).to(image.dtype))[0]
        winners.masked_fill_(strength > strongest, label)
        strongest = strongest.maximum(strength)
    return sample(image), winners
