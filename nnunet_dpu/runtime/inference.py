"""From a prepared image to its mask, with any engine."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from nnunet_dpu.runtime.air import body_box
from nnunet_dpu.runtime.logits import Batch
from nnunet_dpu.runtime.preparation import Prepared
from nnunet_dpu.runtime.restoration import restore
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.runtime.stopwatch import Stopwatch
from nnunet_dpu.runtime.tiling import logit_tiles, plan_windows


class Network(Protocol):
    """What `infer` needs of an engine."""

    @property
    def feature_density(self) -> float | None:
        """Features a voxel, if its logits are computed on demand."""

    def batch_size(self, window: Sequence[int]) -> int:
        """Windows a pass."""

    def __call__(self, images: np.ndarray) -> Batch:
        """The logits of each of (batch, channel, *size)."""


class Observer(Protocol):
    """Is shown a sample of the logits, from which `--review` takes the model's confidence."""

    step: int
    """About one voxel in this many is wanted along each of the network's own axes, evenly over the whole image."""

    def __call__(self, logits: np.ndarray) -> None:
        """Take in (head, *voxels), with every head and in any order of voxels. They must not be changed or kept."""


def infer(
    prepared: Prepared,
    spec: ModelSpec,
    network: Network,
    mask: np.ndarray,
    probabilities: np.ndarray | None = None,
    *,
    mirror: bool = False,
    sliding_window: bool = False,
    watch: Stopwatch | None = None,
    observer: Observer | None = None,
    threads: int = 1,
) -> None:
    """Fill `mask` (z, y, x) and `probabilities` (head, z, y, x), which lie as the scan does and start as background."""
    timed, mirror_axes = watch or Stopwatch(), spec.mirror_axes if mirror else []

    def answer(images: np.ndarray) -> Batch:
        with timed("network"):
            if len(spec.patch) == 2:
                return np.asarray(_mirrored(network, images[:, :, 0], mirror_axes))[:, :, None]
            return _mirrored(network, images, mirror_axes)

    mask = prepared.turn(mask)[prepared.crop]
    probabilities = None if probabilities is None else prepared.turn(probabilities)[:, *prepared.crop]
    blend, box = sliding_window or spec.stride is None, tuple(slice(0, size) for size in prepared.image.shape[1:])
    density = None if mirror_axes else network.feature_density
    if density and not blend and probabilities is None:
        box = body_box(prepared.image, spec, answer)
    windows = plan_windows(prepared.back.axes, box, spec, blend=blend, density=density)
    for tile, logits in logit_tiles(prepared, windows, answer, network.batch_size([axis[0].size for axis in windows])):
        if observer is not None:
            steps = [1, *[observer.step] * len(spec.patch)][-3:]
            observer(np.asarray(logits[:, *(slice(None, None, step) for step in steps)]))
        restore(logits, tile, prepared.back, spec, mask, probabilities, threads)
        del logits  # Frees the window's answer before the next is computed.


def mirrorings(axes: Sequence[int]) -> list[tuple[int, ...]]:
    """Every way to mirror along `axes`, starting with none."""
    return [chosen for count in range(len(axes) + 1) for chosen in itertools.combinations(axes, count)]


def _mirrored(network: Network, images: np.ndarray, mirror_axes: Sequence[int]) -> Batch:
    """The mean logits over every way to mirror along `mirror_axes`."""
    if not mirror_axes:
        return network(images)
    logits = np.asarray(network(images))
    for axes in mirrorings([axis + 2 for axis in mirror_axes])[1:]:
        logits += np.flip(np.asarray(network(np.flip(images, axes).copy())), axes)
    logits /= 2 ** len(mirror_axes)
    return logits
