"""A 3D student as 2D operators over a batch of slices, since ONNX Runtime has fast CPU kernels only for those."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_POINTWISE = {"Abs", "Add", "Concat", "DequantizeLinear", "Div", "Mul", "QuantizeLinear", "Relu", "Sub"}
OPERATORS = _POINTWISE | {"Conv", "MaxPool", "Resize"}
"""What `sliced` can recast."""
_END = np.iinfo(np.int64).max


def sliced(body: onnx.ModelProto) -> onnx.ModelProto:
    """From `image` (1, channel, z, y, x) to `features` (z, y, x, channel). `body` is in fp32 or quantised."""
    writer = _Writer(body.graph)
    writer.add("Transpose", writer.add("Squeeze", "image", [0]), perm=[1, 0, 2, 3], output="slices")
    for node in body.graph.node:
        inputs = ["slices" if name == "image" else name for name in node.input]
        options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type in _POINTWISE:
            writer.add(node.op_type, *inputs, output=node.output[0], **options)
        else:
            recast = {"Conv": writer.convolve, "MaxPool": writer.pool, "Resize": writer.upsample}[node.op_type]
            recast(inputs, options, node.output[0])  # type: ignore[operator]
    writer.add("Transpose", body.graph.output[0].name, perm=[0, 2, 3, 1], output="features")
    features = helper.make_tensor_value_info("features", onnx.TensorProto.FLOAT, [None] * 4)
    used = {name for node in writer.nodes for name in node.input}
    constants = [numpy_helper.from_array(value, name) for name, value in writer.constants.items() if name in used]
    graph = helper.make_graph(writer.nodes, "sliced", body.graph.input, [features], constants, value_info=writer.shapes)
    return helper.make_model(graph, opset_imports=body.opset_import, ir_version=body.ir_version)


class _Writer:
    """Builds a graph whose tensors are (z, channel, y, x)."""

    def __init__(self, source: onnx.GraphProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.shapes: list[onnx.ValueInfoProto] = []
        self.constants = {each.name: numpy_helper.to_array(each) for each in source.initializer}
        self._kernels = {name: value for name, value in self.constants.items() if value.ndim == 5}
        for name, value in self._kernels.items():  # A kernel's planes become more input channels.
            self.constants[name] = value.swapaxes(1, 2).reshape(len(value), -1, *value.shape[3:])
        self._dequantized = {
            node.output[0]: list(node.input) for node in source.node if node.op_type == "DequantizeLinear"
        }

    def add(self, operator: str, *inputs: Any, output: str | None = None, **options: Any) -> str:
        """Append a node. Inputs that are not names become constants."""
        names = []
        for each in inputs:
            names.append(each if isinstance(each, str) else f"constant{len(self.constants)}")
            if not isinstance(each, str):
                self.constants[names[-1]] = np.asarray(each)
        self.nodes.append(helper.make_node(operator, names, [output or f"step{len(self.nodes)}"], **options))
        return self.nodes[-1].output[0]

    def convolve(self, inputs: Sequence[str], options: dict[str, Any], output: str) -> None:
        """Each plane of the kernel reads the slices that lie so many steps away."""
        source, weights, *bias = inputs
        kernel = self._kernels[self._dequantized.get(weights, [weights])[0]]
        offsets = [plane * options["dilations"][0] - options["pads"][0] for plane in range(kernel.shape[2])]
        flat = {key: options[key][1:] for key in ("strides", "dilations")}
        flat["pads"] = options["pads"][1:3] + options["pads"][4:]
        integers, *scaling = self._dequantized.get(source, [source])
        taps = [self._shifted(integers, offset, options["strides"][0], scaling[1:]) for offset in offsets]
        if scaling or len(taps) == 1 or kernel.shape[1] < 8:
            # As more channels, so that INT8 rounds once. In fp32 a sum of convolutions moves less memory.
            stacked = self.add("Concat", *taps, axis=1) if len(taps) > 1 else taps[0]
            stacked = self.add("DequantizeLinear", stacked, *scaling) if scaling else stacked
            self.add("Conv", stacked, weights, *bias, output=output, **flat)
            return
        total = self.add("Conv", taps[0], kernel[:, :, 0], *bias, **flat)
        for plane in range(1, len(taps)):
            part = self.add("Conv", taps[plane], kernel[:, :, plane], **flat)
            # Told that the shapes agree, ONNX Runtime has the convolution add to the sum as it goes.
            shape: list[str | int] = [f"{output}_z", len(kernel), f"{output}_y", f"{output}_x"]
            self.shapes += [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, shape) for n in (total, part)]
            total = self.add("Add", part, total, output=output if plane == len(taps) - 1 else None)

    def _shifted(self, source: str, offset: int, stride: int, zero: Sequence[str]) -> str:
        if offset:
            source = self.add("Pad", source, [-offset, 0, 0, 0, offset, 0, 0, 0], *zero)
        return self.add("Slice", source, [0], [_END], [0], [stride]) if stride > 1 else source

    def pool(self, inputs: Sequence[str], options: dict[str, Any], output: str) -> None:
        """Within slices, then across them."""
        depth, *size = options["strides"]
        pooled = self.add("MaxPool", inputs[0], kernel_shape=size, strides=size)
        if scaling := self._dequantized.get(inputs[0], [""])[1:]:  # Lets that pooling run on integers.
            pooled = self.add("DequantizeLinear", self.add("QuantizeLinear", pooled, *scaling), *scaling)
        parts = [self.add("Slice", pooled, [first], [_END], [0], [depth]) for first in range(depth)]
        self.add("Max", *parts, output=output)

    def upsample(self, inputs: Sequence[str], options: dict[str, Any], output: str) -> None:
        """Across slices while they are small, as the rows of one picture, then within them."""
        source, (depth, *size) = inputs[0], self.constants[inputs[2]][2:]
        if depth > 1:
            picture = self.add("Unsqueeze", self.add("Flatten", source), [0, 1])
            picture = self.add("Resize", picture, "", np.array([1, 1, depth, 1], np.float32), mode="linear")
            source = self.add("Reshape", picture, self.add("Concat", [-1], self.add("Shape", source, start=1), axis=0))
        self.add("Resize", source, "", np.array([1, 1, *size], np.float32), mode="linear", output=output)
