"""Running an exported model in a process of its own, to measure its time and memory as a user would meet them."""

import os
import pickle
import platform
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.batch import mask_path, segment_cases
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.engine import usable_cores


class Measurement(NamedTuple):
    """The masks by case, the whole process's seconds, and its peak memory in bytes (on Linux only)."""

    masks: dict[str, Path]
    seconds: float
    peak_bytes: int | None


def processor() -> str:
    """The CPU's name and the cores in use."""
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor() or platform.machine()}, {usable_cores()} cores"


def peak_bytes() -> int | None:
    """This process's peak resident memory. `getrusage` would count its parent's too."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) * 1024 if peak else None


def measure(
    model: Path, cases: Sequence[Case], folder: Path, *, mirror: bool = False, sliding_window: bool = False
) -> Measurement:
    """Segment `cases` into `folder`."""
    job = pickle.dumps((model, list(cases), folder, {"mirror": mirror, "sliding_window": sliding_window}))
    start, environment = time.perf_counter(), os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    child = subprocess.run([sys.executable, "-P", "-m", __name__], input=job, capture_output=True, env=environment)
    seconds = time.perf_counter() - start
    if child.returncode:
        raise DPUError(child.stderr.decode(errors="replace").strip() or f"Running {model} was killed. Out of memory?")
    return Measurement({case.name: mask_path(case, folder) for case in cases}, seconds, int(child.stdout) or None)


def _work() -> None:
    model, cases, folder, options = pickle.load(sys.stdin.buffer)
    outcomes = list(segment_cases(Segmenter(model, **options), cases, folder))
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        sys.exit("\n".join(errors))
    sys.stdout.write(str(peak_bytes() or 0))


if __name__ == "__main__":
    _work()
