"""Makes a float32 ONNX model smaller, in float16 or in int8."""

from __future__ import annotations

import os
import tempfile
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

from input_pipeline.receiver import IMAGES
from tputrain.serving.serving_model import stays_float

_OPS_WITH_WEIGHTS = ["Conv", "MatMul", "Gemm"]
# With these in int8 too, a convolutional network need not return to float32 between its layers.
_OPS_BETWEEN_LAYERS = ["Add", "Relu", "Clip", "MaxPool", "AveragePool", "Pad", "Concat"]
_CALIBRATION_BATCH_SIZE = 8  # Small, since the calibrator keeps all of a batch's activations.


def to_float16(model: onnx.ModelProto) -> bytes:
    """Stores the kernels in float16. They are cast back on loading, so nothing can overflow."""
    kernel_names = {node.input[1] for node in model.graph.node if node.op_type in _OPS_WITH_WEIGHTS}
    for tensor in model.graph.initializer:
        name = tensor.name
        if name not in kernel_names:
            continue
        values = onnx.numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, f"{name}/float16"))
        cast = onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
        model.graph.node.insert(0, cast)
    return model.SerializeToString()


def to_int8(model: onnx.ModelProto, calibration_images: np.ndarray, has_layer_norm: bool) -> bytes:
    """Quantises the weights per output channel, and the activations per tensor."""
    op_types = list(_OPS_WITH_WEIGHTS)
    if not has_layer_norm:
        op_types += _OPS_BETWEEN_LAYERS
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [node for node in model.graph.node if _is_quantized(node, op_types, weights)]
    if not nodes:  # To the quantiser, an empty list would mean all of them.
        return model.SerializeToString()
    weight_ranges = {}
    for node in nodes:
        if node.op_type in _OPS_WITH_WEIGHTS:
            kernel = onnx.numpy_helper.to_array(weights[node.input[1]])
            weight_ranges[node.input[1]] = _channel_ranges(node, kernel)

    metadata = {entry.key: entry.value for entry in model.metadata_props}
    with tempfile.TemporaryDirectory() as scratch:
        path = os.path.join(scratch, "model.onnx")
        quantization.quantize_static(
            model,
            path,
            _CalibrationReader(calibration_images),
            op_types_to_quantize=op_types,
            nodes_to_quantize=[node.name for node in nodes],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={
                "OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"],
                "TensorQuantOverrides": weight_ranges,
            },
        )
        quantized = onnx.load(path)
    # This drops the entries that the quantiser adds, whose values are not JSON.
    onnx.helper.set_model_props(quantized, metadata)
    return quantized.SerializeToString()


def _is_quantized(
    node: onnx.NodeProto, op_types: list[str], weights: dict[str, onnx.TensorProto]
) -> bool:
    if node.op_type not in op_types or stays_float(node.name):
        return False
    if node.op_type not in _OPS_WITH_WEIGHTS:
        return True
    kernel = weights.get(node.input[1])
    if kernel is None:  # It multiplies two activations, as attention does.
        return False
    # ONNX Runtime has no int8 product with a vector, or with a stack of matrices.
    return node.op_type == "Conv" or len(kernel.dims) == 2


def _channel_ranges(node: onnx.NodeProto, kernel: np.ndarray) -> list[dict[str, Any]]:
    """Returns the range that int8 covers in each output channel, in the quantiser's format.

    An x86 processor without VNNI adds the products of two neighbouring weights in 16 bits. With
    inputs of up to 255, that overflows unless the sum of the two weights also fits in 8 bits. So
    the range covers those sums. That costs much less precision than weights of 7 bits would.
    """
    attributes = {attribute.name: attribute.i for attribute in node.attribute}
    if node.op_type == "Conv":
        axis = 0
        rows = np.moveaxis(kernel, 1, -1)  # Neighbours differ in their input channel.
    else:
        axis = 0 if attributes.get("transB") else 1
        rows = np.moveaxis(kernel, axis, 0)
    rows = rows.reshape(len(rows), -1)

    limits = np.abs(rows).max(axis=1)
    is_depthwise = attributes.get("group") == len(rows) and kernel.shape[1] == 1
    if not is_depthwise:  # The depthwise kernel has wider sums.
        pair_sums = rows[:, :-1] + rows[:, 1:]
        limits = np.maximum(limits, np.abs(pair_sums).max(axis=1, initial=0))
    return [{"axis": axis, "rmin": np.array(-limit), "rmax": np.array(limit)} for limit in limits]


class _CalibrationReader:
    """Feeds images to the quantiser, as ONNX Runtime's CalibrationDataReader."""

    def __init__(self, images: np.ndarray) -> None:
        self._remaining = images

    def get_next(self) -> dict[str, np.ndarray] | None:
        batch = self._remaining[:_CALIBRATION_BATCH_SIZE]
        self._remaining = self._remaining[_CALIBRATION_BATCH_SIZE:]
        return {IMAGES: batch} if len(batch) else None
