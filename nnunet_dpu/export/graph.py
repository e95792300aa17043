"""The ONNX graph: tracing it, checking it against torch, and packing it into a model file."""

import contextlib
import itertools
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from nnunet_dpu import __version__
from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime.engine import Engine, graph_for, metadata, usable_cores
from nnunet_dpu.runtime.spec import CPU_GRAPH_KEY, METADATA_KEY, UNSEALED, ModelSpec, seal

OPSET = 18
MAX_PARAMETERS = 500_000_000
"""Protocol buffers, and so single ONNX files, end at 2 GB."""
MAX_LOGITS = 2**24
"""In one of export's own passes through a network that takes any size."""


class Ensemble(nn.Module):
    """The mean logits of a model's folds, as in nnU-Net's predictor."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(networks)
        self.eval().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def forward(self, image: Tensor) -> Tensor:
        first, *others = (member(image) for member in self.members)
        return sum(others, first) / len(self.members) if others else first


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide the advice that the exporter and the quantiser give their own developers."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def affordable_patch(spec: ModelSpec) -> list[int]:
    """The patch, shrunk by whole strides until its logits are few enough, if the network takes any size."""
    size = list(spec.patch)
    while spec.stride and math.prod(size) * len(spec.head_labels) > MAX_LOGITS:
        if not (free := [axis for axis, step in enumerate(spec.stride) if size[axis] > step]):
            break
        longest = max(free, key=size.__getitem__)
        size[longest] -= spec.stride[longest]
    return size


def trace(network: Ensemble, spec: ModelSpec, scratch: Path) -> onnx.ModelProto:
    """The fp32 graph with constants and norms folded. The batch is free, and so is the size if `spec.stride` is set."""
    if (parameters := sum(parameter.numel() for parameter in network.parameters())) > MAX_PARAMETERS:
        raise DPUError(f"{parameters:,} parameters do not fit ONNX's 2 GB. Export fewer folds with -f.")
    size = [2 * step for step in spec.stride] if spec.stride else spec.patch
    free = {0: torch.export.Dim("batch")}
    for axis, step in enumerate(spec.stride or (), 2):
        free[axis] = torch.export.Dim(f"cells{axis - 2}") * step
    with quietly():
        try:
            program = torch.onnx.export(
                network,
                (torch.zeros(2, len(spec.channels), *size),),
                input_names=["image"],
                output_names=["logits"],
                dynamic_shapes=(free,),
                opset_version=OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise DPUError(f"{type(network.members[0]).__name__} cannot be put into ONNX: {error.__cause__}") from error
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # Standard operators only.
    options.optimized_model_filepath, options.log_severity_level = str(scratch / "folded.onnx"), 3
    onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options, ["CPUExecutionProvider"])  # type: ignore[union-attr]
    return onnx.load(options.optimized_model_filepath)


def stripped(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Without the exporter's annotations, which quote local paths."""
    body = graph.graph
    for part in (body, *body.node, *body.initializer, *body.input, *body.output):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    opsets = [opset for opset in graph.opset_import if opset.domain == ""]
    return onnx.helper.make_model(body, opset_imports=opsets, ir_version=9)


def pack(graph: onnx.ModelProto, spec: ModelSpec) -> bytes:
    """The model file."""
    model = stripped(graph)
    model.graph.ClearField("value_info")
    model.doc_string, model.producer_name, model.producer_version = UNSEALED, "nnunet-dpu", __version__
    kept = {entry.key: entry.value for entry in graph.metadata_props if entry.key == CPU_GRAPH_KEY}
    onnx.helper.set_model_props(model, {METADATA_KEY: spec.to_json(), **kept})
    return seal(model.SerializeToString())


def check_against_torch(model: bytes, network: Ensemble, spec: ModelSpec) -> None:
    """Stop unless each graph of a file gives torch's logits, on a large size and on the smallest."""
    graphs = {model, graph_for("cpu", model, metadata(model))}
    engines = [Engine(graph, device="cpu", threads=usable_cores()) for graph in graphs]
    for size, engine in itertools.product(filter(None, [affordable_patch(spec), spec.stride]), engines):
        image = np.random.default_rng(0).standard_normal((1, len(spec.channels), *size), np.float32)
        expected, found = network(torch.from_numpy(image)).numpy(), np.asarray(engine(image))
        found -= expected
        error = np.abs(found, out=found).max() / max(expected.max(), -expected.min(), 1)
        if not error < 2e-3:
            raise DPUError(
                f"The exported network differs from torch by {error:.2g} of the largest logit. Nothing was written."
            )


def cost(network: Ensemble, spec: ModelSpec) -> dict[str, int]:
    """Parameters, and multiply-accumulates a patch."""
    size = spec.stride or spec.patch  # Convolutions cost in proportion to their input.
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, len(spec.channels), *size))
    macs = counter.get_total_flops() // 2 * math.prod(spec.patch) // math.prod(size)
    return {"parameters": sum(p.numel() for p in network.parameters()), "macs": macs}
