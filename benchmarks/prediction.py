"""Files in to masks out, beside stock `nnUNetv2_predict`. See docs/benchmarks.md for what must be in place."""

import shutil
from pathlib import Path
from typing import Any

from measuring import ACDC, HIPPOCAMPUS, STUDENT, TEACHER, call, copies, dice, process, run_chosen, trained

from nnunet_dpu.evaluation.folders import label_files, score_files
from nnunet_dpu.runtime import Segmenter


def ours(model: Path, scans: Path, output: Path, *options: str, repeats: int = 7) -> dict[str, Any]:
    return process("nnunet-dpu", "predict", "-m", model, "-i", scans, "-o", output, *options, repeats=repeats)


def stock_command(model: Path, scans: Path, output: Path, *options: str) -> list[object]:
    command = ["env", f"nnUNet_results={model.parents[1]}", "nnUNetv2_predict", "-i", scans, "-o", output, "-f", 0]
    command += ["-d", model.parent.name, "-c", model.name.rpartition("__")[2], "-device", "cpu"]
    return [*command, "--disable_progress_bar", *options]


def stock(model: Path, scans: Path, output: Path, *options: str, repeats: int = 1) -> dict[str, Any]:
    return process(*stock_command(model, scans, output, *options), repeats=repeats)


def beside_stock(student: Path, model: Path, scans: Path, work: Path, repeats: int = 1) -> dict[str, Any]:
    """Ours, stock with its defaults, and stock without mirroring."""
    runs = {"ours": ours(student, scans, work / "ours")}
    for name, options in {"stock": [], "stock_no_tta": ["--disable_tta"]}.items():
        runs[name] = stock(model, scans, work / name, *options, repeats=repeats)
        runs[name]["times_ours"] = round(runs[name]["seconds"] / runs["ours"]["seconds"], 1)
    return runs


def with_dice(runs: dict[str, Any], work: Path, dataset: Path = ACDC) -> dict[str, Any]:
    for name, run in runs.items():
        run["dice"] = dice(dataset / "labelsTs", work / name)
    return runs


def acdc(work: Path) -> dict[str, Any]:
    """The 40 test scans."""
    runs = beside_stock(STUDENT, TEACHER, ACDC / "imagesTs", work)
    runs["ours_mirror"] = ours(STUDENT, ACDC / "imagesTs", work / "ours_mirror", "--mirror", repeats=3)
    return with_dice(runs, work)


def teacher(work: Path) -> dict[str, Any]:
    """The exported teacher itself, with no mirroring on either side."""
    runs = {"stock": stock(TEACHER, ACDC / "imagesTs", work / "stock", "--disable_tta")}
    for precision in ("fp32", "int8"):
        process("nnunet-dpu", "export", TEACHER, "-o", work / "teacher.onnx", "--precision", precision)
        runs[precision] = run = ours(work / "teacher.onnx", ACDC / "imagesTs", work / precision, repeats=1)
        scores = score_files(label_files(work / "stock"), label_files(work / precision), None)
        run["worst_case_agreement"] = min(sum(s.dice for s in case.values()) / len(case) for case in scores.values())
        run["speed_up"] = round(runs["stock"]["seconds"] / run["seconds"], 2)
    return with_dice(runs, work)


def cold(work: Path) -> dict[str, Any]:
    """One scan."""
    (work / "scan").mkdir(exist_ok=True)
    shutil.copy(min((ACDC / "imagesTs").iterdir()), work / "scan")
    return beside_stock(STUDENT, TEACHER, work / "scan", work, repeats=3)


def api(work: Path) -> dict[str, Any]:
    """Seconds a scan through the Python API, with the model loaded."""
    from concurrent.futures import ThreadPoolExecutor

    import SimpleITK

    segmenter, single, files = Segmenter(STUDENT), Segmenter(STUDENT, threads=1), sorted((ACDC / "imagesTs").iterdir())
    images = [SimpleITK.ReadImage(file) for file in files]
    arrays = [(SimpleITK.GetArrayFromImage(image), image.GetSpacing()[::-1]) for image in images]
    with ThreadPoolExecutor(segmenter.threads) as pool:
        calls = {
            "segment_file": lambda: [segmenter.segment_file(file, work / "mask.nii.gz") for file in files],
            "segment_image": lambda: [segmenter.segment_image(image) for image in images],
            "segment_array": lambda: [segmenter.segment_array(*array) for array in arrays],
            "segment_file_a_thread_each": lambda: list(pool.map(single.segment_file, files)),
        }
        seconds = {name: round(call(function, 3) / len(files), 4) for name, function in calls.items()}
    return {"load": call(lambda: Segmenter(STUDENT), 5), **seconds}


def many(work: Path) -> dict[str, Any]:
    """400 scans against 40."""
    copies(ACDC / "imagesTs", work / "scans", 400)
    return {
        "40": ours(STUDENT, ACDC / "imagesTs", work / "40"),
        "400": ours(STUDENT, work / "scans", work / "400", repeats=3),
    }


def rivals(work: Path) -> dict[str, Any]:
    """Our student and the teacher's design at half and quarter width, each distilled for ten minutes."""
    runs = {}
    for name, source in {"ours": "stock_10m_0", "half": "half_10m_0", "quarter": "quarter_10m_0"}.items():
        process("nnunet-dpu", "export", trained(work, source), "-o", work / f"{name}.onnx", "--precision", "int8")
        for precision, model in {"int8": work / f"{name}.onnx", "fp32": work.with_name(source) / "model.onnx"}.items():
            runs[f"{name}_{precision}"] = ours(model, ACDC / "imagesTs", work / f"{name}_{precision}", repeats=3)
    return with_dice(runs, work)


def hippocampus(work: Path) -> dict[str, Any]:
    """The 26 test volumes in 3D."""
    process("nnunet-dpu", "export", trained(work, "hippocampus_student"), "-o", work / "model.onnx")
    runs = beside_stock(work / "model.onnx", trained(work, "hippocampus_teacher"), HIPPOCAMPUS / "imagesTs", work)
    return with_dice(runs, work, HIPPOCAMPUS)


if __name__ == "__main__":
    # `api` is last because a child's peak memory counts this process's, which it raises.
    benchmarks = (many, cold, hippocampus, acdc, rivals, teacher, api)
    run_chosen("prediction", {function.__name__: function for function in benchmarks}, __doc__)
