"""The folders that a workflow writes to: pointing nnU-Net at them, and noticing when they are full."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnunet_dpu.errors import DPUError

FULL_BYTES = 2**20


@contextmanager
def variables(**values: object) -> Iterator[None]:
    """Set environment variables for the length of a block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update({name: str(value) for name, value in values.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def naming_a_full_disk(*paths: Path) -> Iterator[None]:
    """Say so if a block fails while the disk of one of `paths` is full. Several libraries hide the system's reason."""
    try:
        yield
    except Exception as error:
        for path in (*paths, Path(tempfile.gettempdir())):
            folder = next(each for each in (path.absolute(), *path.absolute().parents) if each.is_dir())
            if shutil.disk_usage(folder).free < FULL_BYTES:
                raise DPUError(
                    f"The disk that holds {folder} is full. Make room, and run the command again."
                ) from error
        raise
