"""TensorFlow Lite, or LiteRT: uint8 images to probabilities, in built-in ops.

The embeddings of a classifier are a named tensor but no output, since clients count on one output.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils, visualize

from hparams.errors import UserError
from input_pipeline.receiver import IMAGES
from tputrain.serving import answers
from tputrain.serving.answers import Outputs, ServingModel
from training.outputs import CLASSIFY, EMBED

_WEIGHTED = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"}
# In 8 bits too, these spare a convolutional network a conversion between its layers.
_BETWEEN = {"ADD", "RELU", "RELU6", "MAX_POOL_2D", "AVERAGE_POOL_2D", "PAD", "CONCATENATION"}
_MOST_THREADS = 8  # One image has no work for more.


class Model:
    def __init__(self, content: bytes) -> None:
        # TensorFlow 2.15's interpreter follows a damaged file's offsets unchecked, and the process
        # dies. This reader follows them first, and raises.
        flatbuffer_utils.convert_bytearray_to_object(content)
        self._content, self._interpreter = content, _interpreter(content)
        outlets = self._interpreter.get_output_details()
        # The files of earlier releases have one output, and name nothing.
        self._names = ["probabilities", *(outlet["name"] for outlet in outlets[1:])]
        tensors = {each["name"]: each["index"] for each in self._interpreter.get_tensor_details()}
        self._embeddings = tensors.get(EMBED)
        self.has_embeddings = self._embeddings is not None
        # The interpreter finds that a weight is missing only when it runs.
        (inlet,) = self._interpreter.get_input_details()
        _invoke(self._interpreter, np.zeros(inlet["shape"], inlet["dtype"]))

    def answer(self, images: np.ndarray) -> Outputs:
        return dict(zip(self._names, _invoke(self._interpreter, images), strict=True))

    def embed(self, images: np.ndarray) -> np.ndarray:
        return _invoke(self._embedder, images)[0]

    @functools.cached_property
    def _embedder(self) -> tf.lite.Interpreter:
        model = flatbuffer_utils.convert_bytearray_to_object(self._content)
        return _interpreter(_with_outputs(model, {EMBED: self._embeddings}))


def _interpreter(content: bytes) -> tf.lite.Interpreter:
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    interpreter = tf.lite.Interpreter(model_content=content, num_threads=threads)
    interpreter.allocate_tensors()
    return interpreter


def _invoke(interpreter: tf.lite.Interpreter, images: np.ndarray) -> list[np.ndarray]:
    """One image at a time: a new batch size would plan the whole graph again."""
    (inlet,), outlets, rows = interpreter.get_input_details(), interpreter.get_output_details(), []
    for image in images:
        interpreter.set_tensor(inlet["index"], image[None])
        interpreter.invoke()
        rows.append([interpreter.get_tensor(outlet["index"]) for outlet in outlets])
    return [np.concatenate(column) for column in zip(*rows, strict=True)]


def convert(served: ServingModel, description: Mapping[str, Any]) -> bytes:
    with _converter(served) as converter:
        return _signed(converter.convert(), served.frozen[1])


def quantize(served: ServingModel, content: bytes, images: np.ndarray | None) -> bytes:
    with _converter(served) as converter:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if images is None:
            converter.target_spec.supported_types = [tf.float16]
            return _signed(converter.convert(), served.frozen[1])
        converter.representative_dataset = lambda: ([image[None]] for image in images)
        model = flatbuffer_utils.convert_bytearray_to_object(content)
        ops = {visualize.BuiltinCodeToName(code.builtinCode) for code in model.operatorCodes}
        chosen = _WEIGHTED if served.has_layer_norm else _WEIGHTED | _BETWEEN
        names = [tensor.name.decode() for tensor in model.subgraphs[0].tensors]
        # The debugger is the converter's public way to leave some ops in float32.
        options = tf.lite.experimental.QuantizationDebugOptions(
            denylisted_ops=sorted(ops - chosen),
            denylisted_nodes=list(filter(answers.stays_float, names)),
        )
        selective = tf.lite.experimental.QuantizationDebugger(
            converter=converter,
            debug_dataset=converter.representative_dataset,
            debug_options=options,
        )
        return _signed(selective.get_nondebug_quantized_model(), served.frozen[1])


@contextlib.contextmanager
def _converter(served: ServingModel) -> Iterator[tf.lite.TFLiteConverter]:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield tf.lite.TFLiteConverter.from_concrete_functions([served.frozen[0]])
    except Exception as error:  # Its ConverterError is not public.
        if not (ops := re.search(r"(?:TF Select|Custom) ops: (.*)", str(error))):
            raise
        raise UserError(
            f"TensorFlow Lite has no built-in op for {ops[1]}. Take that out of the model, or use "
            "--export_format=saved_model.",
            code="unsupported_op",
        ) from error


def _signed(content: bytes, names: Sequence[str]) -> bytes:
    """The converter's own signatures would rename the input and the first output."""
    model = flatbuffer_utils.convert_bytearray_to_object(content)
    graph = model.subgraphs[0]
    outputs = list(zip(names, map(int, graph.outputs), strict=True))
    for name, index in outputs[1:]:
        graph.tensors[index].name = name
    return _with_outputs(model, dict(outputs[:-1] or outputs))


def _with_outputs(model: Any, outputs: Mapping[str, Any]) -> bytes:
    def entry(name: str, index: int) -> Any:
        pair = schema.TensorMapT()
        pair.name, pair.tensorIndex = name, index
        return pair

    graph, signature = model.subgraphs[0], schema.SignatureDefT()
    signature.signatureKey, signature.inputs = CLASSIFY, [entry(IMAGES, graph.inputs[0])]
    signature.outputs = [entry(*output) for output in outputs.items()]
    graph.outputs, model.signatureDefs = list(outputs.values()), [signature]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))
