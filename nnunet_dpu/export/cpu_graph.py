"""A 3D student's second graph, which only our CPU engine runs: sliced, and without its head."""

import base64
from collections.abc import Callable, Iterable
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nnunet_dpu.export.graph import stripped
from nnunet_dpu.export.slicing import OPERATORS, sliced
from nnunet_dpu.runtime.spec import CPU_GRAPH_KEY, ModelSpec

Quantizer = Callable[[onnx.ModelProto], onnx.ModelProto]


def with_cpu_graph(plain: onnx.ModelProto, spec: ModelSpec, quantize: Quantizer | None = None) -> onnx.ModelProto:
    """What to pack. A 3D student's own graph stays `plain`, for GPUs and other tools. Other models have only one."""
    if spec.stride is None or len(spec.patch) == 2 or not (parts := _split(plain, len(spec.head_labels))):
        return quantize(plain) if quantize else plain
    body, head = parts
    fast = sliced(quantize(body) if quantize else body)
    for name, values in head.items():
        fast.graph.node.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values)))
        fast.graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, values.shape))
    both = deepcopy(plain)
    helper.set_model_props(both, {CPU_GRAPH_KEY: base64.b64encode(stripped(fast).SerializeToString()).decode()})
    return both


def _split(plain: onnx.ModelProto, heads: int) -> tuple[onnx.ModelProto, dict[str, np.ndarray]] | None:
    """The body, and the head's weights as `CellLogits` takes them. An ensemble's head reads every fold's features.

    None if the body has operators that cannot be sliced.
    """
    graph, constants = plain.graph, {each.name: numpy_helper.to_array(each) for each in plain.graph.initializer}
    last = [node for node in _needed(graph, [graph.output[0].name], until="Conv") if node.op_type == "Conv"]
    nodes = _needed(graph, [node.input[0] for node in last])
    if any(node.op_type not in OPERATORS for node in nodes):
        return None
    stem = next(node for node in nodes if node.op_type == "Conv")
    cell = helper.get_node_attr_value(stem, "strides")
    weights = np.concatenate([constants[node.input[1]] for node in last], 1) / np.float32(len(last))
    # ONNX Runtime's optimiser drops a bias of zeros.
    biases = sum(constants[name] for node in last for name in node.input[2:]) + np.zeros(len(weights), np.float32)
    head = {"weights": weights.reshape(heads, *cell, -1), "biases": biases.reshape(heads, *cell) / len(last)}
    if len(last) > 1:
        nodes.append(helper.make_node("Concat", [node.input[0] for node in last], ["joined"], axis=1))
    output = helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, [None] * 5)
    used = {name for node in nodes for name in node.input}
    body = helper.make_graph(nodes, "body", graph.input, [output], [c for c in graph.initializer if c.name in used])
    return helper.make_model(body, opset_imports=plain.opset_import, ir_version=plain.ir_version), head


def _needed(graph: onnx.GraphProto, outputs: Iterable[str], until: str = "") -> list[onnx.NodeProto]:
    """The nodes that lead to `outputs`, in order, and back as far as the operator `until`."""
    wanted, nodes = set(outputs), []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            nodes.append(node)
            wanted.update(() if node.op_type in (until, "Shape") else node.input)
    return nodes[::-1]
