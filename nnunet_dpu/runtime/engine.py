"""The network, on ONNX Runtime."""

import base64
import math
import os
import threading
from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime

from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime.logits import Batch, CellLogits, Head
from nnunet_dpu.runtime.spec import CPU_GRAPH_KEY

onnxruntime.disable_telemetry_events()  # In case the program loaded ONNX Runtime before us.
CUDA_BATCH_VOXELS = 2**21


def usable_cores() -> int:
    """The cores that this process may use, which on a cluster are fewer than the machine has."""
    return os.process_cpu_count() or 1


def metadata(model: bytes) -> dict[str, str]:
    """A model file's metadata entries."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _session(model, options, "CPUExecutionProvider").get_modelmeta().custom_metadata_map


def graph_for(device: str, model: bytes, entries: Mapping[str, str]) -> bytes:
    """Which of a model file's graphs a device runs. `entries` are its metadata."""
    return base64.b64decode(entries[CPU_GRAPH_KEY]) if device.startswith("cpu") and CPU_GRAPH_KEY in entries else model


def _session(model: bytes, options: onnxruntime.SessionOptions, provider: object) -> onnxruntime.InferenceSession:
    options.log_severity_level = 3
    try:
        return onnxruntime.InferenceSession(model, options, [provider])
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise DPUError(f"ONNX Runtime {onnxruntime.__version__} cannot load the model: {error}") from error


class Engine:
    """One ONNX Runtime session, started on first use. Safe to call from several threads."""

    def __init__(self, model: bytes, *, device: str, threads: int) -> None:
        kind, _, index = device.partition(":")
        if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
            raise DPUError(f"Unknown device {device!r}. Expected cpu, cuda or cuda:N.")
        self._cuda = kind == "cuda"
        if self._cuda and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            raise DPUError("This ONNX Runtime has no CUDA support. Replace the onnxruntime package by onnxruntime-gpu.")
        # By default cuDNN times every algorithm of every layer, again for each new size of scan.
        cuda = {"device_id": int(index or 0), "cudnn_conv_algo_search": "HEURISTIC"}
        self._provider = ("CUDAExecutionProvider", cuda) if self._cuda else "CPUExecutionProvider"
        self._model, self.threads = model, threads
        self._lock = threading.Lock()
        self._session: onnxruntime.InferenceSession | None = None

    @property
    def session(self) -> onnxruntime.InferenceSession:
        with self._lock:
            if self._session is None:
                self._session = self._start()
            return self._session

    def _start(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.enable_mem_pattern = False  # It would keep a plan for every size of scan.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if self._cuda:
            onnxruntime.preload_dlls()
            # CUDA has no INT8 convolution, and cannot dequantise a bias. This turns both into floats at the start.
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        session = _session(self._model, options, self._provider)
        if self._cuda and "CUDAExecutionProvider" not in session.get_providers():
            raise DPUError("ONNX Runtime could not start CUDA. Check the driver and the device's index.")
        session.disable_fallback()
        return session

    @property
    def feature_density(self) -> float | None:
        """Features a voxel, if the graph answers with those and its head, and not with logits."""
        shapes = {output.name: output.shape for output in self.session.get_outputs()}
        return shapes["weights"][-1] / math.prod(shapes["weights"][1:-1]) if "weights" in shapes else None

    def batch_size(self, window: Sequence[int]) -> int:
        """Windows a pass: a CPU is fastest on what fits its cache, a GPU on many."""
        return max(CUDA_BATCH_VOXELS // math.prod(window), 1) if self._cuda else 1

    def __call__(self, images: np.ndarray) -> Batch:
        """The logits of each of (batch, channel, *size)."""
        session = self.session
        try:
            answer, *head = session.run(None, {"image": images})
        except Exception as error:
            raise DPUError(f"The network failed on an input of {images.shape}. Out of memory? {error}") from error
        return [CellLogits.whole(answer, Head(*head))] if head else answer
