"""Starting a student from a wider teacher's own weights, which costs no pass of the teacher."""

import torch
from torch import nn

from nnunet_dpu.architectures.dpunet import DPUNet


def inherit(student: DPUNet, teacher: nn.Module) -> bool:
    """Copy evenly spaced channels of every layer, if the teacher is the same design and nowhere narrower.

    Layers of one width get the same channels, so what the teacher connects stays connected. Returns whether it did.
    """
    if not isinstance(teacher, DPUNet) or _design(teacher) != _design(student):
        return False
    ours, theirs = student.state_dict(), teacher.state_dict()
    if not ours.keys() <= theirs.keys() or any(a > b for a, b in zip(student.spec.widths, teacher.spec.widths)):
        return False
    for name, tensor in ours.items():
        chosen = theirs[name]
        for axis, size in enumerate(tensor.shape):
            chosen = chosen.index_select(axis, torch.arange(size) * chosen.shape[axis] // size)
        tensor.copy_(chosen)
    return True


def _design(network: DPUNet) -> dict[str, object]:
    return vars(network.spec) | {"widths": None}
