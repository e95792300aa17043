"""How doubtful one case's mask is, and why.

Each structure gets three numbers from 0 to 1: the model's confidence, its agreement with a second look, and how well
the volume fits the training range. Their product, averaged over the structures, is divided by the factor of any
finding. The score is 1 minus that, in the worst frame.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnunet_dpu.cohort.signals import Confidence, overlap, shrunk
from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.pages.sections import Section, section_of
from nnunet_dpu.runtime.findings import Finding, range_margin
from nnunet_dpu.runtime.islands import remove_islands, stages
from nnunet_dpu.runtime.legend import structures_of
from nnunet_dpu.runtime.preparation import Prepared
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.runtime.volumes import in_pixels, label_counts, membership, voxel_volume
from nnunet_dpu.scans.grid import Grid

UNSURE, UNSTABLE, MISFIT, BROKEN = 0.85, 0.8, 0.9, 0.9
"""A structure is flagged below this confidence, agreement, fit, or share in its largest piece."""
NAMED = 4
"""Structures in one flag."""


class Review(NamedTuple):
    """A `score` from 0 to 1, higher for a case to look at sooner, and the `section` of the `frame` that shows why."""

    score: float
    flags: list[str]
    frame: int
    section: Section


class Reviewer:
    """The pipeline's `Follower` for one case.

    Args:
        stored: A mask (frame, z, y, x) from an earlier run, to judge in place of the new one.
    """

    def __init__(self, spec: ModelSpec, grid: Grid, stored: np.ndarray | None = None) -> None:
        self.observer = Confidence(spec)
        self._spec, self._grid, self._stored = spec, grid, stored
        self._structures, self._table = structures_of(spec), membership(spec)
        known, margin = (spec.trained_on["volumes"], range_margin(spec.trained_on)) if spec.trained_on else ({}, 1)
        self._range = np.array([known.get(one.name, [0, np.inf]) for one in self._structures]).T
        self._limits = self._range * [[1 / margin], [margin]]
        self._whole = np.zeros(len(self._structures))
        self._frames = 0
        self._worst: Review | None = None

    def note_pieces(self, mask: np.ndarray) -> None:
        """Count a frame's voxels before its islands are removed."""
        self._whole = self._counts(mask) if self._stored is None else self._whole

    def look_again(self, mask: np.ndarray, prepared: Prepared | None, infer: Callable[..., None]) -> None:
        """Judge the next frame's finished mask (z, y, x)."""
        frame, self._frames, second = self._frames, self._frames + 1, np.zeros_like(mask)
        if self._stored is not None:
            if frame == len(self._stored):
                raise DPUError(f"Its mask has {frame} frames, and the scan has more.")
            mask = self._stored[frame]
        if prepared is not None:
            infer(shrunk(prepared, self._grid, self._spec), mask=second)
        first, other, both = overlap(self._table, mask, second)
        volumes = first * voxel_volume(self._grid, self._spec)
        allowed = volumes.clip(*self._limits)
        confidence, self.observer = self.observer.dice(), Confidence(self._spec)
        agreement, fit = _dice(both, first, other), _dice(np.minimum(volumes, allowed), volumes, allowed)
        trust = (confidence * agreement * fit)[first + other + allowed > 0]
        score = 1.0 if prepared is None else 1 - float(trust.mean()) if len(trust) else 0.0
        if self._worst is None or score > self._worst.score:
            flags = ["It shows nothing: all its voxels are alike."]
            if prepared is not None:
                doubtful = (first > 0) & ((confidence < UNSURE) | (agreement < UNSTABLE) | (fit < MISFIT))
                share = self._largest_share(_thinned(mask, prepared), doubtful) * _share(first, self._whole)
                flags = list(self._flags(volumes, fit, share, confidence, agreement))
            self._worst = Review(score, flags, frame, section_of([mask, second], self._grid))

    def conclude(self, findings: Sequence[Finding]) -> Review:
        """Once every frame has been looked at."""
        assert self._worst is not None
        score, flags, frame, section = self._worst
        factor = max((finding.factor for finding in findings), default=1)
        flags = [f"Frame {frame}: {flag}" for flag in flags] if self._frames > 1 else flags
        return Review(1 - (1 - score) / factor, [finding.message for finding in findings] + flags, frame, section)

    def _counts(self, mask: np.ndarray) -> np.ndarray:
        return self._table @ label_counts(self._table.shape[1], mask)

    def _largest_share(self, mask: np.ndarray, doubtful: np.ndarray) -> np.ndarray:
        """Of each `doubtful` structure. Many have several pieces by nature, so the others go uncounted."""
        largest = counts = self._counts(mask)
        members = [one.members for one in self._structures]
        for stage in stages([labels for labels, chosen in zip(members, doubtful) if chosen]):
            remove_islands(pruned := mask.copy(), stage)
            largest = np.where([labels in stage for labels in members], self._counts(pruned), largest)
        return _share(largest, counts)

    def _flags(
        self, volumes: np.ndarray, fit: np.ndarray, share: np.ndarray, confidence: np.ndarray, agreement: np.ndarray
    ) -> Iterator[str]:
        unit, found = "pixels" if in_pixels(self._grid, self._spec) else "mL", volumes > 0
        sizes = [
            f" ({_size(now)} {unit}; {_size(low)} to {_size(high)} in training)"
            for now, low, high in zip(volumes, *self._range)
        ]
        apart, changed = ([f" ({1 - value:.0%})" for value in values] for values in (share, agreement))
        plain = [""] * len(volumes)
        reasons = {
            "Missing, though every training case had it": (~found & (fit == 0), fit, plain),
            "Too large or small": (found & (fit < MISFIT), fit, sizes),
            "Broken, with this much apart from its largest piece": (share < BROKEN, share, apart),
            "The model is unsure of": (found & (confidence < UNSURE), confidence, plain),
            "Changes when the scan is shown smaller": (
                (fit > 0) & (agreement < UNSTABLE),
                agreement,
                changed,
            ),
        }
        for title, (flagged, values, details) in reasons.items():
            order = sorted(np.flatnonzero(flagged), key=values.__getitem__)
            if names := [self._structures[index].name + details[index] for index in order]:
                more = f" and {len(names) - NAMED} more" * (len(names) > NAMED)
                yield f"{title}: {', '.join(names[:NAMED])}{more}."


def _thinned(mask: np.ndarray, prepared: Prepared) -> np.ndarray:
    """Every few voxels of a fine mask. Two to each of the network's keep its thinnest structures in one piece."""
    steps = [max(axis.new // axis.old // 2, 1) for axis in prepared.back.axes]
    return mask[*(slice(None, None, steps[prepared.turn.order.index(axis)]) for axis in range(3))]


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """At most 1, and 1 where there is no part."""
    return np.divide(part, np.maximum(part, whole), np.ones(len(part)), where=part > 0)


def _dice(shared: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """1 where both are empty."""
    return np.divide(2 * shared, first + second, np.ones(len(shared)), where=first + second > 0)


def _size(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"
