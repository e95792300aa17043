"""Ways to spoil a scan (x, y, z), MR or CT, by a severity from 0 to 1.

`review.py` uses `TUNING` on validation scans, which the review score was chosen on, and `HELD_OUT` on test scans.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage


@dataclass(frozen=True)
class Sample:
    """The image's darkest value is 0, so that air is 0 in CT too."""

    image: np.ndarray
    labels: np.ndarray
    spacing: np.ndarray


def noise(sample: Sample, severity: float, rng: np.random.Generator) -> Sample:
    """Rician, up to 1.2 standard deviations."""
    real, imaginary = rng.normal(0, 1.2 * severity * sample.image.std(), (2, *sample.image.shape))
    return replace(sample, image=np.hypot(sample.image + real, imaginary))


def blur(sample: Sample, severity: float, rng: np.random.Generator) -> Sample:
    """In the slices, up to 8 mm."""
    return replace(sample, image=ndimage.gaussian_filter(sample.image, [*(8 * severity / sample.spacing[:2]), 0]))


def ghosting(sample: Sample, severity: float, rng: np.random.Generator) -> Sample:
    """Every third line of k-space, but for the centre, is weakened or lost."""
    lines = np.fft.fft(sample.image, axis=1)
    lines[:, 3::3] *= 1 - severity
    return replace(sample, image=np.abs(np.fft.ifft(lines, axis=1)))


def shading(sample: Sample, severity: float, rng: np.random.Generator) -> Sample:
    """A gain that changes across the image, up to e⁴ times."""
    gain = np.exp(np.linspace(-2, 2, sample.image.shape[1]) * severity * rng.choice([-1, 1]))
    return replace(sample, image=sample.image * gain[:, None])


def wrong_spacing(sample: Sample, severity: float, rng: np.random.Generator) -> Sample:
    """The header's pixels are up to 2.2 times too large or too small."""
    factor = 2.2 ** (severity * rng.choice([-1, 1]))
    return replace(sample, spacing=sample.spacing * [factor, factor, 1])


def motion(sample: Sample, severity: float, rng: np.random.Generator) -> Sample:
    """Three exposures, up to 20 mm apart."""
    angles = rng.uniform(0, 2 * np.pi) + np.array([0, 2, 4]) * np.pi / 3
    moves = 12 * severity * np.column_stack([np.cos(angles), np.sin(angles)]) / sample.spacing[:2]
    return replace(sample, image=sum(ndimage.shift(sample.image, [*move, 0], order=1) for move in moves) / 3)


def stripes(sample: Sample, severity: float, rng: np.random.Generator) -> Sample:
    """A spike in k-space: a wave of 10 to 30 mm, up to two standard deviations high."""
    angle, length = rng.uniform(0, np.pi), rng.uniform(10, 30)
    x, y = np.indices(sample.image.shape[:2]) * sample.spacing[:2, None, None]
    wave = np.sin(2 * np.pi * (x * np.cos(angle) + y * np.sin(angle)) / length)[..., None]
    return replace(sample, image=np.abs(sample.image + 2 * severity * sample.image.std() * wave))


def void(sample: Sample, severity: float, rng: np.random.Generator) -> Sample:
    """The signal is lost around a point in a structure, as near metal, up to 50 mm away."""
    centre = rng.choice(np.argwhere(sample.labels))
    squares = sum(((line - c) * s) ** 2 for line, c, s in zip(np.indices(sample.image.shape), centre, sample.spacing))
    return replace(sample, image=sample.image * (1 - np.exp(-((squares / (50 * severity + 1) ** 2) ** 2))))


def saturation(sample: Sample, severity: float, rng: np.random.Generator) -> Sample:
    """Exported through a window, which clips up to nine tenths of the structures' voxels."""
    return replace(
        sample, image=sample.image.clip(max=np.quantile(sample.image[sample.labels > 0], 1 - 0.9 * severity))
    )


def rotation(sample: Sample, severity: float, rng: np.random.Generator) -> Sample:
    """The slices are turned by up to 90°, and the header does not say so."""
    angle = 90 * severity * rng.choice([-1, 1])
    image, labels = (
        ndimage.rotate(voxels, angle, reshape=False, order=order)
        for voxels, order in ((sample.image, 1), (sample.labels, 0))
    )
    return replace(sample, image=image, labels=labels)


def lost_slices(sample: Sample, severity: float, rng: np.random.Generator) -> Sample:
    """A block of slices is blank, up to 60% of those that show a structure."""
    shown = np.flatnonzero(sample.labels.any((0, 1)))
    count = max(round(0.6 * severity * len(shown)), 1)
    start = rng.integers(len(shown) - count + 1)
    image = sample.image.copy()
    image[..., shown[start : start + count]] = 0
    return replace(sample, image=image)


def fold_over(sample: Sample, severity: float, rng: np.random.Generator) -> Sample:
    """A copy from up to half a field away lies over the image, up to as bright, as when parallel imaging fails."""
    axis = rng.integers(2)
    copy = np.roll(sample.image, round(sample.image.shape[axis] * rng.uniform(0.1, 0.5)), axis)
    return replace(sample, image=(sample.image + severity * copy) / (1 + severity))


TUNING = (noise, blur, ghosting, shading, wrong_spacing, lost_slices)
HELD_OUT = (motion, stripes, void, saturation, rotation, fold_over)
