"""From a prepared image to its mask, with any engine."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from nnunet_dpu.runtime.preparation import Prepared
from nnunet_dpu.runtime.restoration import restore
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.runtime.stopwatch import Stopwatch
from nnunet_dpu.runtime.tiling import logit_tiles, plan_windows


class Network(Protocol):
    """What `infer` needs of an engine."""

    def batch_size(self, window: Sequence[int]) -> int:
        """Windows a pass."""

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Logits for (batch, channel, *size)."""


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
) -> None:
    """Fill `mask` (z, y, x) and `probabilities` (head, z, y, x), which lie as the scan does and start as background."""
    timed, mirror_axes = watch or Stopwatch(), spec.mirror_axes if mirror else []

    def answer(images: np.ndarray) -> np.ndarray:
        with timed("network"):
            if len(spec.patch) == 2:
                return _mirrored(network, images[:, :, 0], mirror_axes)[:, :, None]
            return _mirrored(network, images, mirror_axes)

    mask = prepared.turn(mask)[prepared.crop]
    probabilities = None if probabilities is None else prepared.turn(probabilities)[:, *prepared.crop]
    windows = plan_windows(prepared.back.axes, spec, blend=sliding_window or spec.stride is None)
    for tile, logits in logit_tiles(prepared, windows, answer, network.batch_size([axis[0].size for axis in windows])):
        if observer is not None:
            observer(logits[..., *[slice(None, None, observer.step)] * len(spec.patch)])
        restore(logits, tile, prepared.back, spec, mask, probabilities)
        del logits  # Frees the window's answer before the next is computed.


def _mirrored(network: Network, images: np.ndarray, mirror_axes: Sequence[int]) -> np.ndarray:
    """The mean logits over every way to mirror along `mirror_axes`."""
    logits = network(images)
    for count in range(1, len(mirror_axes) + 1):
        for axes in itertools.combinations([axis + 2 for axis in mirror_axes], count):
            logits += np.flip(network(np.flip(images, axes).copy()), axes)
    if mirror_axes:
        logits /= 2 ** len(mirror_axes)
    return logits
