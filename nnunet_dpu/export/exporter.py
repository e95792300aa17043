"""Export, step by step."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Literal

import onnx

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.folders import score_files
from nnunet_dpu.evaluation.measurement import measure
from nnunet_dpu.evaluation.statistics import means, table
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.export.description import describe
from nnunet_dpu.export.graph import Ensemble, check_against_torch, cost, pack, trace
from nnunet_dpu.export.quantization import calibration_patches, quantize
from nnunet_dpu.export.samples import Samples
from nnunet_dpu.files import atomic
from nnunet_dpu.runtime.grid import direction_of
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.trained.model import TrainedModel

Precision = Literal["auto", "int8", "fp32"]
MAX_DICE_SHIFT = 0.1
"""In points, between fp32 and INT8 on held-out cases."""
logger = logging.getLogger(__name__)


def check_output(output: Path) -> None:
    """Refuse a name that could be something else's."""
    if output.suffix != ".onnx" or output.is_dir():
        raise DPUError(f"The output must be a file that ends in .onnx, not {output}.")


def export_model(
    model: TrainedModel,
    output: Path,
    samples: Samples,
    *,
    precision: Precision = "auto",
    orientation: str | None = None,
) -> ModelSpec:
    """Write `model` as one file. `auto` chooses INT8 only if it is shown to keep the Dice."""
    check_output(output)
    if orientation is not None:
        direction_of(orientation)
    if precision == "int8" and not samples.training:
        raise DPUError("INT8 needs training cases to calibrate on. Name the raw dataset with --dataset.")
    spec = describe(model, orientation or samples.orientation())
    if spec.orientation is None and spec.reader != "pixels":
        logger.warning(
            "The training scans' orientation is unknown, so scans will be taken as stored, as nnU-Net takes them. "
            "To record it, name the raw dataset with --dataset, or give --orientation."
        )
    network = Ensemble(list(model.networks.values()))
    with tempfile.TemporaryDirectory() as scratch:
        graph = trace(network, spec, Path(scratch))
        check_against_torch(pack(graph, spec), network, spec)
        graph, chosen, reason = _choose_precision(graph, spec, samples, precision, Path(scratch))
    spec = replace(spec, about=spec.about | cost(network, spec) | {"precision": chosen, "precision_reason": reason})
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic(output, durable=True) as partial:
        partial.write_bytes(pack(graph, spec))
    return spec


def _choose_precision(
    graph: onnx.ModelProto, spec: ModelSpec, samples: Samples, wanted: Precision, scratch: Path
) -> tuple[onnx.ModelProto, str, str]:
    if wanted == "fp32":
        return graph, "fp32", "as requested"
    if wanted == "auto" and not (samples.training and samples.held_out):
        return graph, "fp32", "no labelled cases to calibrate and check INT8 on; name the raw dataset with --dataset"
    logger.info("Calibrating INT8 on training cases.")
    quantized = quantize(graph, calibration_patches(samples.training, spec), scratch)
    if wanted == "int8":
        return quantized, "int8", "as requested, with its Dice unchecked"
    logger.info("Comparing INT8 with fp32 on %d other cases.", len(samples.held_out))
    scores = [_held_out_dice(candidate, spec, samples, scratch) for candidate in (graph, quantized)]
    moved = f"INT8 moves Dice by {scores[1] - scores[0]:+.2f} points on {len(samples.held_out)} held-out cases"
    if abs(scores[1] - scores[0]) <= MAX_DICE_SHIFT:
        return quantized, "int8", moved
    return graph, "fp32", f"{moved}, and the limit is {MAX_DICE_SHIFT}"


def _held_out_dice(graph: onnx.ModelProto, spec: ModelSpec, samples: Samples, scratch: Path) -> float:
    """In points, through the whole pipeline."""
    (scratch / "candidate.onnx").write_bytes(pack(graph, spec))
    masks = measure(scratch / "candidate.onnx", [case for case, _ in samples.held_out], scratch / "masks").masks
    structures = Structures.from_labels(spec.labels)
    scores = score_files({case.name: labels for case, labels in samples.held_out}, masks, structures)
    return 100 * means(table(scores, list(structures.members), "dice"))[-1]
