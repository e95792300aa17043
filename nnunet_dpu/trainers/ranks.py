"""What DDP does not do for us. Each function does nothing in a single process."""

from collections.abc import Iterable
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from nnunetv2.utilities.ddp_allgather import AllGatherGrad
from torch import Tensor, distributed


def count() -> int:
    """The number of ranks."""
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def index() -> int:
    """This process's rank."""
    return distributed.get_rank() if count() > 1 else 0


def share[T](items: list[T]) -> list[T]:
    """This rank's part of some work."""
    return items[index() :: count()]


def total(tensor: Tensor) -> Tensor:
    """The differentiable sum over ranks."""
    return AllGatherGrad.apply(tensor).sum(0) if count() > 1 else tensor


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Keep parameters outside the DDP-wrapped network in step."""
    if count() > 1:
        for parameter in parameters:
            if parameter.grad is not None:
                distributed.all_reduce(parameter.grad)
                parameter.grad /= count()


def adopt_first(parameters: Iterable[Tensor]) -> None:
    """Give every rank the parameters of rank 0."""
    if count() > 1:
        for parameter in parameters:
            distributed.broadcast(parameter.detach(), 0)


def agreed(value: float) -> float:
    """Rank 0's value, so that all ranks take the same branch. It passes between hosts, and so waits for no GPU."""
    if count() == 1:
        return value
    shared = torch.tensor(value, dtype=torch.float64)
    distributed.broadcast(shared, 0, _hosts())
    return shared.item()


def wait() -> None:
    """Return once every rank has come this far."""
    if count() > 1:
        distributed.barrier(_hosts())


@cache
def _hosts() -> Any:
    return distributed.new_group(backend="gloo", timeout=timedelta(days=1))  # A teacher's pass may take hours.
