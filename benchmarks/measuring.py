"""What the benchmarks share."""

import argparse
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nnunet_dpu.evaluation.measurement import processor


def process(*command: object, repeats: int = 1) -> dict[str, Any]:
    """The median seconds of a whole process, and the peak memory of its largest part."""
    seconds, peak = [], 0
    for _ in range(repeats):
        start = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        seconds.append(time.perf_counter() - start)
        peak = max(peak, usage.ru_maxrss)
        if status:
            raise SystemExit(f"Failed: {command}")
    return {"seconds": round(statistics.median(seconds), 3), "runs": repeats, "peak_mb": round(peak * 1024 / 1e6)}


def call(function: Callable[[], object], repeats: int) -> float:
    """The median seconds of a call."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return round(statistics.median(seconds), 4)


def record(benchmark: str, name: str, result: dict[str, Any]) -> None:
    """Print a result, and keep it in `results/<benchmark>.json` with the hardware and versions."""
    versions = {package: version(package) for package in ("nnunetv2", "torch", "onnxruntime")}
    path = Path(__file__).with_name("results") / f"{benchmark}.json"
    path.parent.mkdir(exist_ok=True)
    known = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(
        json.dumps(known | {name: result | {"hardware": processor(), "versions": versions}}, indent=2) + "\n"
    )
    print(name, json.dumps(result), flush=True)


def run_chosen(benchmark: str, runs: Mapping[str, Callable[[Path], dict[str, Any]]], description: str) -> None:
    """The command line of a benchmark with several runs, each of which gets a folder of its own."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=runs, default=list(runs))
    arguments = parser.parse_args()
    for name in arguments.only:
        (arguments.work / name).mkdir(parents=True, exist_ok=True)
        record(benchmark, name, runs[name](arguments.work / name))
