"""`nnunet-dpu distill`: from any nnU-Net model to an exported student and its report."""

from nnunet_dpu.workflows.distill.job import Job
from nnunet_dpu.workflows.distill.stages import run_job

__all__ = ["Job", "run_job"]
