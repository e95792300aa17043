"""Segmenting with an exported model: read, prepare, infer, restore, write. Needs neither torch nor nnU-Net."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads this when it loads.

from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime.segmenter import Segmenter

__all__ = ["DPUError", "Segmenter"]
