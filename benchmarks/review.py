"""`predict --volumes` and `--review`: whether the volumes are right, what the ranking finds, and what both cost.

The review score was chosen on the `_validation` runs. The others take the test scans, and other kinds of spoiling.
The models are those of `training.py`, and for `time_ct` that of `ct.py`.
"""

import csv
import resource
import shutil
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ct
import nibabel
import numpy as np
from measuring import ACDC, HEAD_NECK, STUDENT, process, run_chosen, trained
from scipy.spatial.transform import Rotation
from scipy.stats import spearmanr
from spoiling import HELD_OUT, TUNING, Sample

from nnunet_dpu.files import read_json

WRONG, REVIEWED, SPOILED = 0.7, 0.2, 0.2
"""The true Dice below which a mask is wrong, the share of a cohort that is reviewed, and the share that is spoiled."""
MODELS = {ACDC: "stock_10m_0", HEAD_NECK: "head_neck_teacher"}
COMMAND = """
import sys
from nnunet_dpu.cli.main import main
code = main(sys.argv[2:])
open(sys.argv[1], "w").write(open("/proc/self/status").read())
sys.exit(code)
"""


def model_for(work: Path, dataset: Path) -> Path:
    return trained(work, MODELS[dataset]).parents[1] / "model.onnx"


def predict(model: Path, scans: Path, masks: Path, *options: str) -> dict[str, Any]:
    """Into a new folder. The command reports its own peak memory, since `process` would count this one's too."""
    shutil.rmtree(masks, ignore_errors=True)
    status = masks.with_name("status")
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    run = process(sys.executable, "-c", COMMAND, status, "predict", "-m", model, "-i", scans, "-o", masks, *options)
    spent = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    peak = int(status.read_text().partition("VmHWM:")[2].split()[0])
    return run | {"cpu_seconds": spent, "peak_mb": round(peak * 1024 / 1e6)}


def rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def scored(labels: Path, masks: Path, dataset: Path) -> list[dict[str, str]]:
    """The rows of `evaluate`'s cases.csv."""
    output = masks.with_name("scores")
    process("nnunet-dpu", "evaluate", labels, masks, "-o", output, "--dataset-json", dataset / "dataset.json")
    return rows(output / "cases.csv")


def spoil(work: Path, dataset: Path, part: str, names: Sequence[str], kinds: Sequence[Callable], copies: int) -> None:
    """Each scan as it is, and `copies` times spoiled: by each kind in turn, with a severity from 0.1 to 1."""
    if (work / "whole").exists():
        return
    rng = np.random.default_rng(0)
    for index, name in enumerate(names):
        scan = nibabel.load(dataset / f"images{part}/{name}_0000.nii.gz")
        image, spacing = scan.get_fdata(dtype=np.float32), np.array(scan.header.get_zooms())
        labels = np.asarray(nibabel.load(dataset / f"labels{part}/{name}.nii.gz").dataobj, np.uint8)
        samples = {"clean": (clean := Sample(image - image.min(), labels, spacing))}
        for kind in (kinds[(index * copies + copy) % len(kinds)] for copy in range(copies)):
            samples[kind.__name__] = kind(clean, rng.uniform(0.1, 1), rng)
        for title, sample in samples.items():
            affine = scan.affine * [*(sample.spacing / spacing), 1]
            for folder, voxels in {"scans": np.float32(sample.image + image.min()), "labels": sample.labels}.items():
                (work / folder).mkdir(exist_ok=True)
                nibabel.save(nibabel.Nifti1Image(voxels, affine), work / folder / f"{title}-{name}.nii")
    (work / "whole").touch()


def ranking(work: Path, dataset: Path, copies: int, *, test: bool, model: Path | None = None) -> dict[str, Any]:
    """`found` is for a cohort in which the clean scans recur until `SPOILED` of its cases are spoiled."""
    if test:
        names = sorted(file.name.removesuffix(".nii.gz") for file in (dataset / "labelsTs").iterdir())
        spoil(work, dataset, "Ts", names, HELD_OUT, copies)
    else:
        spoil(work, dataset, "Tr", read_json(dataset / "splits_final.json")[0]["val"], TUNING, copies)
    predict(model or model_for(work, dataset), work / "scans", work / "masks", "--review")
    each: dict[str, list[float]] = {}
    for row in scored(work / "labels", work / "masks", dataset):
        each.setdefault(row["case"], []).extend([float(row["dice"])] if row["dice"] else [])
    ranked = rows(work / "masks/review.csv")
    dice, score = np.array([(np.mean(each[row["case"]]), float(row["score"])) for row in ranked]).T
    kind, flagged = (
        np.array([row["case"].split("-")[0] for row in ranked]),
        np.array([bool(r["flags"]) for r in ranked]),
    )
    clean, wrong = kind == "clean", dice < WRONG
    weights = np.where(clean, (1 - SPOILED) / clean.sum(), SPOILED / (~clean).sum())
    seen = (REVIEWED - (weights.cumsum() - weights)).clip(0, weights)
    return {
        "found": round(seen[wrong].sum() / weights[wrong].sum(), 3),
        "wrong_share": round(weights[wrong].sum(), 3),
        "found_of_wrong": {
            name: [int((wrong & (seen > 0))[kind == name].sum()), int(wrong[kind == name].sum())]
            for name in sorted(set(kind.tolist()))
        },
        "scans": {"clean": int(clean.sum()), "spoiled": int((~clean).sum())},
        "roc_area": round(float((score[wrong, None] > score[~wrong]).mean()), 3),
        "spearman_clean": round(-spearmanr(score[clean], dice[clean])[0], 3),
        "spearman_all": round(-spearmanr(score, dice)[0], 3),
        "flagged": {"wrong": round(flagged[wrong].mean(), 3), "clean": round(flagged[clean].mean(), 3)},
    }


def volumes(work: Path) -> dict[str, Any]:
    """The largest relative difference from `evaluate`, and from a count of voxels times the affine's determinant."""
    frames = [nibabel.load(file) for file in sorted((ACDC / "imagesTs").iterdir())[:2]]
    voxels, affine, turn = [frame.get_fdata(dtype=np.float32) for frame in frames], frames[0].affine, np.eye(4)
    turn[:3, :3] = Rotation.from_euler("xyz", [35, 20, 10], degrees=True).as_matrix()
    (work / "odd").mkdir(exist_ok=True)
    for name, image in {
        "anisotropic": (voxels[0][::2], affine * [2, 1, 0.7, 1]),
        "oblique": (voxels[0], turn @ affine),
        "cine": (np.stack(voxels, -1), turn @ affine),
    }.items():
        nibabel.save(nibabel.Nifti1Image(*image), work / f"odd/{name}.nii.gz")
    result, masks = {}, work / "masks"
    sources = {"acdc": (ACDC, ACDC / "imagesTs"), "head_neck": (HEAD_NECK, HEAD_NECK / "imagesTs")}
    for name, (dataset, scans) in (sources | {"anisotropic_oblique_4d": (ACDC, work / "odd")}).items():
        predict(model_for(work, dataset), scans, masks, "--volumes")
        theirs = {(r["case"], r["name"]): float(r["predicted_volume"] or 0) for r in scored(masks, masks, dataset)}
        found = []
        for row in rows(masks / "volumes.csv"):
            mask = nibabel.load(masks / f"{row['case']}.nii.gz")
            labels = np.asarray(mask.dataobj).reshape(*mask.shape[:3], -1)[..., int(row["frame"])]
            counted = np.count_nonzero(labels == int(row["label"])) * abs(np.linalg.det(mask.affine))
            case = f"{row['case']}[{row['frame']}]" if mask.ndim == 4 else row["case"]
            found.append((1000 * float(row["volume_ml"]), theirs.pop((case, row["name"])), counted))
        ours, *others = np.transpose(found)
        gaps = [float(f"{(np.abs(ours - other) / other.clip(min=1)).max():.1g}") for other in others]
        result[name] = {"rows": len(found), "rows_missing": len(theirs), "evaluate": gaps[0], "counted": gaps[1]}
    return result


def cost(work: Path, model: Path, scans: Path, repeats: int) -> dict[str, Any]:
    """Whole processes, taking turns. Medians, with the ratios taken within each turn."""
    options = {"plain": [], "volumes": ["--volumes"], "review": ["--review"]}
    turns = [{name: predict(model, scans, work / "masks", *o) for name, o in options.items()} for _ in range(repeats)]
    result: dict[str, Any] = {"runs": repeats, "page_kb": round((work / "masks/review.html").stat().st_size / 1e3)}
    for name in options:
        result[name] = {"peak_mb": max(turn[name]["peak_mb"] for turn in turns)}
        for key in ("seconds", "cpu_seconds"):
            ratio = statistics.median(turn[name][key] / turn["plain"][key] for turn in turns)
            result[name] |= {
                key: round(statistics.median(t[name][key] for t in turns), 3),
                f"{key}_ratio": round(ratio, 3),
            }
    return result


def memory(work: Path) -> dict[str, Any]:
    """With both options, on the middle slice of each ACDC test scan, so that 5,000 cases are soon done."""
    (work / "slices").mkdir(exist_ok=True)
    for index, file in enumerate(files := sorted((ACDC / "imagesTs").iterdir())):
        scan = nibabel.load(file)
        nibabel.save(scan.slicer[..., scan.shape[2] // 2 : scan.shape[2] // 2 + 1], work / f"slices/{index}.nii")
    result = {}
    for count in (500, 5000):
        (scans := work / f"scans{count}").mkdir(exist_ok=True)
        for index in range(count):
            if not (link := scans / f"case{index}.nii").exists():
                link.hardlink_to(work / f"slices/{index % len(files)}.nii")
        run = predict(STUDENT, scans, masks := work / "masks", "--volumes", "--review")
        result[str(count)] = {
            "peak_mb": run["peak_mb"],
            "seconds": run["seconds"],
            "page_kb": round((masks / "review.html").stat().st_size / 1e3),
            "rows": [len(rows(masks / name)) for name in ("volumes.csv", "review.csv")],
        }
    return result


if __name__ == "__main__":
    runs = {
        "memory": memory,
        "time_acdc": lambda work: cost(work, STUDENT, ACDC / "imagesTs", 9),
        "time_head_neck": lambda work: cost(work, model_for(work, HEAD_NECK), HEAD_NECK / "imagesTs", 5),
        "time_ct": lambda work: cost(work, ct.student(work), ct.scan(work), 11),
        "volumes": volumes,
        "acdc_validation": partial(ranking, dataset=ACDC, copies=6, test=False),
        "head_neck_validation": partial(ranking, dataset=HEAD_NECK, copies=2, test=False),
        "acdc": partial(ranking, dataset=ACDC, copies=6, test=True),
        "acdc_example": partial(ranking, dataset=ACDC, copies=6, test=True, model=STUDENT),
        "head_neck": partial(ranking, dataset=HEAD_NECK, copies=6, test=True),
    }
    run_chosen("review", runs, __doc__)
