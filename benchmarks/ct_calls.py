"""What `ct.py` times in a process of its own. Each prints its figures as JSON, and imports only what it needs."""

import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.engine import Engine, graph_for, metadata, usable_cores

sys.modules["openvino_telemetry"] = None  # Without that package, OpenVINO reports nothing.


def _warm(function: Callable[[], object], repeats: int = 3) -> float:
    """The median seconds, after a first call that does not count."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return round(statistics.median(seconds[1:]), 3)


def _openvino(model: bytes, image: np.ndarray, repeats: int) -> dict[str, float]:
    """Seconds a pass, in fp32 and in what OpenVINO picks for this CPU."""
    import openvino

    core, seconds = openvino.Core(), {}
    network = core.read_model(model)
    network.reshape(list(image.shape))
    for precision in {"f32", core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()}:
        request = core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": precision}).create_infer_request()
        seconds[precision] = _warm(lambda run=request: run.infer([image], share_outputs=True), repeats)
    return seconds


def passes(teacher: Path, *scans: Path) -> dict[str, Any]:
    """One window of an exported U-Net in OpenVINO, and how many nnU-Net takes for each scan."""
    from nnunet_dpu.runtime.preparation import prepare
    from nnunet_dpu.runtime.tiling import window_starts
    from nnunet_dpu.scans import open_scan

    spec, windows = Segmenter(teacher).spec, []
    for scan in map(open_scan, scans):
        shape = prepare(scan.load()[0], scan.grid, spec).image.shape[1:]
        windows.append(math.prod(map(len, window_starts(shape, spec.patch, None, 0)[1])))
    return {"windows": windows, "a_pass": _openvino(teacher.read_bytes(), np.ones((1, 1, *spec.patch), np.float32), 2)}


def engines(fp32: Path, int8: Path) -> dict[str, Any]:
    """A student's body on 96×96×128 voxels."""
    import onnx

    image = np.random.default_rng(0).standard_normal((1, 1, 96, 96, 128), np.float32)
    plain = onnx.load(fp32)
    features = [node for node in plain.graph.node if node.op_type == "Conv"][-1].input[0]
    body = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(plain)).extract_model(["image"], [features])
    graphs = {"onnxruntime_3d": body.SerializeToString()}
    for name, content in {
        "onnxruntime_sliced": fp32.read_bytes(),
        "onnxruntime_sliced_int8": int8.read_bytes(),
    }.items():
        graphs[name] = graph_for("cpu", content, metadata(content))
    seconds = {}
    for name, graph in graphs.items():
        engine = Engine(graph, device="cpu", threads=usable_cores())
        seconds[name] = _warm(lambda run=engine: run(image), 5)
    return seconds | {f"openvino_{k}": value for k, value in _openvino(graphs["onnxruntime_3d"], image, 5).items()}


def api(model: Path, scan: Path, output: Path) -> dict[str, Any]:
    """With the model loaded."""
    import SimpleITK

    segmenter, image = Segmenter(model), SimpleITK.ReadImage(scan)
    array = SimpleITK.GetArrayViewFromImage(image)
    return {
        "segment_file": _warm(lambda: segmenter.segment_file(scan, output)),
        "segment_image": _warm(lambda: segmenter.segment_image(image)),
        "segment_array": _warm(lambda: segmenter.segment_array(array, image.GetSpacing()[::-1])),
    }


def agreement(model: Path, *scans: Path) -> dict[str, Any]:
    """Our masks against the file's ordinary graph on the whole scan, with every head interpolated by torch."""
    import torch

    from nnunet_dpu.runtime.preparation import prepare
    from nnunet_dpu.scans import open_scan

    segmenter, plain = Segmenter(model, postprocess=False), Engine(model.read_bytes(), device="cpu", threads=2)
    spec, worst, differing = segmenter.spec, 1.0, 0
    for path in scans:
        scan = open_scan(path)
        prepared = prepare(scan.load()[0], scan.grid, spec)
        ours, shape = prepared.turn(segmenter.segment_file(path))[prepared.crop], prepared.image.shape[1:]
        padded = np.pad(prepared.image, [(0, 0), *((0, -size % step) for size, step in zip(shape, spec.stride))])
        best, expected = torch.full(ours.shape, -math.inf), torch.zeros(ours.shape, dtype=torch.uint8)
        for label, logits in enumerate(torch.from_numpy(plain(padded[None]))[0, :, *map(slice, shape)]):
            fine = torch.nn.functional.interpolate(logits[None, None], ours.shape, mode="trilinear")[0, 0]
            expected.masked_fill_(fine > best, label)
            torch.maximum(best, fine, out=best)
        masks = ours, expected.numpy()
        wrong = np.not_equal(*masks)
        sizes, errors = (
            sum(np.bincount(mask[where & (mask > 0)], minlength=256) for mask in masks) for where in (True, wrong)
        )
        worst, differing = min(worst, 1 - (errors / sizes.clip(min=1)).max()), differing + int(wrong.sum())
    return {"scans": len(scans), "differing_voxels": differing, "lowest_dice": round(float(worst), 5)}


if __name__ == "__main__":
    calls = {function.__name__: function for function in (passes, engines, api, agreement)}
    print(json.dumps(calls[sys.argv[1]](*map(Path, sys.argv[2:]))))
