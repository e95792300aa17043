"""From scans to answers: masks, their volumes, and which to check first. Needs neither torch nor nnU-Net."""

from nnunet_dpu.cohort.assessment import assess
from nnunet_dpu.cohort.folder import predict_folder

__all__ = ["assess", "predict_folder"]
