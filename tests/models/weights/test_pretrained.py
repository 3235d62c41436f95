import dataclasses
import json
import zlib

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from hparams import Config, architectures, overrides
from models import build_model, efficientnet, registry
from models.weights import pretrained
from tests.conftest import raises, tputrain
from tests.models import torch_reference
from tests.models.test_models import model_config
from tpu_utils import hub
from tputrain.commands.common import early_checks

slow = pytest.mark.slow
EMA = "/ExponentialMovingAverage"
TIMM_CONFIG = {
    "architecture": "resnet18",
    "model_args": {"num_classes": 2, "in_chans": 3, "global_pool": "avg"},
    "pretrained_cfg": {"input_size": [3, 96, 96], "mean": [0.5] * 3, "std": [0.5] * 3},
}


def reference_image(size):
    """The image that the logits in the test data were computed for."""
    h, w, c = np.indices((size, size, 3))
    return np.sin(0.05 * h * (c + 1) + 0.03 * w).astype(np.float32)


def logits_of(weights, image):
    size = len(image)
    defaults = architectures.defaults(weights.overrides["model.model_name"])
    classes = {"model.num_classes": weights.num_classes}
    model = build_model(overrides.apply(Config(), defaults, weights.overrides, classes).model, size)
    assert pretrained.restore(model, weights, keep_classifier=True)[1] == []
    # Twice, since oneDNN in TensorFlow 2.22 can take minutes over a batch of one.
    return model(np.stack([image, image]), training=False)[0].numpy()


def assert_close(logits, expected):
    assert np.abs(logits - expected).max() < 1e-3 * np.abs(expected).max()


def save_checkpoint(prefix, arrays):
    tensors = [tf.constant(value, tf.float32) for value in arrays.values()]
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(arrays),
        shape_and_slices=[""] * len(arrays),
        tensors=tensors,
    )


def save_timm(folder, state, config=TIMM_CONFIG):
    safetensors.numpy.save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def filled(name, shape, gain):
    """The rule by which the reference's variables were filled."""
    r = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    return {
        "kernel": r * np.sqrt(6 / np.prod(shape[:-1])),
        "depthwise_kernel": r * np.sqrt(6 / np.prod(shape[:2])),
        "gamma": gain + 0.1 * r,
        "moving_variance": 1 + 0.1 * r,
    }.get(name.rpartition("/")[2], 0.01 * r)


def outline(name, guard=False):
    """As much of an upstream checkpoint as tells the architecture."""
    blocks = efficientnet.block_args(model_config(name, rounding_guard=guard))
    return {
        f"{name}/blocks_{index}/conv2d/kernel": np.zeros((1, 1, 1, block.output_filters))
        for index, block in enumerate(blocks)
    }


@pytest.mark.parametrize(
    "repo", ["timm/resnet18.a1_in1k", pytest.param("timm/resnet50.a1_in1k", marks=slow)]
)
def test_timm_weights_give_timms_logits(repo, real_data):
    if not hub.cached(repo):
        pytest.skip(f"{repo} is not in the Hugging Face cache")
    weights = pretrained.load(f"hf://{repo}")
    assert weights.overrides == {
        "model.model_name": repo.removeprefix("timm/").removesuffix(".a1_in1k"),
        "model.normalization": "torch",
        "eval.isize": 224,
        "data.preprocessing": "timm",
        "data.crop_pct": 0.95,
    }
    expected = json.loads(real_data("timm-logits.json").read_text())["logits"][repo]
    assert_close(logits_of(weights, reference_image(224)), expected)


@pytest.mark.parametrize(
    "repo",
    [
        "timm/mobilenetv3_small_100.lamb_in1k",
        pytest.param("timm/efficientnet_b0.ra_in1k", marks=slow),
    ],
)
@pytest.mark.both_stacks
def test_small_timm_models_give_timms_logits(repo):
    if not hub.cached(repo):
        pytest.skip(f"{repo} is not in the Hugging Face cache")
    logits = logits_of(pretrained.load(f"hf://{repo}"), torch_reference.image(224))
    expected = json.loads(torch_reference.STORED_TIMM.read_text())[repo]["logits"]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "efficientnetv2-b0",
        pytest.param("efficientnet-b0", marks=slow),
        pytest.param("efficientnetv2-s", marks=slow),
    ],
)
def test_upstream_checkpoints_give_upstreams_logits(name, real_data, tmp_path):
    known = json.loads(real_data("efficientnet-logits.json").read_text())["models"][name]
    arrays = {key: filled(key, shape, known["gain"]) for key, shape in known["variables"].items()}
    save_checkpoint(tmp_path / "model", arrays)
    weights = pretrained.load(str(tmp_path))
    assert (weights.overrides["model.model_name"], weights.num_classes) == (name, 10)
    assert_close(logits_of(weights, reference_image(96)), known["logits"])


def test_the_architecture_follows_from_the_shapes(tmp_path):
    names = [name for name in architectures.ARCHITECTURES if name.startswith("efficientnet")]
    for name, guard in [*((name, False) for name in names), ("efficientnet-b3", True)]:
        save_checkpoint(tmp_path / "model", outline(name, guard))
        found = pretrained.load(str(tmp_path / "model.index")).overrides
        assert (found["model.model_name"], found["model.rounding_guard"]) == (name, guard)


@pytest.mark.parametrize(
    ("name", "family"), [("efficientnet-b0", "legacy"), ("efficientnetv2-s", "default")]
)
def test_a_checkpoint_brings_its_models_preprocessing(name, family, tmp_path):
    save_checkpoint(tmp_path / "model", outline(name))
    assert pretrained.load(str(tmp_path)).overrides["data.preprocessing"] == family


@slow
def test_published_weights_are_served_as_they_are(tmp_path, monkeypatch):
    model = build_model(model_config("toy", num_classes=2), 16, seed=1)
    images = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    # Before the export: under Keras 2, Estimator's graph invalidates every eager model.
    expected = tf.nn.softmax(model(images.astype(np.float32) / 127.5 - 1))
    brought = {"model.model_name": "toy", "eval.isize": 16, "model.normalization": "tf"}
    weights = pretrained.Pretrained(brought, arrays_of(model), 2, ("cat", "dog"))
    monkeypatch.setattr(pretrained, "load", lambda *_: weights)
    flags = {"init_from": tmp_path, "export_dir": tmp_path / "export"}
    served = tf.saved_model.load(tputrain("export", **flags).json["export_path"])
    found = served.signatures["images:serving_default"](images=tf.constant(images))
    np.testing.assert_allclose(found["probabilities"], expected, atol=1e-6)
    assert set(found["class_names"].numpy()) <= {b"cat", b"dog"}


def test_the_latest_checkpoints_averages_are_preferred(tmp_path):
    beta, bias = "net/stem/batch_normalization/beta", "net/head/dense/bias"
    for step in (9, 10):
        arrays = {beta: [step], beta + EMA: [-step], f"{beta}/RMSProp": [0], bias: [1, 2]}
        save_checkpoint(tmp_path / f"model.ckpt-{step}", {**outline("efficientnet-b0"), **arrays})
    weights = pretrained.load(str(tmp_path)).weights
    assert (weights["stem_bn/beta"], list(weights["classifier/bias"])) == (-10, [1, 2])
    earlier = pretrained.load(str(tmp_path / "model.ckpt-9"), prefer_ema=False)
    assert earlier.weights["stem_bn/beta"] == 9


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"pretrained_cfg": {}, "model_args": None}, {}),
        ({"pretrained_cfg": {"mean": None, "input_size": None, "crop_pct": None}}, {}),
        ({"pretrained_cfg": {"mean": 0.5, "std": 0.5}}, {"model.normalization": "tf"}),
        ({"input_size": [3, 160, 160]}, {"eval.isize": 160}),  # As older versions saved it.
    ],
)
def test_a_timm_config_may_leave_out_its_defaults(config, expected, tmp_path):
    config = {"architecture": "resnet18", **config}
    loaded = pretrained.load(save_timm(tmp_path, {"fc.bias": np.zeros(2, np.float32)}, config))
    assert loaded.overrides == {
        "model.model_name": "resnet18",
        "model.normalization": "torch",
        "eval.isize": 224,
        "data.preprocessing": "timm",
        "data.crop_pct": 0.875,
        **expected,
    }


def test_timms_efficientnet_keys(tmp_path):
    norm = {"running_mean": (2,), "weight": (2,), "num_batches_tracked": ()}
    modules = {
        "conv_stem": "stem",
        "conv_head": "head",
        "blocks.0.0.conv": "block0_project",
        "blocks.1.0.conv_exp": "block2_expand",
        "blocks.1.2.conv_pwl": "block4_project",
        "blocks.3.0.conv_pw": "block8_expand",
        "blocks.3.0.conv_dw": "block8_depthwise",
        "blocks.3.0.se.conv_reduce": "block8_se_reduce",
        "blocks.5.1.conv_pwl": "block21_project",
        "blocks.5.10.conv_pwl": "block30_project",
    }
    kernel = np.arange(2 * 1 * 3 * 4, dtype=np.float16).reshape(2, 1, 3, 4)
    state = {f"{module}.weight": kernel + n for n, module in enumerate(modules)}
    state |= {f"blocks.3.0.bn2.{kind}": np.ones(shape, np.float32) for kind, shape in norm.items()}
    state["classifier.bias"] = np.zeros(2, np.float32)
    config = {**TIMM_CONFIG, "architecture": "tf_efficientnetv2_b3", "label_names": ["cat", "dog"]}

    loaded = pretrained.load(save_timm(tmp_path, state, config))

    for n, name in enumerate(modules.values()):
        layout = "oihw->hwoi" if name.endswith("depthwise") else "oihw->hwio"
        expected = np.einsum(layout, kernel + n)
        np.testing.assert_array_equal(loaded.weights.pop(f"{name}/kernel"), expected)
    others = {"block8_depthwise_bn/gamma", "block8_depthwise_bn/moving_mean", "classifier/bias"}
    assert set(loaded.weights) == others
    assert loaded.class_names == ("cat", "dog")
    assert loaded.overrides["model.model_name"] == "efficientnetv2-b3"
    assert loaded.overrides["model.normalization"] == "tf"


def arrays_of(model):
    return {name: variable.numpy() for name, variable in registry.variables(model).items()}


@pytest.mark.both_stacks
def test_restoring_is_strict_except_for_the_classifier():
    source = build_model(model_config("toy", num_classes=3), 16, seed=1)
    weights = pretrained.Pretrained({}, arrays_of(source), 3)
    model = build_model(model_config("toy", num_classes=5), 32)
    before = arrays_of(model)
    missing = {name: w for name, w in weights.weights.items() if name != "conv2_bn/beta"}
    for wrong_weights, keep, message in [
        (weights.weights, True, r"classifier/kernel is \(16, 3\) in the weights and \(16, 5\)"),
        (missing, False, "conv2_bn/beta is absent in the weights"),
        ({**weights.weights, "more/bias": np.ones(1)}, False, "more/bias .* absent in the model"),
    ]:
        with raises("weights_do_not_fit") as raised:
            pretrained.restore(model, dataclasses.replace(weights, weights=wrong_weights), keep)
        raised.match(message)
        np.testing.assert_equal(arrays_of(model), before)

    loaded, reset = pretrained.restore(model, weights, keep_classifier=False)

    assert (reset, len(loaded)) == (["classifier/kernel", "classifier/bias"], 10)
    np.testing.assert_equal(arrays_of(model), {**weights.weights, **{n: before[n] for n in reset}})


@pytest.mark.parametrize(
    ("config", "code"),
    [
        ({"architecture": "swin_tiny_patch4_window7_224"}, "unsupported_architecture"),
        ({"architecture": "efficientnet_es"}, "unsupported_architecture"),
        ({"global_pool": "max"}, "modified_architecture"),
        ({"pretrained_cfg": None}, "bad_weights_config"),
        ({"pretrained_cfg": {"mean": [0] * 3, "std": [1] * 3}}, "unsupported_preprocessing"),
        ({"label_names": ["one"]}, "class_names_mismatch"),
    ],
)
def test_timm_models_that_would_not_compute_the_same_are_refused(config, code, tmp_path):
    folder = save_timm(tmp_path, {"fc.bias": np.zeros(2, np.float32)}, {**TIMM_CONFIG, **config})
    with raises(code):
        pretrained.load(folder)


@pytest.mark.parametrize("content", [b"", b"\xff\xfe not this", b"[]"])
@pytest.mark.parametrize(
    ("name", "code"),
    [("config.json", "bad_weights_config"), ("model.safetensors", "damaged_weights")],
)
def test_damaged_timm_files_are_named(name, code, content, tmp_path):
    folder = save_timm(tmp_path, {"fc.bias": np.zeros(2, np.float32)})
    (tmp_path / name).write_bytes(content)
    with raises(code) as raised:
        pretrained.load(folder)
    assert name in str(raised.value)


@pytest.mark.parametrize("name", ["model.index", "model.data-00000-of-00001"])
@pytest.mark.both_stacks
def test_a_cut_checkpoint_is_named(name, tmp_path):
    save_checkpoint(tmp_path / "model", outline("efficientnet-b0"))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:100])
    with raises("damaged_weights"):
        pretrained.load(str(tmp_path))


@pytest.mark.parametrize("name", ["pytorch_model.bin", "best.pth", "model.safetensors.index.json"])
def test_weights_in_another_format_are_refused_as_such(name, tmp_path):
    (tmp_path / name).write_bytes(b"x")
    for check in (pretrained.load, early_checks.check_weights):
        for location in (tmp_path, tmp_path / name):
            with raises("unsupported_weights_format"):
                check(str(location))

    save_timm(tmp_path, {"fc.bias": np.zeros(2, np.float32)})
    early_checks.check_weights(str(tmp_path))
    assert pretrained.load(str(tmp_path)).num_classes == 2


def test_a_clone_without_its_large_files_is_refused_as_such(tmp_path):
    save_timm(tmp_path, {})
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with raises("weights_not_downloaded"):
        pretrained.load(str(tmp_path))


def test_what_holds_no_weights_is_refused(tmp_path):
    (tmp_path / "training_args.bin").write_bytes(b"x")
    for location in (tmp_path, tmp_path / "missing", tmp_path / "training_args.bin"):
        with raises("no_weights"):
            pretrained.load(str(location))
    save_checkpoint(tmp_path / "other", {"dense/kernel": [[1.0]]})
    with raises("unsupported_architecture"):
        pretrained.load(str(tmp_path))
    with raises("bad_hub_name"):
        pretrained.load("hf://resnet18")


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"architecture": "swin_tiny_patch4_window7_224"}, "unsupported_architecture"),
        ({"global_pool": "max"}, "modified_architecture"),
        ({"pretrained_cfg": None}, "bad_weights_config"),
    ],
)
def test_a_hub_model_is_refused_before_its_weights_are_asked_for(
    change, code, tmp_path, monkeypatch
):
    asked = []

    def download(repo, name, revision):
        asked.append(name)
        return str(tmp_path / name)

    (tmp_path / "config.json").write_text(json.dumps(TIMM_CONFIG | change))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with raises(code):
        pretrained.load("hf://me/net")
    assert asked == ["config.json"]


@pytest.mark.both_stacks
def test_weights_are_read_through_gfile(tmp_path):
    save_timm(tmp_path, {"fc.bias": np.zeros(2, np.float32)})
    tf.io.gfile.makedirs("ram://timm")
    for name in hub.FILES:
        with tf.io.gfile.GFile(f"ram://timm/{name}", "wb") as file:
            file.write((tmp_path / name).read_bytes())
    assert pretrained.load("ram://timm").num_classes == 2
