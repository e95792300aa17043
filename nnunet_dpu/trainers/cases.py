"""nnU-Net's preprocessed cases, kept in memory up to a limit."""

from typing import Any, NamedTuple

import numpy as np
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset

LOCATIONS_PER_CLASS = 500


class Case(NamedTuple):
    """One case. The arrays may still be on disk: index them to read a part.

    Attributes:
        image: (channel, z, y, x).
        labels: (1, z, y, x), with -1 outside the scan's nonzero region.
        foreground: For each class present, voxels of it as (n, 3).
        annotated: Voxels that are not ignored, if the dataset has an ignore label.
    """

    name: str
    image: Any
    labels: Any
    foreground: list[np.ndarray]
    annotated: np.ndarray | None


class Cases:
    """Cases by index. Sampling is uniform, so the cache keeps the first that fit and never evicts."""

    def __init__(self, dataset: nnUNetBaseDataset, cache_bytes: int) -> None:
        self._dataset, self._room = dataset, cache_bytes
        self._cache: dict[int, Case] = {}

    def __len__(self) -> int:
        return len(self._dataset.identifiers)

    def __getitem__(self, index: int) -> Case:
        if index in self._cache:
            return self._cache[index]
        name = self._dataset.identifiers[index]
        image, labels, _, properties = self._dataset.load_case(name)
        foreground, annotated = [], None
        for key, voxels in properties["class_locations"].items():
            if len(voxels):  # nnU-Net stores them shuffled.
                chosen = np.array(voxels[:LOCATIONS_PER_CLASS, 1:], np.int32)
                if isinstance(key, tuple) and -1 in key:
                    annotated = chosen
                else:
                    foreground.append(chosen)
        size = int(np.prod(labels.shape)) * (4 * image.shape[0] + 2) + sum(voxels.nbytes for voxels in foreground)
        if size > self._room:
            return Case(name, image, labels, foreground, annotated)
        self._room -= size
        self._cache[index] = Case(name, np.array(image[:]), np.array(labels[:]), foreground, annotated)
        return self._cache[index]
