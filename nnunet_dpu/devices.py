"""Getting the most from the training device."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nnunet_dpu.errors import DPUError


def require_device(device: torch.device, remedy: str) -> None:
    """Stop if the device is not there: a silent move to the CPU could waste a cluster job."""
    if device.type not in ("cpu", "cuda"):
        raise DPUError(f"Training on {device.type} is not supported, only on cuda and cpu. Use `{remedy}`.")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise DPUError(f"No {device.type} device is available. To train on the CPU, use `{remedy}`.")


def autocast(device: torch.device, *, enabled: bool = True) -> torch.autocast:
    """fp16 on CUDA, as in nnU-Net; bf16 on CPUs with instructions for it; fp32 elsewhere, where bf16 is slower."""
    if device.type == "cuda":
        return torch.autocast("cuda", enabled=enabled)
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.autocast("cpu", torch.bfloat16, enabled=enabled and native)


class _SoundConvolutions(TorchFunctionMode):
    """Runs a 3D convolution in fp32 if its input is under 3 voxels along an axis, where it costs next to nothing.

    oneDNN's bf16 kernel returns uninitialised memory as the weight gradient of many such inputs.
    """

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.conv3d and min(args[0].shape[2:]) < 3:
            with torch.autocast("cpu", enabled=False):
                return func(args[0].float(), *args[1:], **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


@contextmanager
def training_precision(images: Tensor, *, mixed: bool) -> Iterator[None]:
    """`autocast`, for a pass over `images` that will be differentiated."""
    with autocast(images.device, enabled=mixed):
        at_risk = images.ndim == 5 and torch.is_autocast_enabled("cpu")
        with _SoundConvolutions() if at_risk else nullcontext():
            yield


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued there."""
    return torch.as_tensor(values).to(device, non_blocking=True)


def tune(device: torch.device) -> None:
    """Set the process up for many steps of a few fixed sizes."""
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    else:
        keep_freed_memory()


def keep_freed_memory() -> None:
    """Have glibc reuse freed activations. Faulting their pages in afresh takes a third of a CPU distillation step."""
    if platform.libc_ver()[0] == "glibc":
        for parameter in (-1, -3):  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(parameter, 2**30)
