"""Changes to tf2onnx's graph that leave its results as they are."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np
import onnx

from input_pipeline.receiver import IMAGES


def erfc(graph: Any, node: Any, name: str, args: list) -> None:
    """The exact GELU uses it, and ONNX has only Erf."""
    one = graph.make_const(f"{name}/one", np.ones([], np.float32))
    erf = graph.make_node("Erf", node.input[:1])
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def speed_up(graph: onnx.GraphProto, size: int) -> None:
    _fold_padding(graph)
    _widen_normalization(graph, size)
    read = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in read:  # ONNX Runtime would warn of it.
            del graph.initializer[index]


def _fold_padding(graph: onnx.GraphProto) -> None:
    """After a ReLU, padding with zeros is what MaxPool does itself. A Pad has no int8 kernel."""
    makers = {output: node for node in graph.node for output in node.output}
    readers = collections.Counter(name for node in graph.node for name in node.input)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for pool in [node for node in graph.node if node.op_type == "MaxPool"]:
        pad, settings = makers[pool.input[0]], {each.name: each.ints for each in pool.attribute}
        if pad.op_type != "Pad" or len(pad.input) != 2 or pad.attribute:
            continue
        if settings.keys() != {"kernel_shape", "strides"} or readers[pad.output[0]] > 1:
            continue
        if makers[pad.input[0]].op_type != "Relu" or pad.input[1] not in constants:
            continue
        widths = onnx.numpy_helper.to_array(constants[pad.input[1]]).reshape(2, -1)
        if not widths[:, :2].any() and (widths[:, 2:] < list(settings["kernel_shape"])).all():
            pool.attribute.append(
                onnx.helper.make_attribute("pads", widths[:, 2:].ravel().tolist())
            )
            pool.input[0] = pad.input[0]
            graph.node.remove(pad)


def _widen_normalization(graph: onnx.GraphProto, size: int) -> None:
    """ONNX Runtime applies a constant of three channels pixel by pixel, which takes as long as a
    small network's first convolution. One as wide as the image goes row by row."""
    constants, pixels = {tensor.name: tensor for tensor in graph.initializer}, IMAGES
    for node in graph.node:
        if node.input[:1] != [pixels] or node.op_type not in ("Cast", "Slice", "Sub", "Mul", "Div"):
            continue
        pixels, tensor = node.output[0], constants.get(node.input[-1])
        if node.op_type != "Slice" and tensor is not None and tensor.dims == [3]:
            row = np.tile(onnx.numpy_helper.to_array(tensor), (size, 1))
            node.input[-1] = f"{node.name}/row"
            graph.initializer.append(onnx.numpy_helper.from_array(row, node.input[-1]))
