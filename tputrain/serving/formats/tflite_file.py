"""The TensorFlow Lite (LiteRT) format. It takes uint8 images, and uses only built-in ops.

A classifier's embeddings are a named tensor but not an output, since clients expect one output.
Every output is float32 [batch, n], since MediaPipe takes no others.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils, visualize

from hparams.errors import UserError
from input_pipeline.receiver import IMAGES
from tputrain.serving.formats import tflite_metadata
from tputrain.serving.serving_model import BOOLEAN_OUTPUTS, Outputs, ServingModel, stays_float
from training.signatures import CLASSIFY, EMBED

_OPS_WITH_WEIGHTS = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"}
# With these in int8 too, a convolutional network need not return to float32 between its layers.
_OPS_BETWEEN_LAYERS = {
    "ADD",
    "RELU",
    "RELU6",
    "MAX_POOL_2D",
    "AVERAGE_POOL_2D",
    "PAD",
    "CONCATENATION",
}
_SCALAR_OUTPUTS = ("unknown", "flagged", "distance")  # They have one value for each image.
_MAX_THREADS = 8  # One image does not keep more threads busy.


class Model:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._interpreter = _new_interpreter(content)
        self._output_names = [output["name"] for output in self._interpreter.get_output_details()]
        self._output_names[0] = "probabilities"  # The file keeps the converter's name for it.
        # The interpreter notices a missing weight only when it runs.
        (input_details,) = self._interpreter.get_input_details()
        _invoke(self._interpreter, np.zeros(input_details["shape"], input_details["dtype"]))

    def predict(self, images: np.ndarray) -> Outputs:
        outputs = {}
        for name, value in zip(self._output_names, _invoke(self._interpreter, images), strict=True):
            if name in _SCALAR_OUTPUTS:
                value = value.reshape(len(images))
            outputs[name] = value.astype(bool) if name in BOOLEAN_OUTPUTS else value
        return outputs

    def embed(self, images: np.ndarray) -> np.ndarray:
        return _invoke(self._embedding_interpreter, images)[0]

    @functools.cached_property
    def _embedding_interpreter(self) -> Interpreter:
        """An interpreter for a copy of the model whose only output is the embeddings."""
        model = flatbuffer_utils.convert_bytearray_to_object(self._content)
        index = _tensor_names(model).index(EMBED)
        return _new_interpreter(_serialize_with_outputs(model, {EMBED: index}))


def _new_interpreter(content: bytes) -> Interpreter:
    num_threads = min(os.cpu_count() or 1, _MAX_THREADS)
    interpreter = Interpreter(model_content=content, num_threads=num_threads)
    interpreter.allocate_tensors()
    return interpreter


def _invoke(interpreter: Interpreter, images: np.ndarray) -> list[np.ndarray]:
    """Returns each output for the whole batch.

    It runs one image at a time, since a new batch size makes the interpreter plan its memory again.
    """
    (input_details,) = interpreter.get_input_details()
    output_indexes = [output["index"] for output in interpreter.get_output_details()]
    by_image = []
    for image in images:
        interpreter.set_tensor(input_details["index"], image[None])
        interpreter.invoke()
        by_image.append([interpreter.get_tensor(index) for index in output_indexes])
    return [np.concatenate(values) for values in zip(*by_image, strict=True)]


def convert(served: ServingModel, description: Mapping[str, Any]) -> bytes:
    with _converter(served) as converter:
        return _finish(converter.convert(), served)


def quantize(served: ServingModel, content: bytes, calibration_images: np.ndarray | None) -> bytes:
    with _converter(served) as converter:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if calibration_images is None:
            converter.target_spec.supported_types = [tf.float16]
            quantized = converter.convert()
        else:
            quantized = _to_int8(served, converter, content, calibration_images)
        return _finish(quantized, served)


def _to_int8(
    served: ServingModel,
    converter: tf.lite.TFLiteConverter,
    float32_content: bytes,
    calibration_images: np.ndarray,
) -> bytes:
    def representative_dataset() -> Iterator[list[np.ndarray]]:
        for image in calibration_images:
            yield [image[None]]

    converter.representative_dataset = representative_dataset
    model = flatbuffer_utils.convert_bytearray_to_object(float32_content)
    all_ops = {visualize.BuiltinCodeToName(code.builtinCode) for code in model.operatorCodes}
    int8_ops = set(_OPS_WITH_WEIGHTS)
    if not served.has_layer_norm:
        int8_ops |= _OPS_BETWEEN_LAYERS
    # The debugger is the converter's public way to leave some ops in float32.
    options = tf.lite.experimental.QuantizationDebugOptions(
        denylisted_ops=sorted(all_ops - int8_ops),
        denylisted_nodes=[name for name in _tensor_names(model) if stays_float(name)],
    )
    debugger = tf.lite.experimental.QuantizationDebugger(
        converter=converter, debug_dataset=representative_dataset, debug_options=options
    )
    return debugger.get_nondebug_quantized_model()


@contextlib.contextmanager
def _converter(served: ServingModel) -> Iterator[tf.lite.TFLiteConverter]:
    """Yields a converter. The block's printing is hidden, and an unsupported op is a UserError."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            function = served.frozen_float_graph.function
            yield tf.lite.TFLiteConverter.from_concrete_functions([function])
    except Exception as error:  # Its ConverterError is not public.
        unsupported = re.search(r"(?:TF Select|Custom) ops: (.*)", str(error))
        if unsupported is None:
            raise
        raise UserError(
            f"TensorFlow Lite has no built-in op for {unsupported[1]}. Remove those ops from the "
            "model, "
            "or use --export_format=saved_model.",
            code="unsupported_op",
        ) from error


def _tensor_names(model: schema.ModelT) -> list[str]:
    return [tensor.name.decode() for tensor in model.subgraphs[0].tensors]


def _finish(content: bytes, served: ServingModel) -> bytes:
    """Names the converted model's outputs, and gives it a signature and metadata.

    A signature from the converter would rename the input and the first output, whose names
    clients rely on.
    """
    model = flatbuffer_utils.convert_bytearray_to_object(content)
    graph = model.subgraphs[0]
    output_names = served.frozen_float_graph.output_names
    outputs = {name: int(index) for name, index in zip(output_names, graph.outputs, strict=True)}
    for name in output_names[1:]:
        graph.tensors[outputs[name]].name = name
    is_classifier = len(outputs) > 1
    if is_classifier:
        del outputs[EMBED]
    content = _serialize_with_outputs(model, outputs)
    return tflite_metadata.add(content, served.config, list(outputs))


def _serialize_with_outputs(model: schema.ModelT, outputs: Mapping[str, int]) -> bytes:
    """Makes these tensors the outputs of the graph and of its one signature, and serialises it."""
    graph = model.subgraphs[0]
    graph.outputs = list(outputs.values())
    signature = schema.SignatureDefT()
    signature.signatureKey = CLASSIFY
    signature.inputs = [_tensor_map(IMAGES, graph.inputs[0])]
    signature.outputs = [_tensor_map(name, index) for name, index in outputs.items()]
    model.signatureDefs = [signature]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _tensor_map(name: str, index: int) -> schema.TensorMapT:
    entry = schema.TensorMapT()
    entry.name = name
    entry.tensorIndex = index
    return entry
