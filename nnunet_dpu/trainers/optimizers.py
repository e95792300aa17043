"""Optimisers."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from nnunet_dpu.devices import autocast
from nnunet_dpu.trainers.settings import Settings


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum (Jordan et al. 2024) for the first parameter group, AdamW for the others.

    Updates are scaled to AdamW's size (Liu et al. 2025), so one learning rate serves both. torch's own Muon takes
    neither convolution weights nor other parameters.
    """

    mixed_precision = True

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                state = self.state[weight]
                if not state:  # AdamW's loader expects a `step`.
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
                nesterov = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 0.1), 0.9)
                by_shape[weight.shape].append((weight, nesterov.flatten(1)))
                weight.grad = None  # AdamW skips what has no gradient.
        for members in by_shape.values():
            with autocast(members[0][0].device, enabled=self.mixed_precision):
                updates = _orthogonalise(torch.stack([matrix for _, matrix in members]))
            for (weight, _), update in zip(members, updates):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update.view(weight.shape), alpha=-0.2 * max(update.shape) ** 0.5 * group["lr"])
        super().step()


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Push every singular value of each matrix towards 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT.contiguous()
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


def build_optimizer(settings: Settings, network: nn.Module, others: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    """The optimiser for a network and for a method's parameters. Only hidden convolutions have weight decay."""
    hidden: list[nn.Parameter] = []
    rest = list(others)
    for name, parameter in network.named_parameters():
        is_hidden = parameter.ndim > 2 and parameter.shape[1] >= 8 and "seg_layers" not in name
        (hidden if is_hidden else rest).append(parameter)
    kind = {"muon": Muon, "adamw": torch.optim.AdamW, "adam": torch.optim.Adam}[settings.optimizer]
    groups = [{"params": hidden, "weight_decay": settings.weight_decay}, {"params": rest, "weight_decay": 0.0}]
    optimizer = kind(groups, lr=settings.learning_rate, foreach=True)
    if isinstance(optimizer, Muon):
        optimizer.mixed_precision = settings.mixed_precision
    return optimizer
