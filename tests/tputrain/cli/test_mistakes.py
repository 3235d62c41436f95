"""A user's mistake gives exit code 2 and one message, and changes nothing on disk."""

import shutil

import pytest
import tensorflow as tf
from PIL import Image

from hparams.errors import from_graph
from tests import shards
from tests.conftest import HAS_ESTIMATOR, finish, start, tputrain
from tests.runs import flags, snapshot


@pytest.fixture
def refusal(shapes, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "run")
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    shards.converted(tmp_path / "other", train=[[0, 1, 2] * 6], validation=[[0, 1, 2]])
    shards.write(tmp_path / "wild/train-0", shards.rows([0, 1, 2] * 6 + [7]))

    def run(command, **given):
        before = snapshot(tmp_path)
        outcome = tputrain(
            command, **(flags(shapes, "new", **given) if command == "train" else given)
        )
        assert outcome.err.count("Error: ") == 1 and not outcome.out
        assert snapshot(tmp_path) == before
        return outcome.error

    return run


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"hparams": "train.epoch=1"}, "Did you mean train.epochs?"),
        ({"hparam_str": "missing.yaml"}, "There is no file missing.yaml"),
        ({"data_dir": "empty"}, "empty"),
        ({"data_dir": "missing"}, "missing"),
        ({"hparams": "train.grad_accum_steps=3"}, "Use a multiple of 3, such as 15"),
        ({"data_dir": "wild", "hparams": "data.num_classes=3"}, "wild/train-0"),
        ({"model_dir": "run", "model_name": "resnet18"}, "model_name=toy, not resnet18"),
        ({"model_dir": "run", "data_dir": "other"}, "class"),
        ({"model_dir": "run", "hparams": "train.optimizer=sgd"}, "not sgd"),
        ({"model_dir": "file"}, "file"),
        ({"export_dir": "file"}, "file"),
        ({"export_dir": "export", "hparams": "train.varsexp=nothing"}, "matches the start of no"),
        ({"init_from": "missing"}, "missing"),
        ({"use_tpu": "true"}, "none is attached"),
    ],
)
def test_train(refusal, given, message):
    assert message in refusal("train", **given)


@pytest.mark.parametrize(
    ("command", "given", "message"),
    [
        ("eval", {"model_dir": "empty"}, "holds no run"),
        ("eval", {"model_dir": "run", "split": "test"}, "test"),
        ("eval", {"model_dir": "run", "checkpoint": 7}, "takes last, best or one of the steps"),
        ("eval", {"model_dir": "run", "data_dir": "other"}, "class"),
        ("export", {"export_dir": "export"}, "either --model_dir"),
        ("export", {"model_dir": "empty", "export_dir": "export"}, "holds no run"),
        ("report", {"model_dir": "run", "output": "run/config.yaml"}, "ends in .html"),
    ],
)
def test_other_commands(refusal, command, given, message):
    assert message in refusal(command, **given)


@pytest.mark.parametrize("command", ["eval", "report", "train"])
@pytest.mark.parametrize(
    ("names", "difference"),
    [("abc", "There are 3 classes in {}, but 4"), ("abcd", "Class 0 is 'a' in {}, but 'circle'")],
)
def test_data_of_other_classes_is_blamed_and_no_flag(refusal, tmp_path, command, names, difference):
    for name in names:
        (tmp_path / "images" / name).mkdir(parents=True)
        for shade in range(2):
            Image.new("L", (8, 8), ord(name) + 9 * shade).save(f"images/{name}/{shade}.png")
    assert tputrain("convert", input="images", data_dir="named", split="50/50").json
    error = refusal(command, model_dir="run", data_dir="named")
    assert f"{difference.format(tmp_path / 'named')} in the data that the run was trained" in error
    assert "--data_dir" in error and "class_names" not in error


def test_class_names_are_blamed_where_they_were_given(shapes, tmp_path):
    (tmp_path / "names.txt").write_text("cat\ndog")
    given = flags(shapes, tmp_path / "run", class_names=tmp_path / "names.txt")
    assert "leave out --class_names" in tputrain("train", **given).error


@pytest.mark.skipif(HAS_ESTIMATOR, reason="needs a newer TensorFlow")
def test_estimator_on_a_newer_tensorflow(refusal):
    assert "ended with TensorFlow 2.15" in refusal("train", engine="estimator")


def test_the_message_stands_alone(tmp_path):
    outcome = finish(start("train", data_dir=tmp_path / "missing", model_dir=tmp_path / "run"))
    assert outcome.error == outcome.err and len(outcome.err.splitlines()) == 1


def test_a_path_in_a_graphs_error_keeps_its_characters():
    text = '/données/猫\'s "x" \\n is damaged.'
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        tf.raw_ops.Assert(condition=False, data=[f"<tputrain>{text}</tputrain>"])
    assert str(from_graph(raised.value.message)) == text
