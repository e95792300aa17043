"""The commands that the other benchmarks leave out, each on a small and a large input."""

import shutil
from pathlib import Path
from typing import Any

from measuring import ACDC, STUDENT, TEACHER, copies, process, run_chosen, trained


def acdc_download(folder: Path, patients: int) -> Path:
    """The dataset, put back into the challenge's layout."""
    for number in range(1, patients + 1):
        name = f"patient{number:03d}"
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "Info.cfg").write_text("ED: 1\nES: 12\n")
        for phase, frame in {"ED": "01", "ES": "12"}.items():
            for pattern, mark in {f"images*/{name}_{phase}_0000.*": "", f"labels*/{name}_{phase}.*": "_gt"}.items():
                shutil.copyfile(next(ACDC.glob(pattern)), folder / name / f"{name}_frame{frame}{mark}.nii.gz")
    return folder


def export(work: Path) -> dict[str, Any]:
    models = {"student": trained(work, "stock_10m_0"), "teacher": TEACHER}
    return {name: process("nnunet-dpu", "export", model, "-o", work / f"{name}.onnx") for name, model in models.items()}


def info(work: Path) -> dict[str, Any]:
    models = {"student": STUDENT, "teacher": work.with_name("export") / "teacher.onnx"}
    return {name: process("nnunet-dpu", "info", model, repeats=5) for name, model in models.items()}


def judge(work: Path) -> dict[str, Any]:
    """`evaluate`, and `report` on two students."""
    runs = {}
    for count in (2, 400):
        scans, labels = (copies(ACDC / f"{kind}Ts", work / f"{kind}{count}", count) for kind in ("images", "labels"))
        masks, page = work / f"masks{count}", work / "report.html"
        process("nnunet-dpu", "predict", "-m", STUDENT, "-i", scans, "-o", masks)
        runs[f"evaluate_{count}"] = process("nnunet-dpu", "evaluate", labels, masks, "-o", work, repeats=3)
        runs[f"report_{count}"] = process(
            "nnunet-dpu", "report", STUDENT, STUDENT, "-i", scans, "--labels", labels, "-o", page
        )
    return runs


def convert(work: Path) -> dict[str, Any]:
    runs = {}
    for patients in (2, 100):
        download, output = acdc_download(work / f"download{patients}", patients), work / f"dataset{patients}"
        shutil.rmtree(output, ignore_errors=True)
        runs[f"{patients}_patients"] = process("nnunet-dpu", "convert", "acdc", download, "-o", output)
    return runs


def demo(work: Path) -> dict[str, Any]:
    shutil.rmtree(work)
    return process("nnunet-dpu", "demo", work)


if __name__ == "__main__":
    run_chosen("commands", {run.__name__: run for run in (export, info, judge, convert, demo)}, __doc__)
