"""`nnunet-dpu distill` without labels."""

import shutil
from pathlib import Path
from typing import Any

from measuring import ACDC, HEAD_NECK, TEACHER, dice, process, run_chosen, trained

from nnunet_dpu.files import read_json, write_json

SPLIT = read_json(ACDC / "splits_final.json")[0]


def images(folder: Path, names: list[str], kind: str = "imagesTr") -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (file,) = (ACDC / kind).glob(f"{name}*")
        shutil.copyfile(file, folder / file.name)
    return folder


def distill(work: Path, *options: object, teacher: Path = TEACHER, **settings: object) -> dict[str, Any]:
    """With none of nnU-Net's variables set."""
    write_json(work / "settings.json", settings)
    bare = ["env", *(part for kind in ("raw", "preprocessed", "results") for part in ("-u", f"nnUNet_{kind}"))]
    return process(
        *bare,
        "nnunet-dpu",
        "distill",
        teacher,
        "--settings",
        work / "settings.json",
        "-o",
        work / "model.onnx",
        *options,
    )


def scored(work: Path, *options: object, test: Path = ACDC, **settings: Any) -> dict[str, Any]:
    run = distill(work, *options, **settings)
    process("nnunet-dpu", "predict", "-m", work / "model.onnx", "-i", test / "imagesTs", "-o", work / "masks")
    student = read_json(work / "model.report.json")["models"][1]
    return run | {"verdict": student["verdict"], "test_dice": dice(test / "labelsTs", work / "masks")}


def ten_scans(work: Path) -> dict[str, Any]:
    """Ten to learn from and one held out. Scored on the validation patients too."""
    run = scored(work, "--images", images(work / "in", SPLIT["train"][::13]), epochs=10, iterations_per_epoch=240)
    scans, labels = (images(work / kind, SPLIT["val"], kind) for kind in ("imagesTr", "labelsTr"))
    process("nnunet-dpu", "predict", "-m", work / "model.onnx", "-i", scans, "-o", work / "validation")
    return run | {"validation_dice": dice(labels, work / "validation")}


def head_neck(work: Path) -> dict[str, Any]:
    """Under a student that had the labels, whose weights are not passed on: a downloaded teacher has none to pass."""
    options = "--images", HEAD_NECK / "imagesTr", "--budget", "15m"
    return scored(work, *options, test=HEAD_NECK, teacher=trained(work, "head_neck_teacher"), inherit=False)


RUNS = {
    "all_8m": lambda work: scored(work, "--images", images(work / "in", SPLIT["train"]), "--budget", "8m"),
    "eleven_4m": lambda work: scored(work, "--images", images(work / "in", SPLIT["train"][::13]), "--budget", "4m"),
    "ten_2400_steps": ten_scans,
    "head_neck_15m": head_neck,
}

if __name__ == "__main__":
    run_chosen("distill", RUNS, __doc__)
