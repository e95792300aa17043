"""From a trained nnU-Net model to one ONNX file."""

import nnunet_dpu.runtime  # noqa: F401 (turns ONNX Runtime's telemetry off before anything here loads it)
