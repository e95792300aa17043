"""Getting the most from the training device."""

import ctypes
import platform

import torch

from nnunet_dpu.errors import DPUError


def require_device(device: torch.device, remedy: str) -> None:
    """Stop if the device is not there: a silent move to the CPU could waste a cluster job."""
    if device.type != "cpu" and not torch.get_device_module(device.type).is_available():
        raise DPUError(f"No {device.type} device is available. To train on the CPU, use `{remedy}`.")


def autocast(device: torch.device, *, enabled: bool = True) -> torch.autocast:
    """fp16 on CUDA, as in nnU-Net; bf16 on CPUs with instructions for it; fp32 elsewhere, where bf16 is slower."""
    if device.type == "cuda":
        return torch.autocast("cuda", enabled=enabled)
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.autocast("cpu", torch.bfloat16, enabled=enabled and native)


def keep_freed_memory() -> None:
    """Have glibc reuse freed activations. Faulting their pages in afresh takes a third of a CPU distillation step."""
    if platform.libc_ver()[0] == "glibc":
        for parameter in (-1, -3):  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(parameter, 2**30)
