"""ONNX: uint8 images to every output at once, with the export's description as metadata."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import tempfile
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnxruntime

from hparams.errors import UserError
from input_pipeline.receiver import IMAGES
from tputrain.serving import answers
from tputrain.serving.answers import Outputs, ServingModel
from training.outputs import EMBED

_OPSET = 17
_WEIGHTED = ["Conv", "MatMul", "Gemm"]
# In 8 bits too, these spare a convolutional network a conversion between its layers.
_BETWEEN = ["Add", "Relu", "Clip", "MaxPool", "AveragePool", "Pad", "Concat"]
_CALIBRATION_BATCH = 8  # The calibrator holds all of a batch's activations.


class Model:
    has_embeddings = True

    def __init__(self, content: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # Threads that spin as they wait would take the cores that decode the next images.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Without VNNI, the quickest int8 kernels of x86 can overflow.
        options.add_session_config_entry("session.x64quantprecision", "1")
        self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        names = [output.name for output in self._session.get_outputs()]
        self._names = names[:-1] or names

    def answer(self, images: np.ndarray) -> Outputs:
        return dict(zip(self._names, self._session.run(self._names, {IMAGES: images}), strict=True))

    def embed(self, images: np.ndarray) -> np.ndarray:
        return self._session.run([EMBED], {IMAGES: images})[0]


def convert(served: ServingModel, description: Mapping[str, Any]) -> bytes:
    import onnx
    import tf2onnx

    from tputrain.serving.formats import onnx_rewrites

    function, names = served.frozen
    inputs, outputs = ([each.name for each in ends] for ends in (function.inputs, function.outputs))
    with _quiet():
        model, _ = tf2onnx.convert.from_graph_def(
            function.graph.as_graph_def(),
            name=served.model.name,
            input_names=inputs,
            output_names=outputs,
            tensors_to_rename=dict(zip([*inputs, *outputs], [IMAGES, *names], strict=True)),
            opset=_OPSET,
            custom_op_handlers={"Erfc": (onnx_rewrites.erfc, [])},
        )
    if foreign := {node.op_type for node in model.graph.node if not onnx.defs.has(node.op_type)}:
        raise UserError(
            f"ONNX has no op for {', '.join(sorted(foreign))}. Take that out of the model, or use "
            "--export_format=saved_model.",
            code="unsupported_op",
        )
    onnx_rewrites.speed_up(model.graph, served.config.eval.isize)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    properties = {key: json.dumps(value, ensure_ascii=False) for key, value in description.items()}
    onnx.helper.set_model_props(model, properties)
    return model.SerializeToString()


def quantize(served: ServingModel, content: bytes, images: np.ndarray | None) -> bytes:
    import onnx

    model = onnx.load_from_string(content)
    if images is None:
        return _in_float16(model)
    with _quiet():
        return _in_int8(model, images, weighted_only=served.has_layer_norm)


def _in_float16(model: Any) -> bytes:
    """Stores the kernels so. A runtime widens them as it loads, so nothing can overflow."""
    import onnx

    kernels = {node.input[1] for node in model.graph.node if node.op_type in _WEIGHTED}
    for tensor in model.graph.initializer:
        if (name := tensor.name) in kernels:
            values = onnx.numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, f"{name}/float16"))
            cast = onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            model.graph.node.insert(0, cast)
    return model.SerializeToString()


def _in_int8(model: Any, images: np.ndarray, weighted_only: bool) -> bytes:
    import onnx
    from onnxruntime import quantization

    properties = {entry.key: entry.value for entry in model.metadata_props}
    weights = {tensor.name for tensor in model.graph.initializer}
    chosen = [
        node.name
        for node in model.graph.node
        if (node.op_type in _WEIGHTED and node.input[1] in weights)
        or (node.op_type in _BETWEEN and not weighted_only)
        if not answers.stays_float(node.name)
    ]
    starts = range(0, len(images), _CALIBRATION_BATCH)
    feeds = ({IMAGES: images[start : start + _CALIBRATION_BATCH]} for start in starts)
    with tempfile.TemporaryDirectory() as scratch:
        quantization.quantize_static(
            model,
            path := os.path.join(scratch, "model.onnx"),
            types.SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=_WEIGHTED + _BETWEEN * (not weighted_only),
            nodes_to_quantize=chosen,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
        )
        model = onnx.load(path)
    onnx.helper.set_model_props(model, properties)  # Without the quantiser's, which are not JSON.
    return model.SerializeToString()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Both libraries log advice that is meant for their callers."""
    if not logging.getLogger(__name__).isEnabledFor(logging.DEBUG):
        logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
