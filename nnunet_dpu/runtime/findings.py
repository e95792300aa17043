"""How a scan, or its mask, is unlike those that the model was trained on."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime.preparation import model_turn, turned_spacing
from nnunet_dpu.runtime.spec import ModelSpec, TrainingRange
from nnunet_dpu.runtime.volumes import voxel_volume
from nnunet_dpu.scans.grid import Grid

FAR = 2.0
"""The factor beyond the training range from which a scan is named."""
WRONG_SCALE = 2.5
"""A scan fails if its spacing and its extent are both off by this factor, in the mean over the network's axes."""
MISORDERED = 1.25
"""A smaller factor is enough to name a scan that fits the range once its spacing is put in another order."""
FEW_CASES, FEW_CASES_MARGIN = 20, 1.5
"""A range from fewer cases is narrower than the truth, so it is widened by this factor."""
NEARLY_EMPTY = 0.1
"""Of the least foreground in training."""
NOISE = 0.1
"""The correlation of neighbouring voxels below which a scan shows nothing but noise."""
SAMPLED_VOXELS = 2**12


class Finding(NamedTuple):
    """One way in which a case is unlike training.

    Attributes:
        factor: How many times beyond the training range it lies; infinite for noise, a gap and an empty mask.
    """

    kind: Literal["spacing", "extent", "intensity", "noise", "gap", "empty"]
    factor: float
    message: str


def geometry(grid: Grid, spec: ModelSpec) -> np.ndarray:
    """Spacing and extent, as (2, 3) in the network's axes and the plans' unit. NaN along an axis of one voxel."""
    turn = model_turn(grid, spec)
    shape = np.array(grid.shape)[list(turn.order)]
    spacing = np.array(turned_spacing(grid, turn, spec))
    return np.where(shape > 1, [spacing, spacing * shape], np.nan)


def geometry_findings(grid: Grid, spec: ModelSpec) -> list[Finding]:
    """From the header alone. Raises if the spacing cannot be the true one, since no sound mask can then be had."""
    if (known := spec.trained_on) is None:
        return []
    measured = geometry(grid, spec)
    beyond = _beyond(measured, known)
    if not beyond.any():
        return []
    unit = "px" if spec.reader == "pixels" else "mm"
    facts = (
        f"It has a spacing of {_by(measured[0])} {unit} and an extent of {_by(measured[1])} {unit}, "
        f"where the training scans had {range_text(spec, known)}."
    )
    scale = beyond[:, -len(spec.patch) :].mean(1)
    if scale.min() > math.log(WRONG_SCALE) or scale.max() < -math.log(WRONG_SCALE):
        raise DPUError(f"{facts} No sound mask can be had. Is the spacing lost, or not in millimetres?")
    factors = _far(beyond, spec, known)
    if factors[1] > MISORDERED and grid.spacing is not None:
        misfit, spacing = min(
            (_far(_beyond(geometry(replace(grid, spacing=each, readings={}), spec), known), spec, known).max(), each)
            for each in itertools.permutations(grid.spacing)
        )
        hint = f"The spacing seems to be in the wrong order: {_by(spacing)} would fit its {_by(grid.shape)} voxels."
        if factors[1] > FAR >= misfit:
            raise DPUError(f"{facts} No sound mask can be had. {hint}")
        if misfit == 1:
            return [Finding("spacing", float(factors.max()), f"{hint} {facts}")]
    kind: Literal["spacing", "extent"] = "extent" if factors[1] > factors[0] else "spacing"
    message = f"Its {kind} is unlike training, so check the header and the mask. {facts}"
    return [Finding(kind, float(factors.max()), message)] if factors.max() > FAR else []


def range_text(spec: ModelSpec, known: TrainingRange) -> str:
    """The training scans' spacing and extent, in words."""
    unit = "px" if spec.reader == "pixels" else "mm"
    about, least = ("", "") if known["cases"] else ("about ", "at least about ")
    return f"a spacing of {about}{_by(known['spacing'])} {unit} and an extent of {least}{_by(known['extent'])} {unit}"


def range_margin(known: TrainingRange) -> float:
    """The factor by which each range is widened before use."""
    return FEW_CASES_MARGIN if known["cases"] < FEW_CASES else 1


def _beyond(measured: np.ndarray, known: TrainingRange) -> np.ndarray:
    """The logarithm of the factor by which each value is above (positive) or below (negative) its range."""
    ranges = np.array([[span or [np.nan] * 2 for span in spans] for spans in (known["spacing"], known["extent"])])
    margin = range_margin(known)
    return np.nan_to_num(np.log(measured / np.clip(measured, ranges[..., 0] / margin, ranges[..., 1] * margin)))


def _far(beyond: np.ndarray, spec: ModelSpec, known: TrainingRange) -> np.ndarray:
    """The worst factor of the spacing, and of the extent."""
    counted = beyond.copy()
    counted[0, -len(spec.patch) :] = counted[0, -len(spec.patch) :].clip(min=0)  # Finer voxels lose nothing.
    if not known["cases"]:  # The plans do not tell how large scans get.
        counted[1] = counted[1].clip(max=0)
    return np.exp(np.abs(counted).max(1))


def _by(values: Sequence[float | list[float] | None] | np.ndarray) -> str:
    """Numbers or ranges, one an axis."""
    spans = [np.atleast_1d(np.nan if value is None else value) for value in values]
    texts = ["–".join(dict.fromkeys(f"{float(f'{end:.3g}'):g}" for end in span)) for span in spans]
    return " × ".join(texts).replace("nan", "any")


class Intensities(NamedTuple):
    """One channel of one scan. `TrainingRange` defines the fields."""

    low: float
    high: float
    correlation: float


def intensities(voxels: np.ndarray, scheme: str) -> Intensities | None:
    """From a sample of one channel (z, y, x). None if the sample shows nothing."""
    if voxels.dtype.kind not in "biuf":
        return None
    step = max(round((voxels.size / SAMPLED_VOXELS) ** (1 / max(sum(size > 1 for size in voxels.shape), 1))), 1)
    rows = np.moveaxis(voxels, int(np.argmax(voxels.shape)), -1)
    rows = rows[tuple(slice(None, None, min(step, -(-size // 4))) for size in rows.shape[:2])]
    pairs = np.array([rows[..., :-1:step].ravel(), rows[..., 1::step].ravel()], np.float64)
    pairs = pairs[:, np.isfinite(pairs).all(0)]
    if not (count := pairs.shape[1]):
        return None
    ends = np.sort(pairs[0])[[count // 200, -1 - count // 200]]
    pairs = pairs.clip(*ends)
    mean, variance = pairs.mean(), pairs.var()
    if ends[0] == ends[1] or not 0 < variance < math.inf:
        return None
    if scheme in ("ZScoreNormalization", "RescaleTo01Normalization"):
        ends = (ends - mean) / math.sqrt(variance)
    elif scheme == "CTNormalization":
        ends = ends.clip(min=-1024)  # Scanners pad with anything below air.
    elif scheme == "RGBTo01Normalization" and voxels.dtype == np.uint16 and ends[1] > 255:
        ends /= 257
    return Intensities(float(ends[0]), float(ends[1]), float((pairs - mean).prod(0).mean() / variance))


def intensity_findings(voxels: np.ndarray, spec: ModelSpec) -> list[Finding]:
    """For a frame (channel, z, y, x): whether it is noise, or barely overlaps the nearest span that training allows."""
    findings = []
    for values, channel, known in zip(voxels, spec.channels, spec.trained_on["intensity"] if spec.trained_on else []):
        if (found := intensities(values, channel["scheme"])) is None:
            continue
        if found.correlation < NOISE and known.get("correlation", [1])[0] > FAR * NOISE:
            message = f"It is unlike training: channel {channel['name']} seems to hold nothing but noise."
            findings.append(Finding("noise", math.inf, message))
        elif "low" in known:
            low, high = float(np.clip(found.low, *known["low"])), float(np.clip(found.high, *known["high"]))
            shared, whole = min(found.high, high) - max(found.low, low), max(found.high, high) - min(found.low, low)
            if whole > FAR * shared:
                message = (
                    f"Its intensities are unlike training: is it another modality, or scaled? Channel "
                    f"{channel['name']} runs from {found.low:.4g} to {found.high:.4g}, and the nearest span in "
                    f"training from {low:.4g} to {high:.4g}."
                )
                findings.append(Finding("intensity", whole / shared if shared > 0 else math.inf, message))
    return findings


def gap_findings(voxels: np.ndarray) -> list[Finding]:
    """For a frame (channel, z, y, x): whether slices are blank between others that show more than a speck."""
    step = max(math.isqrt(voxels[0, 0].size // SAMPLED_VOXELS), 1)
    filled = np.count_nonzero(voxels[..., ::step, ::step] != voxels[..., :1, :1], (0, 2, 3))
    shown = np.flatnonzero(filled > filled.max() / 10)
    inside = (shown[0] + np.flatnonzero(filled[shown[0] : shown[-1]] == 0)) if len(shown) else shown
    if not (lost := [int(index) for index in inside if (voxels[:, index] == voxels[:, index, :1, :1]).all()]):
        return []
    message = f"It has a gap: {len(lost)} blank slice{'s' * (len(lost) > 1)}, from slice {lost[0] + 1}. Is it whole?"
    return [Finding("gap", math.inf, message)]


def mask_findings(mask: np.ndarray, grid: Grid, spec: ModelSpec) -> list[Finding]:
    """Whether a mask (frame, z, y, x) is empty or nearly so, unless training cases were too."""
    if spec.trained_on is None or ((known := spec.trained_on["foreground"]) and known[0] == 0):
        return []
    volume = np.count_nonzero(mask) / len(mask) * voxel_volume(grid, spec)
    question = "Is it the body part and modality that the model was trained on?"
    if not volume:
        return [Finding("empty", math.inf, f"Its mask is empty. {question}")]
    if known and volume < NEARLY_EMPTY * (least := known[0]):
        message = f"Its mask is nearly empty: {volume / least:.1%} of the smallest in training. {question}"
        return [Finding("empty", least / volume, message)]
    return []
