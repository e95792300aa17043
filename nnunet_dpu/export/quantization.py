"""Static INT8 quantisation."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from nnunet_dpu.export.graph import affordable_patch, quietly
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.channels import read_channels
from nnunet_dpu.runtime.preparation import prepare
from nnunet_dpu.runtime.spec import ModelSpec

CALIBRATION_PATCHES, CALIBRATION_VOXELS = 48, 2**24


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, patches: Iterable[np.ndarray]) -> None:
        self._inputs = ({"image": patch} for patch in patches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def calibration_patches(cases: Sequence[Case], spec: ModelSpec) -> Iterator[np.ndarray]:
    """Seeded random patches: a planned patch's worth of voxels from each case in turn."""
    rng, patch = np.random.default_rng(0), affordable_patch(spec)
    size = [1, *patch][-3:]
    count = int(np.clip(CALIBRATION_VOXELS // np.prod(spec.patch), 8, CALIBRATION_PATCHES))
    for index in np.resize(rng.permutation(len(cases)), count).tolist():
        with cases[index].named_errors():
            scans = cases[index].open(spec)
            prepared = prepare(read_channels(scans, spec)[0], scans[0].grid, spec, cases[index].name)
        if prepared is not None:
            lacking = np.maximum(size - np.array(prepared.image.shape[1:]), 0)
            image = np.pad(prepared.image, [(0, 0), *zip(lacking // 2, lacking - lacking // 2)])
            for _ in range(round(np.prod(spec.patch) / np.prod(patch))):
                corner = rng.integers(np.array(image.shape[1:]) - size, endpoint=True)
                yield image[:, *map(slice, corner, corner + size)].reshape(1, -1, *patch)


def quantize(graph: onnx.ModelProto, patches: Iterable[np.ndarray], scratch: Path) -> onnx.ModelProto:
    """Unsigned 8-bit activations, and per-channel weights within ±64.

    CPUs without VNNI add pairs of products in 16 bits. 2 · 255 · 64 fits, so they saturate nowhere. What comes
    before the first convolution stays in floats, so that a CT's window sees more than 256 grey levels.
    """
    before = itertools.takewhile(lambda node: node.op_type != "Conv", graph.graph.node)
    onnx.save(graph, scratch / "fp32.onnx")
    with quietly():
        quantization.quantize_static(
            scratch / "fp32.onnx",
            scratch / "int8.onnx",
            _Reader(patches),
            nodes_to_exclude=[node.name for node in before],
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            extra_options={"CalibMovingAverage": True},
        )
    return onnx.load(scratch / "int8.onnx")
