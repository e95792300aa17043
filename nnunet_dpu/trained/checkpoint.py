"""Opening a checkpoint without running the code that a pickle can name."""

import pickle
import re
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from nnunet_dpu.errors import DPUError

FORMAT_VERSION = 1
"""Of the `dpu` entry in a student's checkpoint and the `dpu_architecture` entry in its plans."""


def _numpy_globals() -> list[Any]:
    """What nnU-Net's logs of numpy scalars and arrays unpickle to, under numpy 1's names and numpy 2's."""
    builders = {"scalar": np.float32(0).__reduce__()[0], "_reconstruct": np.zeros(0).__reduce__()[0]}
    named = [(f, f"numpy.{core}.multiarray.{name}") for name, f in builders.items() for core in ("core", "_core")]
    return [*named, np.dtype, np.ndarray, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdUS"}]


def load_checkpoint(source: Path | IO[bytes], name: object) -> dict[str, Any]:
    """Read an nnU-Net v2 checkpoint onto the CPU. Errors call it `name`."""
    try:
        with torch.serialization.safe_globals(_numpy_globals()):
            checkpoint = torch.load(source, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        if code := re.search(r"GLOBAL (\S+)", str(error)):
            raise DPUError(f"{name} was refused: opening it would run {code[1]}, which no checkpoint needs.") from None
        raise DPUError(f"{name} is truncated, damaged or not a checkpoint. Copy it again.") from error
    if not isinstance(checkpoint, dict) or not {"network_weights", "trainer_name", "init_args"} <= checkpoint.keys():
        raise DPUError(f"{name} is not an nnU-Net v2 checkpoint. Models of nnU-Net v1 must be retrained with v2.")
    if checkpoint.get("dpu", {}).get("version", 0) > FORMAT_VERSION:
        raise DPUError(f"{name} was written by a newer nnunet-dpu. Upgrade this one.")
    return checkpoint
