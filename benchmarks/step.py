"""One CPU distillation step on four ACDC patches: the default path, beside the same step in plain fp32.

Plain means torch's defaults: fp32, channels first, the teacher as nnU-Net builds it, and the allocator left alone.
"""

import multiprocessing
import sys
from pathlib import Path
from typing import Any

import torch
from measuring import call, record

from nnunet_dpu.architectures.dpunet import DPUNet
from nnunet_dpu.devices import keep_freed_memory
from nnunet_dpu.distillation.methods import MAVKD
from nnunet_dpu.distillation.objective import Objective
from nnunet_dpu.distillation.teacher import Teacher
from nnunet_dpu.evaluation.measurement import peak_bytes
from nnunet_dpu.losses.reference import Reference
from nnunet_dpu.losses.supervised import Dice
from nnunet_dpu.trained.location import locate
from nnunet_dpu.trained.model import TrainedModel
from nnunet_dpu.trainers import variants
from nnunet_dpu.trainers.optimizers import build_optimizer
from nnunet_dpu.trainers.step import Stepper


def time_step(folder: Path, trainer: str, tuned: bool) -> dict[str, Any]:
    model, cpu = TrainedModel.load(locate(folder)), torch.device("cpu")
    settings, spec = getattr(variants, trainer).plan(model.setup)
    patch, heads, networks = model.setup.configuration.patch_size, model.setup.heads, list(model.networks.values())
    student, teacher, images = DPUNet(spec, 1, len(heads)), Teacher(networks, cpu, 2), torch.randn(4, 1, *patch)
    del model
    if tuned:
        keep_freed_memory()
        images = images.to(memory_format=torch.channels_last)
        networks.clear()
    else:
        teacher._networks = networks
        student.to(memory_format=torch.contiguous_format)
    reference = Reference.from_labels(torch.randint(len(heads), (4, *patch)), heads, regions=False, ignore=None)
    method = MAVKD(alpha=1, beta=1, temperature=2)
    objective = Objective(dice=Dice(batch=True), teacher=teacher, method=method, mixed_precision=tuned)
    objective.prepare(student, images, reference)
    step = Stepper(student.train(), objective, build_optimizer(settings, student, method.parameters()), cpu)
    seconds = call(lambda: step(images, reference, learning_rate=1e-3, distil=True), 9)
    return {"seconds": seconds, "peak_mb": round((peak_bytes() or 0) / 1e6)}


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in ("nnUNetTrainerDPUMAVKD", "nnUNetTrainerDPUFastMAVKD"):
            default, plain = (pool.apply(time_step, (Path(sys.argv[1]), name, tuned)) for tuned in (True, False))
            record(
                "step",
                name,
                {"default": default, "plain": plain, "speed_up": round(plain["seconds"] / default["seconds"], 2)},
            )
