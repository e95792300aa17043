"""The work folder: one job at a time, its log, and the record of what it has written."""

import hashlib
import logging
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock

from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import atomic, file_digest, read_json, write_json
from nnunet_dpu.trainers import ranks

QUIET_SECONDS = 10
logger = logging.getLogger(__name__)


def key(*inputs: object) -> str:
    """The name under which a stage keeps what it made of `inputs`."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


class Progress:
    """Logs a line at once, and then only now and then."""

    def __init__(self) -> None:
        self._next = 0.0

    def __call__(self, line: str) -> None:
        if time.monotonic() > self._next:
            self._next = time.monotonic() + QUIET_SECONDS
            logger.info(line)


@dataclass(frozen=True)
class WorkFolder:
    """Of several ranks, the first holds the lock and writes the log."""

    path: Path

    @property
    def log(self) -> Path:
        return self.path / "distill.log"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock of a process that is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            if ranks.index() == 0:
                try:
                    held.enter_context(filelock.FileLock(self.path / "lock", timeout=0))
                except filelock.Timeout:
                    raise DPUError(
                        f"Another distill is running in {self.path}. Wait, or choose another output."
                    ) from None
                handler, ours = logging.FileHandler(self.log, encoding="utf-8"), logging.getLogger("nnunet_dpu")
                handler.setFormatter(logging.Formatter("%(asctime)s: %(message)s"))
                held.callback(handler.close)
                held.callback(ours.removeHandler, handler)
                held.callback(ours.setLevel, ours.level)
                ours.addHandler(handler)
                ours.setLevel(logging.INFO)
            ranks.wait()
            yield

    def refuse_replacing(self, *outputs: Path) -> None:
        """Stop if one of `outputs` exists, and is not what a run in this folder wrote there."""
        for output in outputs:
            if output.exists() and (output.is_dir() or file_digest(output) not in self._written()):
                raise DPUError(f"{output} exists already, and this job did not write it. Move it, or choose another.")

    def publish(self, files: Mapping[Path, Path]) -> None:
        """Copy finished files out of this folder, each to its target."""
        self.refuse_replacing(*files.values())
        write_json(self.path / "written.json", sorted({*self._written(), *map(file_digest, files)}))
        for source, target in files.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic(target, durable=True) as partial:
                shutil.copyfile(source, partial)

    def _written(self) -> list[str]:
        return read_json(file) if (file := self.path / "written.json").exists() else []
