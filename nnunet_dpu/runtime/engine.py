"""The network, on ONNX Runtime."""

import os
import threading
from collections.abc import Sequence

import numpy as np
import onnxruntime

from nnunet_dpu.errors import DPUError

onnxruntime.disable_telemetry_events()  # In case the program loaded ONNX Runtime before us.
CUDA_BATCH_VOXELS = 2**21


def usable_cores() -> int:
    """The cores that this process may use, which on a cluster are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Engine:
    """One ONNX Runtime session, started on first use. Safe to call from several threads."""

    def __init__(self, model: bytes, *, device: str, threads: int) -> None:
        kind, _, index = device.partition(":")
        if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
            raise DPUError(f"Unknown device {device!r}. Expected cpu, cuda or cuda:N.")
        self._cuda = kind == "cuda"
        if self._cuda and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            raise DPUError("This ONNX Runtime has no CUDA support. Replace the onnxruntime package by onnxruntime-gpu.")
        self._provider = (
            ("CUDAExecutionProvider", {"device_id": int(index or 0)}) if self._cuda else "CPUExecutionProvider"
        )
        self._model, self._threads = model, threads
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
        options.intra_op_num_threads, options.log_severity_level = self._threads, 3
        options.enable_mem_pattern = False  # It would keep a plan for every size of scan.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if self._cuda:
            onnxruntime.preload_dlls()
        try:
            session = onnxruntime.InferenceSession(self._model, options, [self._provider])
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise DPUError(f"ONNX Runtime {onnxruntime.__version__} cannot load the model: {error}") from error
        if self._cuda and "CUDAExecutionProvider" not in session.get_providers():
            raise DPUError("ONNX Runtime could not start CUDA. Check the driver and the device's index.")
        session.disable_fallback()
        return session

    def batch_size(self, window: Sequence[int]) -> int:
        """Windows a pass: a CPU is fastest on what fits its cache, a GPU on many."""
        return max(CUDA_BATCH_VOXELS // int(np.prod(window)), 1) if self._cuda else 1

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Logits for (batch, channel, *size)."""
        session = self.session
        try:
            return session.run(None, {"image": images})[0]
        except Exception as error:
            raise DPUError(f"The network failed on an input of {images.shape}. Out of memory? {error}") from error
