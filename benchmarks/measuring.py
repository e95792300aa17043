"""What the benchmarks share."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any

from filelock import FileLock
from nnunetv2.paths import nnUNet_raw, nnUNet_results

from nnunet_dpu.evaluation.folders import evaluate
from nnunet_dpu.evaluation.measurement import processor

ACDC, HIPPOCAMPUS, HEAD_NECK = (
    Path(nnUNet_raw, f"Dataset{name}") for name in ("027_ACDC", "004_Hippocampus", "701_HeadNeck")
)
TEACHER = Path(nnUNet_results, ACDC.name, "nnUNetTrainer__nnUNetPlans__2d")
STUDENT = Path(__file__).parents[1] / "examples/acdc/model.onnx"
WIDE_TEACHER = STUDENT.with_name("small_teacher.pth")
RESULTS = Path(__file__).with_name("results")


def trained(work: Path, name: str) -> Path:
    """The model folder of one of `training.py`'s runs, beside the folder `work`."""
    if folders := list(work.with_name(name).glob("Dataset*/nnUNetTrainer*")):
        return folders[0]
    raise SystemExit(f"First run: training.py {work.parent} --only {name}")


def copies(source: Path, target: Path, count: int) -> Path:
    """`count` of a folder's files, going round as often as it takes."""
    files = sorted(source.iterdir())
    target.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        file = files[index % len(files)]
        shutil.copyfile(file, target / f"{index // len(files)}{file.name}")
    return target


def dice(labels: Path, masks: Path) -> float:
    """The mean Dice of a folder of masks, in points."""
    return round(100 * evaluate(labels, masks, masks.with_name("scores"))["mean"]["dice"]["mean"], 2)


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
    versions = {
        package: version(package) for package in ("nnunetv2", "torch", *packages_distributions()["onnxruntime"])
    }
    path = RESULTS / f"{benchmark}.json"
    machine = {"hardware": processor(), "avx512": "avx512f" in Path("/proc/cpuinfo").read_text(), "versions": versions}
    with FileLock(Path(tempfile.gettempdir(), "nnunet_dpu_results.lock")):
        known = json.loads(path.read_bytes()) if path.exists() else {}
        path.write_text(json.dumps(known | {name: result | machine}, indent=2) + "\n")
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
