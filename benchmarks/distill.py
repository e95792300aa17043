"""`nnunet-dpu distill` without labels, with few, and on ten times the cases."""

import shutil
from pathlib import Path
from typing import Any

from measuring import ACDC, HEAD_NECK, TEACHER, dice, process, run_chosen, trained

from nnunet_dpu.files import read_json, write_json

SPLIT = read_json(ACDC / "splits_final.json")[0]
PATIENTS = sorted({name[:10] for name in SPLIT["train"]})


def cases_of(patients: list[str]) -> list[str]:
    return [name for name in SPLIT["train"] if name[:10] in patients]


def images(folder: Path, names: list[str], copies: int = 1) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        for prefix in ["", *map(str, range(1, copies))]:
            shutil.copyfile(ACDC / f"imagesTr/{name}_0000.nii.gz", folder / f"{prefix}{name}_0000.nii.gz")
    return folder


def dataset(folder: Path, training: list[str], copies: int = 1) -> Path:
    """Some training cases and the validation cases, with their labels."""
    split = {"train": [f"{copy or ''}{name}" for name in training for copy in range(copies)], "val": SPLIT["val"]}
    images(folder / "imagesTr", training, copies)
    images(folder / "imagesTr", SPLIT["val"])
    (folder / "labelsTr").mkdir(exist_ok=True)
    for name in split["train"] + split["val"]:
        shutil.copyfile(ACDC / f"labelsTr/{name.lstrip('0123456789')}.nii.gz", folder / f"labelsTr/{name}.nii.gz")
    write_json(folder / "dataset.json", read_json(ACDC / "dataset.json"))
    write_json(folder / "splits_final.json", [split])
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


def scaled(work: Path, copies: int) -> dict[str, Any]:
    """A budget so short that preprocessing dominates, and long enough to fill the cache of cases."""
    return distill(work, "--dataset", dataset(work / "data", SPLIT["train"], copies), "--budget", "1m")


def few(work: Path) -> Path:
    return dataset(work / "data", cases_of(PATIENTS[::7]))


def ten_and_sixty(work: Path, teacher: Path = TEACHER) -> dict[str, Any]:
    unlabelled = images(work / "in", SPLIT["train"])
    return scored(work, "--dataset", few(work), "--images", unlabelled, "--budget", "8m", teacher=teacher)


def ten_scans(work: Path) -> dict[str, Any]:
    """Ten to learn from and one held out. Scored on the validation patients too."""
    run = scored(work, "--images", images(work / "in", SPLIT["train"][::13]), epochs=10, iterations_per_epoch=240)
    validation = dataset(work / "validation", [])
    process(
        "nnunet-dpu", "predict", "-m", work / "model.onnx", "-i", validation / "imagesTr", "-o", validation / "masks"
    )
    return run | {"validation_dice": dice(validation / "labelsTr", validation / "masks")}


def head_neck(work: Path) -> dict[str, Any]:
    """Under a student that had the labels, whose weights are not passed on: a downloaded teacher has none to pass."""
    options = "--images", HEAD_NECK / "imagesTr", "--budget", "15m"
    return scored(work, *options, test=HEAD_NECK, teacher=trained(work, "head_neck_teacher"), inherit=False)


RUNS = {
    "all_8m": lambda work: scored(work, "--images", images(work / "in", SPLIT["train"]), "--budget", "8m"),
    "eleven_4m": lambda work: scored(work, "--images", images(work / "in", SPLIT["train"][::13]), "--budget", "4m"),
    "ten_2400_steps": ten_scans,
    "head_neck_15m": head_neck,
    "ten_labelled": lambda work: scored(work, "--dataset", few(work), "--budget", "8m", method=None),
    "ten_and_sixty": ten_and_sixty,
    "ten_and_sixty_wide_teacher": lambda work: ten_and_sixty(work, trained(work, "wide_teacher")),
    "cases_140": lambda work: scaled(work, 1),
    "cases_1400": lambda work: scaled(work, 10),
}

if __name__ == "__main__":
    run_chosen("distill", RUNS, __doc__)
