"""int8 ONNX files give the same answers with each of ONNX Runtime's kernels."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from tests.conftest import ROOT
from tputrain.serving import runtimes, versions
from tputrain.serving.formats import onnx_file, onnx_quantization

pytestmark = pytest.mark.both_stacks

# An op, its attributes, and the shapes of one image and of its kernel.
OPS = {
    "conv": ("Conv", {}, (16, 5, 5), (8, 16, 3, 3)),
    "colour": ("Conv", {}, (3, 5, 5), (8, 3, 3, 3)),
    "grey": ("Conv", {}, (1, 5, 5), (8, 1, 3, 3)),
    "grouped": ("Conv", {"group": 2}, (6, 5, 5), (8, 3, 3, 3)),
    "depthwise": ("Conv", {"group": 16}, (16, 5, 5), (16, 1, 3, 3)),
    "matmul": ("MatMul", {}, (16,), (16, 8)),
    "vector": ("MatMul", {}, (16,), (16,)),
    "stack": ("MatMul", {}, (4, 3, 16), (4, 16, 8)),
    "gemm": ("Gemm", {}, (16,), (16, 8)),
    "transposed": ("Gemm", {"transB": 1}, (16,), (8, 16)),
}


def model_and_images(name):
    """Large weights of one sign and bright images give the largest sums."""
    op_type, attributes, image_shape, kernel_shape = OPS[name]
    rng = np.random.default_rng(0)
    kernel = numpy_helper.from_array(rng.uniform(0.5, 1, kernel_shape).astype(np.float32), "kernel")
    node = helper.make_node(op_type, ["images", "kernel"], ["embeddings"], "layer", **attributes)
    inputs = [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["n", *image_shape])]
    outputs = [helper.make_tensor_value_info("embeddings", onnx.TensorProto.FLOAT, None)]
    graph = helper.make_graph([node], name, inputs, outputs, [kernel])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model, rng.uniform(0.8, 1, (8, *image_shape)).astype(np.float32)


def with_default_options(content, images):
    return onnxruntime.InferenceSession(content).run(None, {"images": images})[0]


def int8_kernel(content):
    tensors = map(numpy_helper.to_array, onnx.load_from_string(content).graph.initializer)
    return max(tensors, key=np.size).astype(int)


@pytest.mark.parametrize("name", OPS)
def test_a_default_session_is_close_to_float32(name):
    model, images = model_and_images(name)
    expected = with_default_options(model.SerializeToString(), images)
    content = onnx_quantization.to_int8(model, images, has_layer_norm=False)
    np.testing.assert_allclose(with_default_options(content, images), expected, rtol=0.02)


@pytest.mark.parametrize(
    ("name", "input_axis"), [("conv", 1), ("colour", 1), ("matmul", 0), ("transposed", 1)]
)
def test_two_neighbouring_products_just_fit_in_16_bits(name, input_axis):
    """This holds on any processor, where the test above can fail only without VNNI."""
    model, images = model_and_images(name)
    kernel = int8_kernel(onnx_quantization.to_int8(model, images, has_layer_norm=False))
    kernel = np.moveaxis(kernel, input_axis, 0)
    assert 0.97 * 2**15 < 255 * np.abs(kernel[:-1] + kernel[1:]).max() < 2**15


def test_a_depthwise_kernel_keeps_all_8_bits():
    model, images = model_and_images("depthwise")
    kernel = int8_kernel(onnx_quantization.to_int8(model, images, has_layer_norm=False))
    assert (kernel.max(axis=(1, 2, 3)) == 127).all()


@pytest.mark.parametrize(("version", "can_overflow"), [(3, True), (5, True), (6, False)])
def test_only_an_older_export_gets_the_slower_kernels(version, can_overflow, tmp_path):
    released = ROOT / "tests/released/format-3/export/1"
    description = versions.description(str(released)) | {"format_version": version}
    del description["onnx_int8_can_overflow"]
    (tmp_path / versions.DESCRIPTION).parent.mkdir()
    (tmp_path / versions.DESCRIPTION).write_text(json.dumps(description | {"quantize": "int8"}))
    onnx.save(model_and_images("conv")[0], tmp_path / "model.onnx")

    model = runtimes.open_version(str(tmp_path))._model
    assert isinstance(model, onnx_file.Model)
    options = model._session.get_session_options()
    assert options.get_session_config_entry("session.x64quantprecision") == str(int(can_overflow))
