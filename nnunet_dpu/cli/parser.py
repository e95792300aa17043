"""The commands and their options."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path

from nnunet_dpu import __version__
from nnunet_dpu.cli import commands, predicting, scoring

_MODEL = "an nnU-Net model folder, fold folder, checkpoint or zip"
_TOLERANCE = "Dice points that a model may lose (default: 1; 5 without labels)"
_DATASET = "the dataset in nnU-Net's raw layout (default: the model's own, if nnUNet_raw has it)"


def minutes(text: str) -> float:
    """Parse a duration such as `90s`, `20m` or `1h30m`."""
    match = re.fullmatch(r"(?:(\d+\.?\d*)h)?(?:(\d+\.?\d*)m(?:in)?)?(?:(\d+\.?\d*)s)?", text.replace(" ", "").lower())
    total = sum(float(part or 0) * unit for part, unit in zip(match.groups(), (60, 1, 1 / 60))) if match else 0
    if total <= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration with a unit, such as 90s, 20m or 1h30m")
    return total


def amount(text: str) -> float:
    """Parse a finite number that is not negative."""
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def build_parser() -> argparse.ArgumentParser:
    """The parser. `run` is set to the chosen command's function."""
    parser = argparse.ArgumentParser(
        "nnunet-dpu", description="Distil an nnU-Net into a tiny network, and run it on a CPU."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)

    def command(run: Callable[[argparse.Namespace], int | None]) -> Callable[..., object]:
        subparser = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    add = command(commands.demo)
    add("folder", nargs="?", type=Path, default=Path("demo"), help="where everything is written (default: demo)")

    add = command(commands.distill)
    add("teacher", type=Path, help=_MODEL)
    add("-o", "--output", type=Path, required=True, help="the .onnx file to write; the report goes beside it")
    add("--images", type=Path, help="a folder of unlabelled scans, used alone or with the dataset")
    add(
        "--dataset",
        type=Path,
        help="labelled cases in nnU-Net's raw layout (default without --images: the teacher's own in nnUNet_raw)",
    )
    add("--budget", type=minutes, help="the time for the whole command, such as 20m or 2h (default: 25,000 steps)")
    add("--settings", type=Path, help="a JSON file with the keys of a dpu block")
    add("--device", choices=["cpu", "cuda"], help="where to train (default: cuda if there is one, else cpu)")
    add("--work", type=Path, help="where the resumable state is kept (default: the output's name, ending in .work)")
    add("--orientation", type=str.upper, help="of the teacher's training files, such as RAS (default: that of yours)")
    add("--tolerance", type=amount, help=_TOLERANCE)
    add("--check", action="store_true", help="exit with 3 unless the student is shown to be within the tolerance")

    add = command(commands.export)
    add("model", type=Path, help=_MODEL)
    add("-o", "--output", type=Path, required=True, help="the .onnx file to write")
    add("-f", "--folds", nargs="+", help="the folds to ensemble (default: all numbered ones)")
    add("--dataset", type=Path, help=_DATASET)
    add("--precision", choices=["auto", "int8", "fp32"], default="auto", help="auto: INT8 for a student, if it is safe")
    add("--orientation", type=str.upper, help="of the training files, such as LPS (default: read from the dataset)")

    add = command(predicting.predict)
    add("-m", "--model", type=Path, required=True, help="an exported .onnx file")
    add("-i", "--input", type=Path, required=True, help="a scan, a DICOMDIR, or a folder with scans or DICOM below it")
    add("-o", "--output", type=Path, required=True, help="the folder for the masks")
    add("--format", choices=["nii.gz", "seg.nrrd", "dicom-seg"], help="of the masks (default: that of each scan)")
    add(
        "--series",
        nargs="+",
        action="extend",
        default=[],
        help="take only these DICOM series, by number or description",
    )
    add("--mirror", action="store_true", help="average over mirrored inputs, as nnU-Net does; 4 to 8 times slower")
    add("--sliding-window", action="store_true", help="use nnU-Net's windows even for a student, which needs none")
    add("--keep-islands", action="store_true", help="skip the model's postprocessing")
    add("--probabilities", action="store_true", help="also write each case's probabilities as .npz")
    add("--volumes", action="store_true", help="also write each structure's millilitres to volumes.csv")
    add("--review", action="store_true", help="rank the cases to check first, in review.csv and review.html")
    add("--skip-finished", action="store_true", help="leave out cases whose mask exists")
    add("--threads", type=int, help="CPU threads (default: all)")
    add("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    add("--timing", action="store_true", help="print the time spent in each stage")
    add("-num_parts", "--num-parts", type=int, default=1, help="split the cases among this many jobs")
    add("-part_id", "--part-id", type=int, default=0, help="this job's number, from 0")

    add = command(commands.info)
    add("model", type=Path, help="an exported .onnx file")
    add("--json", action="store_true", help="print all of its metadata as JSON")
    add("--itk-snap", type=Path, metavar="LABELS.txt", help="also write its labels' names and colours for ITK-SNAP")

    add = command(scoring.evaluate)
    add("reference", type=Path, help="a folder of reference label maps")
    add("predictions", type=Path, help="a folder of predictions with the same names")
    add("-o", "--output", type=Path, required=True, help="the folder for summary.json and cases.csv")
    add("--dataset-json", type=Path, help="for names, regions and the ignore label (default: one near either folder)")
    add("--nsd-tolerance", type=amount, default=2.0, help="in mm, for the surface Dice (default: 2)")

    add = command(scoring.report)
    add("baseline", type=Path, help=f"the model to compare against: an .onnx file, or {_MODEL}")
    add("others", type=Path, nargs="+", help="the models to judge")
    add("-i", "--input", type=Path, required=True, help="the scans")
    add("--labels", type=Path, help="their reference label maps (default: report agreement with the baseline)")
    add("-o", "--output", type=Path, required=True, help="the .html page to write; a .json goes beside it")
    add("--names", nargs="+", help="what to call the models, in order")
    add("--tolerance", type=amount, help=_TOLERANCE)
    add("--check", action="store_true", help="exit with 3 unless every model is shown to be within the tolerance")

    add = command(commands.convert)
    add("challenge", choices=["acdc", "synapse"])
    add("download", type=Path, help="the unpacked download")
    add("-o", "--output", type=Path, required=True, help="the new dataset folder, such as $nnUNet_raw/Dataset027_ACDC")
    return parser
