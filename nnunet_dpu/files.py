"""Writing files so that a kill or a full disk never leaves half of one under its final name."""

import csv
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnunet_dpu.errors import DPUError


@contextmanager
def atomic(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a hidden sibling of `path` with the same extension, and rename it once the block succeeds.

    Args:
        path: The final name.
        durable: Flush to the disk before renaming, so that the file also survives a power cut.
    """
    partial = path.with_name(f".partial-{os.urandom(4).hex()}-{path.name}")
    try:
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    """Parse a JSON file."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DPUError(f"{path} is not valid JSON: {error}") from error


def write_json(path: Path, content: Any) -> None:
    """Write a JSON file atomically."""
    with atomic(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


@contextmanager
def spreadsheet(path: Path) -> Iterator[Callable[[Iterable[object]], object]]:
    """Write a CSV file atomically, with the function that adds a row. Text that looks like a formula gets a `'`."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    with atomic(path) as partial, partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        yield lambda row: writer.writerow(map(as_text, row))


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's content. It is read once for as long as it stays unchanged."""
    facts = path.stat()
    return _digest(path, facts.st_ctime_ns, facts.st_size)


@functools.lru_cache(2**16)
def _digest(path: Path, changed: int, size: int) -> str:
    import hashlib  # Loads OpenSSL, which a prediction can start without.

    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
