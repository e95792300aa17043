"""The preprocessed dataset in the work folder, in nnU-Net's layout. Each case is keyed by the content of its inputs."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import blosc2
import numpy as np
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from scipy.ndimage import find_objects

from nnunet_dpu.distillation.answers import packed_for_patches
from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.labels import read_labels
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.channels import read_channels
from nnunet_dpu.runtime.engine import usable_cores
from nnunet_dpu.runtime.findings import geometry_findings
from nnunet_dpu.runtime.preparation import Prepared, prepare
from nnunet_dpu.runtime.resampling import AxisResize, Resize
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.trained.dataset import case_digest
from nnunet_dpu.trained.model import Setup
from nnunet_dpu.workflows.distill.folder import Progress, key, logger

MAX_THREADS = 4


def prepared_frames(case: Case, spec: ModelSpec) -> Iterator[tuple[int, Prepared]]:
    """Each frame that shows something, by its number, as the network takes it."""
    with case.named_errors():
        scans = case.open(spec)
        for number, voxels in enumerate(read_channels(scans, spec)):
            if (prepared := prepare(voxels, scans[0].grid, spec, case.name)) is not None:
                yield number, prepared


class PreprocessedCases:
    """A case is stored once its `.done` file exists, which lists its frames and a digest of its inputs."""

    def __init__(self, root: Path, setup: Setup, spec: ModelSpec) -> None:
        self._setup, self._spec, self.base = setup, spec, root / setup.plans.dataset_name
        self._folder, self._marks = self.base / setup.configuration.data_identifier, self.base / "done"
        for folder in (self._folder, self._marks):
            folder.mkdir(parents=True, exist_ok=True)

    def stored(self, case: Case, labels: Path | None = None) -> dict[str, int] | None:
        """The identifier and the number of each frame. None unless the case was stored from just these inputs."""
        content = read_json(mark) if (mark := self._mark(case)).exists() else {}
        return content["frames"] if content.get("inputs") == self._inputs(case, labels) else None

    def add(self, case: Case, labels: Path | None = None) -> dict[str, int]:
        """Store a case unless it is there. Without `labels` its frames still need `save_labels`."""
        if (frames := self.stored(case, labels)) is not None:
            return frames
        self._mark(case).unlink(missing_ok=True)
        with case.named_errors():
            scan = case.open(self._spec)[0]
            for finding in geometry_findings(scan.grid, self._spec):
                logger.warning("%s: %s", case.name, finding.message)
            references = None if labels is None else self._checked(read_labels(labels, scan.grid)[0], scan.frames)
        frames = {}
        for number, prepared in prepared_frames(case, self._spec):
            name = _identifier(case) + f".frame{number}" * (scan.frames > 1)
            frames[name] = number
            self._write(self.image(name), prepared.image)
            if references is not None:
                self.save_labels(name, _resized(prepared.turn(references[number])[prepared.crop], prepared.back))
        write_json(self._mark(case), {"frames": frames, "inputs": self._inputs(case, labels)})
        return frames

    def add_labelled(self, cases: Sequence[Case], labels: Mapping[str, Path]) -> None:
        """Store several cases at once."""
        progress = Progress()
        with ThreadPoolExecutor(min(usable_cores(), MAX_THREADS)) as pool:
            for done, _ in enumerate(pool.map(lambda case: self.add(case, labels[case.name]), cases), 1):
                progress(f"Preprocessing: labelled case {done} of {len(cases)}")

    def image(self, name: str) -> Path:
        """A frame's file."""
        return self._folder / f"{name}.b2nd"

    def read(self, name: str) -> np.ndarray:
        """A frame's voxels (channel, z, y, x)."""
        return blosc2.open(str(self.image(name)), mode="r")[:]

    def save_labels(self, name: str, labels: np.ndarray) -> None:
        """Give a frame its labels (z, y, x), with -1 outside the scan where the plans normalise within a mask."""
        manager = self._setup.labels
        labels = labels[None].astype(np.int8 if max(manager.all_labels) < 126 else np.int16)
        if masked := [index for index, channel in enumerate(self._spec.channels) if channel["use_mask"]]:
            labels[(labels == 0) & (np.abs(self.read(name)[masked[0]]) < 1e-6)] = -1
        wanted: list[Any] = [*(manager.foreground_regions if manager.has_regions else manager.foreground_labels)]
        wanted += [[-1, *manager.all_labels]] * manager.has_ignore_label
        locations = DefaultPreprocessor._sample_foreground_locations(labels, wanted, min_num_samples=1000)
        self._write(self._folder / f"{name}_seg.b2nd", labels)
        (self._folder / f"{name}.pkl").write_bytes(pickle.dumps({"class_locations": locations}))

    def _checked(self, labels: np.ndarray, frames: int) -> np.ndarray:
        manager = self._setup.labels
        if unknown := set(np.flatnonzero(np.bincount(labels.ravel()))) - {*manager.all_labels, manager.ignore_label}:
            raise DPUError(f"It holds the label {min(unknown)}, which dataset.json does not list.")
        if len(labels) != frames:
            raise DPUError(f"It has {frames} frames, and its labels have {len(labels)}.")
        return labels

    def _write(self, path: Path, array: np.ndarray) -> None:
        path.write_bytes(packed_for_patches(array, flat=len(self._spec.patch) == 2).to_cframe())

    def _mark(self, case: Case) -> Path:
        return self._marks / f"{_identifier(case)}.done"

    def _inputs(self, case: Case, labels: Path | None) -> str:
        return key(case_digest(case, labels), replace(self._spec, about={}, trained_on=None))


def _identifier(case: Case) -> str:
    """A case's name as one file name of bounded length, since nnU-Net keeps all cases in one folder."""
    if "/" in case.name or case.name.endswith("_seg"):
        return f"{case.name.rpartition('/')[2][:50]}-{key(case.name)}"
    return case.name


def _resized(labels: np.ndarray, back: Resize) -> np.ndarray:
    """Labels on the network's grid. As in nnU-Net each is interpolated on its own, but only within its box."""
    axes = [AxisResize(axis.new, axis.old, axis.order) for axis in back.axes]
    resized = np.zeros([axis.new for axis in axes], labels.dtype)
    for label, found in enumerate(find_objects(labels), 1):
        box = [axis.outputs(part) for axis, part in zip(axes, found or ())]
        if box and all(part.start < part.stop for part in box):
            share = (labels[*(axis.sources(part) for axis, part in zip(axes, box))] == label).astype(np.float32)
            for index, (axis, part) in enumerate(zip(axes, box)):
                share = axis(share, index, part)
            resized[*box][share >= 0.5] = label
    return resized
