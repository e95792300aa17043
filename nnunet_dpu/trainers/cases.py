"""nnU-Net's preprocessed cases, kept in memory up to a limit."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import blosc2
import numpy as np
from batchgenerators.utilities.file_and_folder_operations import load_pickle

from nnunet_dpu.distillation.answers import Answer, ClassVectors, read_answer

LOCATIONS_PER_CLASS = 256


class Landmarks(NamedTuple):
    """Where a case's structures lie, as voxels (n, 3).

    Attributes:
        structures: By label or region, for those that are present.
        annotated: Voxels that are not ignored, if the dataset has an ignore label.
    """

    structures: dict[Any, np.ndarray]
    annotated: np.ndarray | None


class TrainingCase(NamedTuple):
    """One case. The arrays may still be on disk: index them to read a part.

    Attributes:
        image: (channel, z, y, x).
        labels: (1, z, y, x), with -1 outside the scan's nonzero region.
        answer: The teacher's best heads (k, z, y, x), if it has answered this case.
    """

    name: str
    image: Any
    labels: Any
    landmarks: Landmarks
    answer: Any = None
    vectors: ClassVectors | None = None


class Cases:
    """Cases by index. Sampling is uniform, so the cache keeps the first that fit and never evicts.

    Every case's landmarks are kept: nnU-Net's pickle of them takes longer to read than a patch.

    Attributes:
        answers: The file of the teacher's answer, for the cases that have one.
    """

    def __init__(self, folder: Path, names: list[str], cache_bytes: int) -> None:
        self.folder, self.names, self._room = folder, names, cache_bytes
        self._ending = ".npy" if any(folder.glob("*_seg.npy")) else ".b2nd"
        self.answers: dict[str, Path] = {}
        self._cache: dict[Path, np.ndarray] = {}
        self._vectors: dict[str, ClassVectors] = {}
        self._landmarks: dict[str, Landmarks] = {}

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> TrainingCase:
        name = self.names[index]
        if name not in self._landmarks:
            self._landmarks[name] = _read_landmarks(self.folder / f"{name}.pkl")
        arrays = [self._array(self.file(stem)) for stem in (name, f"{name}_seg")]
        if (answer := self.answers.get(name)) is None:
            return TrainingCase(name, arrays[0], arrays[1], self._landmarks[name])
        if name not in self._vectors:
            self._vectors[name] = read_answer(answer).vectors
        return TrainingCase(name, arrays[0], arrays[1], self._landmarks[name], self._array(answer), self._vectors[name])

    @cached_property
    def first_answer(self) -> Answer | None:
        """It shows the shapes that all share. Ask only once `answers` is complete."""
        return next(map(read_answer, self.answers.values()), None)

    def file(self, stem: str) -> Path:
        """An array's file. Earlier versions of nnU-Net unpack theirs to `.npy`."""
        return self.folder / f"{stem}{self._ending}"

    def read(self, name: str) -> np.ndarray:
        """A case's whole image."""
        return np.asarray(_open(self.file(name))[:])

    def _array(self, path: Path) -> Any:
        if path in self._cache:
            return self._cache[path]
        if (array := _open(path)).nbytes > self._room:
            return array
        self._room -= array.nbytes
        self._cache[path] = np.array(array[:])
        return self._cache[path]


def _open(path: Path) -> Any:
    if path.suffix == ".npy":
        return np.load(path, mmap_mode="r")
    return blosc2.open(str(path), mode="r", dparams={"nthreads": 1})


def _read_landmarks(path: Path) -> Landmarks:
    structures, annotated = {}, None
    for key, voxels in load_pickle(path)["class_locations"].items():
        if len(voxels):  # nnU-Net stores them shuffled.
            chosen = np.asarray(voxels[:LOCATIONS_PER_CLASS, 1:])
            chosen = chosen.astype(np.min_scalar_type(chosen.max()))
            if isinstance(key, tuple) and -1 in key:
                annotated = chosen
            else:
                structures[key] = chosen
    return Landmarks(structures, annotated)
