"""What other scanners do to intensities. Each change takes its share of a batch in a few operations."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nnunet_dpu.devices import upload

CALIBRATED = 0.2
"""How much of a change a CT channel gets. Hounsfield units mean the same on every scanner."""
_VOXELS = (1, 2, 3)


class _Changes:
    """For some images (n, z, y, x), each of which gets `amounts` (n) of the full change."""

    def __init__(self, rng: np.random.Generator, amounts: np.ndarray, device: torch.device) -> None:
        self._rng, self._amounts, self._device = rng, amounts, device

    def _uniform(self, low: float, high: float) -> Tensor:
        values = self._rng.uniform(low, high, len(self._amounts)) * self._amounts
        return upload(values.astype(np.float32).reshape(-1, 1, 1, 1), self._device)

    def bias(self, images: Tensor) -> Tensor:
        """A coil's smooth gain."""
        knots = self._rng.standard_normal((len(images), 1, min(images.shape[1], 2), 3, 3), np.float32)
        planes = functional.interpolate(
            upload(knots[:, 0], self._device), images.shape[2:], mode="bilinear", align_corners=True
        )
        along = torch.linspace(0, 1, images.shape[1], device=self._device).view(-1, 1, 1)
        field = (planes[:, :1].lerp(planes[:, -1:], along) * self._uniform(0, 0.35)).exp_()
        floor = images.amin(_VOXELS, keepdim=True)
        return (images - floor) * field + floor

    def ghosts(self, images: Tensor) -> Tensor:
        """Motion leaves a faint copy, displaced along the phase-encoding axis."""
        axis = int(self._rng.integers(2, 4))
        return images.lerp(images.roll(int(self._rng.integers(images.shape[axis])), axis), self._uniform(0, 0.3))

    def noise(self, images: Tensor) -> Tensor:
        """Rician, as in a magnitude image: Gaussian where the signal is strong, and a haze where there is none."""
        generator = torch.Generator(self._device).manual_seed(int(self._rng.integers(2**63)))
        real, imaginary = torch.randn(2, *images.shape, generator=generator, device=self._device)
        spread, floor = images.std(_VOXELS, keepdim=True) * self._uniform(0, 0.6), images.amin(_VOXELS, keepdim=True)
        return ((images - floor).addcmul_(real, spread).square_() + (imaginary * spread).square_()).sqrt_() + floor

    def blur(self, images: Tensor) -> Tensor:
        """A lower resolution in the plane."""
        size, shrink = images.shape[2:], self._rng.uniform(0.5, 1)
        small = functional.interpolate(images, [max(round(n * shrink), 1) for n in size], mode="bilinear")
        return functional.interpolate(small, size, mode="bilinear")

    def gamma(self, images: Tensor) -> Tensor:
        """A curve from either end of the range, which keeps the mean and the spread."""
        sign = (self._uniform(-1, 2) >= 0) * 2.0 - 1
        spread, mean = torch.std_mean(images, _VOXELS, keepdim=True)
        curved = images * sign
        curved = (
            (curved - curved.amin(_VOXELS, keepdim=True) + 1e-7).log_().mul_(self._uniform(-0.36, 0.4).exp()).exp_()
        )
        new_spread, new_mean = torch.std_mean(curved, _VOXELS, keepdim=True)
        return (curved - new_mean) * (sign * spread / (new_spread + 1e-7)) + mean

    def contrast(self, images: Tensor) -> Tensor:
        return images * (1 + self._uniform(-0.3, 0.3)) + images.std(_VOXELS, keepdim=True) * self._uniform(-0.25, 0.25)


_CHANGES = [  # Each with how often it comes, and whether CT has it.
    (_Changes.bias, 1.0, False),
    (_Changes.ghosts, 0.5, False),
    (_Changes.noise, 1.0, True),
    (_Changes.blur, 0.75, True),
    (_Changes.gamma, 1.0, True),
    (_Changes.contrast, 1.5, True),
]


def distort(images: Tensor, rng: np.random.Generator, chance: float, calibrated: Sequence[bool]) -> None:
    """Change a contiguous batch (batch, channel, z, y, x) in place, each channel on its own."""
    flat, is_ct = images.view(-1, *images.shape[2:]), np.resize(calibrated, len(images) * images.shape[1]).astype(bool)
    for change, often, in_ct in _CHANGES:
        chosen = np.flatnonzero((rng.random(len(flat)) < often * chance) & (in_ct | ~is_ct))
        if len(chosen):
            index = upload(chosen, flat.device)
            changes = _Changes(rng, np.where(is_ct[chosen], CALIBRATED, 1), flat.device)
            flat.index_copy_(0, index, change(changes, flat.index_select(0, index)))
