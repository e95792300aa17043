"""A 512×512×300 CT with 118 classes, and head-and-neck CT, each beside its comparison.

It needs `NNUNET_DPU_DATA`, the `benchmarks` extra, and `training.py`'s `head_neck_teacher`. Students are fitted and
exported once: delete their `*.onnx` after a change to export.
With `NNUNET_DPU_REUSE=1`, the slow comparisons are taken from the last run, and marked so.
"""

import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from many_classes import torsos
from measuring import HEAD_NECK, copies, dice, process, run_chosen, trained
from prediction import ours, stock, stock_command

from nnunet_dpu.files import read_json, write_json

HERE, ROUNDS, STOCK_SECONDS, STOCK_SCANS = Path(__file__).parent, 5, 360, 3
NIBABEL = """
import sys, nibabel, numpy
scan = nibabel.load(sys.argv[1])
numpy.asarray(scan.dataobj)
nibabel.save(nibabel.Nifti1Image(numpy.load(sys.argv[2], mmap_mode="r").T, scan.affine), sys.argv[3])
"""
Result = dict[str, Any]


def made(work: Path, step: str, name: str, mark: str) -> Path:
    """The file `mark` of a folder that a step of `ct_inputs.py` fills."""
    if not any((folder := work.with_name("ct_inputs") / name).glob(mark)):
        process(sys.executable, HERE / "ct_inputs.py", step, folder)
    return next(folder.glob(mark))


def scan(work: Path, kind: str = "nifti") -> Path:
    return made(work, "scan", "scan", "wide/*").parents[1] / kind


def student(work: Path, name: str = "3mm") -> Path:
    torsos(work), scan(work)
    if name == "1.5mm":
        student(work)
    made(work, "fit", name, "raw/*" if name == "untrained" else "results/*/*/fold_0/checkpoint_final.pth")
    return made(work, "export", name, "model.onnx")


def exported(work: Path, name: str, *arguments: object) -> Path:
    if not (model := work.with_name("ct_inputs") / f"{name}.onnx").exists():
        process("nnunet-dpu", "export", *arguments, "-o", model)
    return model


def in_int8(work: Path, name: str) -> Path:
    student(work, name)
    return made(work, "int8", name, "int8.onnx")


def called(*arguments: object) -> Result:
    command = [sys.executable, HERE / "ct_calls.py", *arguments]
    return json.loads(subprocess.check_output(command))


def slow(work: Path, measure: Callable[[], Result]) -> Result:
    if os.environ.get("NNUNET_DPU_REUSE") and (work / "slow.json").exists():
        return read_json(work / "slow.json") | {"from_an_earlier_run": True}
    write_json(work / "slow.json", result := measure())
    return result


def in_turns(commands: dict[str, list[object]]) -> Result:
    """Each one's median over some rounds, since a machine's speed drifts."""
    rounds = [{name: process(*command) for name, command in commands.items()} for _ in range(ROUNDS)]
    return {
        name: {"runs": ROUNDS, "peak_mb": max(each[name]["peak_mb"] for each in rounds)}
        | {"seconds": statistics.median(each[name]["seconds"] for each in rounds)}
        for name in commands
    }


def predict(model: Path, scans: Path, output: Path) -> list[object]:
    return ["nnunet-dpu", "predict", "-m", model, "-i", scans, "-o", output]


def against(runs: Result, name: str) -> Result:
    return {key: run | {f"times_{name}": round(run["seconds"] / runs[name]["seconds"], 2)} for key, run in runs.items()}


def reading(work: Path) -> Result:
    """Against nibabel reading the scan and writing our mask. `wide` is the same voxels at 0.8×0.8×1.5 mm."""
    model, (file,) = student(work), scan(work).iterdir()
    keep = "import sys, numpy; from nnunet_dpu.runtime import Segmenter; "
    keep += "numpy.save(sys.argv[3], Segmenter(sys.argv[1]).segment_file(sys.argv[2]))"
    process(sys.executable, "-c", keep, model, file, work / "mask.npy")
    commands = {kind: predict(model, scan(work, kind), work / kind) for kind in ("nifti", "wide", "dicom")}
    commands["nibabel"] = [sys.executable, "-c", NIBABEL, file, work / "mask.npy", work / "mask.nii.gz"]
    runs = against(in_turns(commands), "nibabel")
    runs["four_scans"] = ours(model, copies(scan(work), work / "four", 4), work / "masks", repeats=3)
    return runs | {"api": called("api", model, file, work / "mask.nii.gz")}


def classes(work: Path) -> Result:
    """118 classes against 15, and the worst case: random weights, whose masks are all border."""
    names = ("3mm", "15_classes", "untrained")
    return against(in_turns({n: predict(student(work, n), scan(work), work / n) for n in names}), "15_classes")


def fine(work: Path) -> Result:
    """A 1.5 mm student."""
    model = student(work, "1.5mm")
    runs = {
        "ours": ours(model, scan(work), work / "ours", repeats=ROUNDS),
        "int8": ours(in_int8(work, "1.5mm"), scan(work), work / "int8", repeats=3),
        "wide": ours(model, scan(work, "wide"), work / "wide", repeats=1),
    }
    return against(runs, "ours")


def _free_memory() -> int:
    return 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])


def _while_it_fits(command: list[object]) -> Result:
    """Stock holds every class at every voxel. It is stopped before the machine's memory, or our patience, runs out."""
    start, free, peak = time.perf_counter(), _free_memory(), 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, start_new_session=True) as child:
        while child.poll() is None:
            seconds, peak = time.perf_counter() - start, max(peak, free - _free_memory())
            if seconds > STOCK_SECONDS or peak > 0.85 * free:
                os.killpg(child.pid, signal.SIGKILL)
            time.sleep(0.2)
    if child.returncode not in (0, -signal.SIGKILL):
        raise SystemExit(f"Failed: {command}")
    return {"seconds": round(seconds, 1), "peak_mb": round(peak / 1e6), "finished": not child.returncode}


def whole_body_stock(work: Path) -> Result:
    """Against `nnUNetv2_predict --disable_tta` on the planned U-Net, whose weights are random."""
    model = work / "Dataset297_Torsos/nnUNetTrainer__nnUNetPlans__3d_fullres"
    shutil.copytree(torsos(work) / "teacher1", model, dirs_exist_ok=True)
    command = stock_command(model, scan(work), work / "stock", "--disable_tta")
    runs = {"ours": ours(student(work), scan(work), work / "ours", repeats=ROUNDS)}
    return against(runs | {"stock_no_tta": slow(work, lambda: _while_it_fits(command))}, "ours")


def openvino(work: Path) -> Result:
    """Our whole process, against nothing but that U-Net's passes."""
    teacher, kinds = exported(work, "teacher", torsos(work) / "teacher1"), ("nifti", "wide")
    runs = slow(work, lambda: called("passes", teacher, *(next(scan(work, kind).iterdir()) for kind in kinds)))
    for kind, windows in zip(kinds, runs.pop("windows")):
        passes = {precision: {"seconds": round(windows * each, 2)} for precision, each in runs["a_pass"].items()}
        own = ours(student(work), scan(work, kind), work / kind, repeats=3)
        runs[kind] = against({"ours": own, **passes}, "ours") | {"windows": windows}
    return runs


def head_neck_model(work: Path, precision: str) -> Path:
    return exported(work, f"head_neck_{precision}", trained(work, "head_neck_teacher"), "--precision", precision)


def head_neck(work: Path) -> Result:
    """The 20 test scans. Stock's U-Net has random weights, and its time for all is that for three, and 17 times its
    time from one mask to the next."""
    unet, scans = made(work, "unet", "head_neck", "*/*/plans.json").parent, HEAD_NECK / "imagesTs"

    def stock_for_all(*options: str) -> Result:
        run = stock(unet, copies(scans, work / "few", STOCK_SCANS), work / "stock", *options)
        written = [file.stat().st_mtime for file in (work / "stock").glob("*.nii.gz")]
        rest = (len(list(scans.iterdir())) - STOCK_SCANS) * (max(written) - min(written)) / (STOCK_SCANS - 1)
        return run | {"timed_seconds": run["seconds"], "seconds": round(run["seconds"] + rest, 1)}

    runs = slow(work, lambda: {"stock": stock_for_all(), "stock_no_tta": stock_for_all("--disable_tta")})
    for precision in ("auto", "fp32"):
        model = head_neck_model(work, precision)
        runs[precision] = run = ours(model, scans, work / precision, repeats=3)
        run["precision"] = json.loads(subprocess.check_output(["nnunet-dpu", "info", model, "--json"]))["about"][
            "precision"
        ]
        run |= {f"times_{name}": round(runs[name]["seconds"] / run["seconds"], 1) for name in ("stock", "stock_no_tta")}
    for precision in ("auto", "fp32"):  # Last, since a child's peak memory counts this process's.
        runs[precision]["dice"] = dice(HEAD_NECK / "labelsTs", work / precision)
    return runs


def engines(work: Path) -> Result:
    """Two students' bodies in both engines."""
    models = {
        "6_classes": [head_neck_model(work, precision) for precision in ("fp32", "int8")],
        "118_classes": [student(work), in_int8(work, "3mm")],
    }
    return {name: called("engines", *pair) for name, pair in models.items()}


def agreement(work: Path) -> Result:
    """How far the shortcuts move the masks. Nothing is timed."""
    scans = sorted((HEAD_NECK / "imagesTs").iterdir())
    return {
        "3mm": called("agreement", student(work), *scan(work).iterdir()),
        "head_neck": called("agreement", head_neck_model(work, "fp32"), *scans),
    }


if __name__ == "__main__":
    benchmarks = (reading, classes, fine, openvino, engines, agreement, whole_body_stock, head_neck)
    run_chosen("ct", {function.__name__: function for function in benchmarks}, __doc__)
