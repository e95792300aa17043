"""Export, step by step."""

import logging
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import onnx

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.export.cpu_graph import with_cpu_graph
from nnunet_dpu.export.graph import Ensemble, check_against_torch, cost, pack, trace
from nnunet_dpu.export.held_out import MIN_ISLAND_CASES, HeldOut, judge_int8, unseen
from nnunet_dpu.export.quantization import calibration_patches, quantize
from nnunet_dpu.export.survey import commonest_orientation, training_range
from nnunet_dpu.files import atomic
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.scans.grid import direction_of
from nnunet_dpu.trained.dataset import Split
from nnunet_dpu.trained.description import describe
from nnunet_dpu.trained.model import TrainedModel

Precision = Literal["auto", "int8", "fp32"]
logger = logging.getLogger(__name__)


def check_output(output: Path) -> None:
    """Refuse a name that could be something else's."""
    if output.suffix != ".onnx" or output.is_dir():
        raise DPUError(f"The output must be a file that ends in .onnx, not {output}.")


def export_model(
    model: TrainedModel,
    output: Path,
    split: Split | None = None,
    *,
    precision: Precision = "auto",
    orientation: str | None = None,
    fingerprint: Mapping[str, Any] | None = None,
    keep_largest: list[list[int]] | None = None,
) -> ModelSpec:
    """Write `model` as one file.

    Args:
        model: What to export.
        output: The file.
        split: The real cases that give the orientation and the training range, and decide on islands and INT8.
        precision: `auto` is INT8 only for a student, and only if it is shown to keep the Dice.
        orientation: That of the training files, if `split` should not tell.
        fingerprint: nnU-Net's dataset_fingerprint.json, which stands in for the cases' training range.
        keep_largest: The postprocessing. By default a student's is chosen on held-out cases, and others get none.
    """
    check_output(output)
    split = split or Split()
    if orientation is not None:
        direction_of(orientation)
    if precision == "int8" and not split.training:
        raise DPUError("INT8 needs training cases to calibrate on. Name the raw dataset with --dataset.")
    spec = describe(model, orientation or commonest_orientation(split.training))
    spec = replace(spec, trained_on=training_range(spec, split, fingerprint))
    if spec.orientation is None and spec.reader != "pixels":
        logger.warning(
            "The training scans' orientation is unknown, so scans will be taken as stored, as nnU-Net takes them. "
            "To record it, name the raw dataset with --dataset, or give --orientation."
        )
    network = Ensemble(list(model.networks.values()))
    with tempfile.TemporaryDirectory() as scratch:
        graph = trace(network, spec, Path(scratch))
        check_against_torch(pack(with_cpu_graph(graph, spec), spec), network, spec)
        student = spec.stride is not None or "dpu_architecture" in model.setup.configuration.configuration
        if not student:
            keep_largest = keep_largest or []
        if not student and precision == "auto":
            chosen, reason = "fp32", "only a student gets INT8 unasked, so that other models' masks stay nnU-Net's"
        else:
            graph, keep_largest, chosen, reason = _tune(graph, spec, split, precision, keep_largest, Path(scratch))
    about = spec.about | cost(network, spec) | {"precision": chosen, "precision_reason": reason}
    spec = replace(spec, keep_largest=keep_largest or [], about=about)
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic(output, durable=True) as partial:
        partial.write_bytes(pack(graph, spec))
    return spec


def _tune(
    plain: onnx.ModelProto,
    spec: ModelSpec,
    split: Split,
    wanted: Precision,
    keep_largest: list[list[int]] | None,
    scratch: Path,
) -> tuple[onnx.ModelProto, list[list[int]], str, str]:
    """The graph to write, its postprocessing, its precision, and the reason for that."""
    held_out, steps, masks = HeldOut(split, spec, scratch), keep_largest or [], None
    graph = with_cpu_graph(plain, spec)

    def in_int8() -> onnx.ModelProto:
        return with_cpu_graph(plain, spec, lambda g: quantize(g, calibration_patches(split.training, spec), scratch))

    if keep_largest is None and len(held_out.cases) >= MIN_ISLAND_CASES:
        logger.info("Looking for islands in %d cases.", len(held_out.cases))
        steps, masks = held_out.choose_islands(held_out.predict(graph, []))
    if wanted == "fp32":
        return graph, steps, "fp32", "as requested"
    if wanted == "int8":
        return in_int8(), steps, "int8", "as requested, with its Dice unchecked"
    if not (split.training and held_out.cases):
        lack = "no labelled cases to calibrate and check INT8 on; name the raw dataset with --dataset"
        return graph, steps, "fp32", lack
    logger.info("Calibrating INT8, and comparing it with fp32 on %d cases.", len(held_out.cases))
    scores, names = (masks or held_out.predict(graph, steps)).scores, list(Structures.from_labels(spec.labels).members)
    if absent := unseen(scores, names):
        return graph, steps, "fp32", f"INT8 cannot be checked on {absent[0]}, which is in no held-out case"
    quantized = in_int8()
    safe, reason = judge_int8(scores, held_out.predict(quantized, steps).scores, names)
    return (quantized, steps, "int8", reason) if safe else (graph, steps, "fp32", reason)
