"""Opening a checkpoint without running the code that a pickle can name."""

import re
import zipfile
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from nnunet_dpu.errors import DPUError

FORMAT_VERSION = 2
"""Of the `dpu` entry in a student's checkpoint and the `dpu_architecture` entry in its plans."""
_FOLDER = 0x10


def _numpy_globals() -> list[Any]:
    """What nnU-Net's logs of numpy scalars and arrays unpickle to, under numpy 1's names and numpy 2's."""
    builders = {"scalar": np.float32(0).__reduce__()[0], "_reconstruct": np.zeros(0).__reduce__()[0]}
    named = [(f, f"numpy.{core}.multiarray.{name}") for name, f in builders.items() for core in ("core", "_core")]
    return [*named, np.dtype, np.ndarray, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdUS"}]


def load_checkpoint(source: Path | IO[bytes], name: object) -> dict[str, Any]:
    """Read an nnU-Net v2 checkpoint onto the CPU. Errors call it `name`."""
    try:
        _check_zip(source)
        with torch.serialization.safe_globals(_numpy_globals()):
            checkpoint = torch.load(source, map_location="cpu", weights_only=True)
    except MemoryError, PermissionError, FileNotFoundError:
        raise
    except Exception as error:  # What damage raises depends on the byte that it hit.
        if code := re.search(r"GLOBAL (\S+)", str(error)):
            raise DPUError(f"{name} was refused: opening it would run {code[1]}, which no checkpoint needs.") from None
        raise DPUError(f"{name} is truncated, damaged or not a checkpoint. Copy it again.") from error
    if not isinstance(checkpoint, dict) or not {"network_weights", "trainer_name", "init_args"} <= checkpoint.keys():
        raise DPUError(f"{name} is not an nnU-Net v2 checkpoint. Models of nnU-Net v1 must be retrained with v2.")
    if "configuration" not in checkpoint["init_args"]:
        raise DPUError(f'{name} does not say which configuration it was trained with: "init_args" lacks it.')
    if checkpoint.get("dpu", {}).get("version", 0) > FORMAT_VERSION:
        raise DPUError(f"{name} was written by a newer nnunet-dpu. Upgrade this one.")
    if checkpoint.get("dpu", {}).get("version") == 1:
        _migrate(checkpoint)
    return checkpoint


def _migrate(checkpoint: dict[str, Any]) -> None:
    """Format 1 has no recipe, since all trainings shared one, and holds the state of a teacher's pace."""
    axes = list(checkpoint["inference_allowed_mirroring_axes"] or ())
    record = {key: value for key, value in checkpoint["dpu"].items() if key not in ("lead", "inherited")}
    checkpoint["dpu"] = record | {"version": 2, "recipe": {"augmentation": "light", "mirror_axes": axes}}


def _check_zip(source: Path | IO[bytes]) -> None:
    """A checkpoint is a zip, whose checksums torch writes but does not read. Its older format has none."""
    with source.open("rb") if isinstance(source, Path) else nullcontext(source) as file:
        if file.read(2) == b"PK":
            with zipfile.ZipFile(file) as archive:
                records = archive.infolist()
                # torch leaves a record that is flagged as a folder unread. It can also be told to write no checksums.
                if any(r.external_attr & _FOLDER and not r.is_dir() for r in records) or (
                    any(r.CRC for r in records) and archive.testzip()
                ):
                    raise zipfile.BadZipFile
        file.seek(0)
