"""One optimisation step."""

import torch
from torch import Tensor, nn

from nnunet_dpu.distillation.objective import Objective
from nnunet_dpu.errors import DPUError
from nnunet_dpu.losses.reference import Reference
from nnunet_dpu.trainers import ranks

MAX_GRADIENT_NORM = 12
MAX_FAILED_STEPS = 30
"""In a row. CUDA's gradient scaler overflows on purpose for up to 16 while it finds its scale."""


class Stepper:
    """Takes steps without waiting for the device. A gradient that is not finite counts as zero, until that persists.

    Attributes:
        gradient_norm: The last step's, before clipping.
    """

    def __init__(
        self, network: nn.Module, objective: Objective, optimizer: torch.optim.Optimizer, device: torch.device
    ) -> None:
        self.network, self.objective, self.optimizer = network, objective, optimizer
        self.scaler = torch.GradScaler(enabled=device.type == "cuda" and objective.mixed_precision)
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._failed = {distil: torch.zeros((), device=device) for distil in (False, True)}
        self._taken = dict.fromkeys(self._failed, 0)

    def __call__(self, images: Tensor, reference: Reference, *, step: int, learning_rate: float) -> dict[str, Tensor]:
        """Returns the terms of the loss, on the device."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.zero_grad()
        terms = self.objective.terms(self.network, images, reference, step)
        stacked = torch.stack(list(terms.values()))
        self.scaler.scale(stacked.sum()).backward()
        if self.objective.method is not None:
            ranks.average_gradients(self.objective.method.parameters())
        self.scaler.unscale_(self.optimizer)
        self._clip()
        self.optimizer.step()
        self.scaler.update()
        values = dict(zip(terms, stacked.detach()))
        self._stop_if_failing(values)
        return values

    def _clip(self) -> None:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        self.gradient_norm = nn.utils.get_total_norm(gradients, foreach=True)
        torch._foreach_mul_(gradients, (MAX_GRADIENT_NORM / self.gradient_norm).clamp_max(1))
        for gradient in gradients:  # If the norm is not finite, all are now zero or NaN.
            gradient.nan_to_num_(0)

    def _stop_if_failing(self, terms: dict[str, Tensor]) -> None:
        distil = len(terms) > 1
        self._failed[distil] = (self._failed[distil] + 1) * ~self.gradient_norm.isfinite()
        self._taken[distil] += 1
        if self._taken[distil] % MAX_FAILED_STEPS == 0 and self._failed[distil] >= MAX_FAILED_STEPS:
            cause = ", ".join(name for name, value in terms.items() if not value.isfinite()) or "the gradient"
            raise DPUError(
                f"Training stopped: {cause} has not been finite for {MAX_FAILED_STEPS} steps. If that is a "
                'distillation term, check the teacher. Otherwise lower learning_rate or set "mixed_precision": false.'
            )
