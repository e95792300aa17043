"""What is known of each case in an output folder, as a hidden file a case.

The tables are made from these alone, so that they are whole whichever runs and parts wrote the masks.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nnunet_dpu.files import atomic

RECORDS = ".nnunet-dpu-records"


class Record(NamedTuple):
    """One case. It holds no voxel of the scan.

    Attributes:
        stamps: The size and time of each file of its mask, by its path in the folder. Empty if the case failed.
        volumes: `Volume`s.
        score: None unless it was reviewed. A case that failed has 1, with its error as the flag.
        section: From `Section.pack`, for that `frame`.
    """

    case: str
    stamps: dict[str, list[int]]
    volumes: Sequence[Sequence[Any]] = ()
    score: float | None = None
    flags: Sequence[str] = ()
    frame: int = 0
    section: Sequence[Any] | None = None


class Records:
    """Those of one output folder. Any number of threads and processes may add to them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._root = folder, folder / RECORDS

    def exist(self) -> bool:
        """Whether a run has kept any here."""
        return self._root.exists()

    def stamps(self, files: Sequence[Path]) -> dict[str, list[int]]:
        """What tells whether a mask has been replaced or edited."""
        found = {file.relative_to(self.folder).as_posix(): file.stat() for file in files if file.exists()}
        return {name: [facts.st_size, facts.st_mtime_ns] for name, facts in found.items()}

    def add(self, record: Record) -> None:
        """In place of any that the case had."""
        _write(self._root / f"{record.case}.json", json.dumps(record._asdict()))

    def get(self, case: str) -> Record | None:
        """None if there is none, or if a power cut has left it damaged."""
        try:
            return Record(**json.loads((self._root / f"{case}.json").read_bytes()))
        except FileNotFoundError, ValueError, TypeError:
            return None

    def __iter__(self) -> Iterator[Record]:
        """One at a time, by the case's name."""
        files = (file for file in self._root.rglob("*.json") if not file.name.startswith(".partial-"))
        names = sorted(file.relative_to(self._root).as_posix().removesuffix(".json") for file in files)
        return filter(None, map(self.get, names))

    def publish(self, write: Callable[[], None]) -> None:
        """Call `write`, which reads the records, so that the last of several processes to finish has seen them all.

        Each announces that its records are in, and writes again if another did so meanwhile. That needs no lock, which
        a cluster's file system may not have.
        """
        seen, latest = "", os.urandom(8).hex()
        _write(announcement := self._root / ".finished", latest)
        while latest != seen:
            seen = latest
            write()
            latest = announcement.read_text(encoding="ascii")


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as partial:
        partial.write_text(text, encoding="ascii")
