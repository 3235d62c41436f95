"""The ONNX format. It takes uint8 images, and has the export's description as its metadata."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnxruntime

from hparams.errors import UserError
from input_pipeline.receiver import IMAGES
from tputrain.serving.serving_model import Outputs, ServingModel
from training.signatures import EMBED

_OPSET = 17
_LOG_ERRORS_ONLY = 3


class Model:
    def __init__(self, content: bytes, int8_can_overflow: bool = False) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _LOG_ERRORS_ONLY
        # Threads that spin as they wait would take the cores that decode the next images.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # "1" selects slower kernels, whose sums have 32 bits on every processor.
        wide_sums = "1" if int8_can_overflow else "0"
        options.add_session_config_entry("session.x64quantprecision", wide_sums)
        self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        self._output_names = [output.name for output in self._session.get_outputs()]
        if self._output_names != [EMBED]:  # A classifier's embeddings come from `embed`.
            self._output_names.pop()

    def predict(self, images: np.ndarray) -> Outputs:
        values = self._session.run(self._output_names, {IMAGES: images})
        return dict(zip(self._output_names, values, strict=True))

    def embed(self, images: np.ndarray) -> np.ndarray:
        return self._session.run([EMBED], {IMAGES: images})[0]


def convert(served: ServingModel, description: Mapping[str, Any]) -> bytes:
    import onnx
    import tf2onnx

    from tputrain.serving.formats import onnx_rewrites

    function, output_names = served.frozen_graph
    input_tensors = [tensor.name for tensor in function.inputs]
    output_tensors = [tensor.name for tensor in function.outputs]
    new_names = dict(zip(input_tensors + output_tensors, [IMAGES, *output_names], strict=True))
    with _without_logging():
        model, _ = tf2onnx.convert.from_graph_def(
            function.graph.as_graph_def(),
            name=served.model.name,
            input_names=input_tensors,
            output_names=output_tensors,
            tensors_to_rename=new_names,
            opset=_OPSET,
            custom_op_handlers={"Erfc": (onnx_rewrites.convert_erfc, [])},
        )
    unsupported = {node.op_type for node in model.graph.node if not onnx.defs.has(node.op_type)}
    if unsupported:
        raise UserError(
            f"ONNX has no op for {', '.join(sorted(unsupported))}. Remove those ops from the "
            "model, or "
            "use --export_format=saved_model.",
            code="unsupported_op",
        )
    onnx_rewrites.speed_up(model.graph, served.config.eval_shape.width)
    for tensor in [*model.graph.input, *model.graph.output]:
        tensor.type.tensor_type.shape.dim[0].dim_param = "batch"
    metadata = {key: json.dumps(value, ensure_ascii=False) for key, value in description.items()}
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def quantize(served: ServingModel, content: bytes, calibration_images: np.ndarray | None) -> bytes:
    import onnx

    from tputrain.serving.formats import onnx_quantization

    model = onnx.load_from_string(content)
    if calibration_images is None:
        return onnx_quantization.to_float16(model)
    with _without_logging():
        return onnx_quantization.to_int8(model, calibration_images, served.has_layer_norm)


@contextlib.contextmanager
def _without_logging() -> Iterator[None]:
    """Silences tf2onnx and the quantiser, whose advice is for us and not for our users."""
    if not logging.getLogger(__name__).isEnabledFor(logging.DEBUG):
        logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
