"""The fastest arithmetic that is safe on a device."""

import torch


def autocast(device: torch.device, *, enabled: bool = True) -> torch.autocast:
    """fp16 on CUDA, as in nnU-Net; bf16 on CPUs with instructions for it; fp32 elsewhere, where bf16 is slower."""
    if device.type == "cuda":
        return torch.autocast("cuda", enabled=enabled)
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.autocast("cpu", torch.bfloat16, enabled=enabled and native)
