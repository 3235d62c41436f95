"""A model file belongs to its run, and gets the input and the loss that it was written for."""

# ruff: noqa: F811
import shutil

import numpy as np
import pytest
import yaml

from input_pipeline.normalization import normalize
from models import build_model, custom_checks
from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import raises, tputrain
from tests.models.test_models import model_config
from tests.tputrain.second_run.folders import (
    ENGINE,
    contents,
    draw_folder,
    examples,
    named_step,
    probabilities,
    train,
)
from tpu_utils import model_code
from tputrain.jobs import staging
from training import initial
from training.run.folder import Run

NET = """
import keras
from keras import layers as L
from my_parts.choices import ACTIVATION

class Penalty(L.Layer):
    def call(self, x):
        self.add_loss(x[0, 0, 0, 0] ** 2)
        return x

def build_model(classes, size):
    images = keras.Input((size, size, 3))
    x = L.Conv2D(4, 3, activation=ACTIVATION, kernel_regularizer="l2")({})
    return keras.Model(images, L.Dense(classes)(L.GlobalAveragePooling2D()(x)))
"""


def write_model(folder, activation="relu", pixels="images"):
    (folder / "my_parts").mkdir(parents=True, exist_ok=True)
    (folder / "my_parts/choices.py").write_text(f"ACTIVATION = {activation!r}")
    (folder / "net.py").write_text(NET.format(pixels))
    return folder / "net.py"


def answers(run, step=None):
    return probabilities(run, step or named_step(run), sorted(examples(run, "validation")))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return draw_folder(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def trained(photos, tmp_path_factory):
    """A run whose model has been edited since, its answers before that, and the edited file."""
    home = tmp_path_factory.mktemp("trained")
    outcome = train(photos, home / "run", model_name=write_model(home / "code"))
    assert outcome.code == 0, outcome.err
    return home / "run", answers(home / "run"), write_model(home / "code", "tanh")


def test_an_edit_or_a_move_leaves_the_runs_model_as_it_was(trained, tmp_path):
    run, before, _ = trained
    np.testing.assert_array_equal(answers(run), before)
    moved = shutil.copytree(run, tmp_path / "moved")
    assert Run(moved).read().config.model.model_name == str(moved / "model_code/net.py")
    np.testing.assert_array_equal(answers(moved), before)


def test_a_run_takes_the_same_code_from_anywhere_and_no_other(trained, photos, tmp_path):
    run, edited = shutil.copytree(trained[0], tmp_path / "run"), trained[2]
    before = contents(run)
    assert train(photos, run, model_name=edited).refusal == "model_code_changed"
    outcome = tputrain("eval", model_dir=run, model_name=edited, **ENGINE)
    assert outcome.refusal == "model_code_changed"
    assert contents(run) == before
    assert train(photos, run, model_name=write_model(tmp_path / "elsewhere")).json["already_done"]
    assert Run(run).read().config.model.model_name == str(run / "model_code/net.py")


@pytest.mark.slow
def test_a_probe_from_such_a_run_has_its_code_until_it_is_given_other(trained, photos, tmp_path):
    first, probe = shutil.copytree(trained[0], tmp_path / "first"), tmp_path / "probe"
    flags = {"data_dir": photos, "model_dir": probe, "dataset_cfg": "probe", **ENGINE}
    assert tputrain("train", init_from=first, **flags).code == 0
    assert "relu" in (probe / "model_code/my_parts/choices.py").read_text()
    assert tputrain("train", model_name=trained[2], **flags).code == 0
    assert "tanh" in (probe / "model_code/my_parts/choices.py").read_text()
    shutil.rmtree(first)
    assert answers(probe).shape[1] == 3


@pytest.mark.slow
def test_a_run_without_a_copy_opens_and_gets_one_when_it_trains_on(trained, photos, tmp_path):
    run, net = shutil.copytree(trained[0], tmp_path / "run"), write_model(tmp_path / "code")
    shutil.rmtree(run / "model_code")
    stored = yaml.safe_load((run / "config.yaml").read_text())
    stored["model"]["model_name"] = str(net)
    (run / "config.yaml").write_text(yaml.safe_dump(stored))
    np.testing.assert_array_equal(answers(run), trained[1])
    with raises("no_model_file"):
        staging.plan({"init_from": str(run)}, "gs://bucket")
    assert train(photos, run, model_name=net, epochs=3).code == 0
    assert (run / "model_code/net.py").read_bytes() == net.read_bytes()


def test_an_unchanged_file_still_reads_what_lies_beside_it(tmp_path):
    net = write_model(tmp_path / "code")
    reading = "import pathlib\nACTIVATION = pathlib.Path(__file__).with_name('kind').read_text()"
    (tmp_path / "code/my_parts/choices.py").write_text(reading)
    (tmp_path / "code/my_parts/kind").write_text("relu")
    config = model_config(model_code.copy(str(net), str(tmp_path / "copy")), num_classes=3)
    assert build_model(config, 8).output_shape == (None, 3)
    net.unlink()
    with raises("model_file_failed"):
        build_model(config, 8)


def test_a_copy_at_an_address_imports_its_own_neighbours(tmp_path, monkeypatch):
    copy = model_code.copy(str(write_model(tmp_path / "code")), f"file://{tmp_path}/copy")
    write_model(tmp_path / "code", "no_such_activation")
    monkeypatch.syspath_prepend(tmp_path / "code")
    assert build_model(model_config(copy, num_classes=3), 8).output_shape == (None, 3)


@pytest.mark.parametrize("part", ["", "/archive", "/model.ckpt-{step}"])
def test_a_job_gets_one_checkpoint_of_a_run_and_no_image(trained, gcs, tmp_path, part):
    run, step = trained[0], named_step(trained[0])
    location = f"{run}{part.format(step=step)}"
    values, (upload,) = staging.plan({"init_from": location}, gcs.url("job"))
    staging.send(upload)
    for name, content in gcs.objects.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert {name.rpartition("/")[2] for name in gcs.objects} == {
        "config.yaml",
        "trained_on.npz",
        f"model.ckpt-{step}.index",
        f"model.ckpt-{step}.data-00000-of-00001",
        "net.py",
        "choices.py",
    }
    received = initial.load(values["init_from"].replace(gcs.url("job"), str(tmp_path / "job")))
    np.testing.assert_equal(received.weights, initial.load(location).weights)
    assert received.overrides["model.model_name"].startswith(str(tmp_path))


@pytest.mark.parametrize(
    ("pixels", "takes_grey_levels"),
    [
        ("images", False),
        ("L.Rescaling(1 / 255)(images)", True),
        ("L.Normalization(mean=120.0, variance=3600.0)(images)", True),
        ("keras.Sequential([keras.Input((8, 8, 3)), L.Rescaling(1 / 255)])(images)", True),
        ("keras.applications.mobilenet_v2.preprocess_input(images)", True),
        ("keras.applications.resnet50.preprocess_input(images)", True),
        ("L.Rescaling(1 / 255)(L.Rescaling(127.5, 127.5)(images))", False),
        ("L.AveragePooling2D(2)(L.BatchNormalization()(images))", False),
    ],
)
@pytest.mark.both_stacks
def test_whether_a_model_scales_its_own_input(tmp_path, pixels, takes_grey_levels):
    config = model_config(str(write_model(tmp_path, pixels=pixels)), num_classes=3)
    assert custom_checks.expects_raw_pixels(build_model(config, 8)) == takes_grey_levels


def test_a_model_that_scales_its_own_input_gets_grey_levels(photos, tmp_path):
    net = write_model(tmp_path, pixels="L.Rescaling(1 / 255)(images)")
    assert train(photos, tmp_path / "run", model_name=net).code == 0
    mode = Run(tmp_path / "run").read().config.model.normalization
    np.testing.assert_array_equal(normalize(np.float32([0, 100, 255]), mode), [0, 100, 255])


@pytest.mark.both_stacks
def test_a_term_of_the_loss_is_not_dropped(photos, tmp_path):
    net = write_model(tmp_path, pixels="Penalty()(images)")
    outcome = train(photos, tmp_path / "run", model_name=net)
    assert outcome.refusal == "model_adds_loss" and "Penalty" in outcome.error
    assert not (tmp_path / "run/config.yaml").exists()
