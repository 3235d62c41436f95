"""A user's mistake gives exit code 2 and one message, and changes nothing on disk."""

import re
import shutil

import pytest
import tensorflow as tf
from PIL import Image

from hparams.errors import from_graph, graph_tags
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
        assert outcome.err.count("Error: ") == 1
        assert snapshot(tmp_path) == before
        return outcome

    return run


@pytest.mark.parametrize(
    ("given", "code", "named"),
    [
        ({"hparams": "train.epoch=1"}, "unknown_name", "train.epochs"),
        ({"hparam_str": "missing.yaml"}, "no_such_file", "missing.yaml"),
        ({"data_dir": "empty"}, "no_data", "empty"),
        ({"data_dir": "missing"}, "no_data", "missing"),
        ({"hparams": "train.grad_accum_steps=3"}, "batch_not_divisible", "15"),
        ({"data_dir": "wild", "hparams": "data.num_classes=3"}, "bad_label", "wild/train-0"),
        ({"model_dir": "run", "model_name": "resnet18"}, "conflicts_with_run", "resnet18"),
        ({"model_dir": "run", "data_dir": "other"}, "other_classes", "other"),
        ({"model_dir": "run", "hparams": "train.optimizer=sgd"}, "conflicts_with_run", "sgd"),
        ({"model_dir": "file"}, "not_a_folder", "file"),
        ({"export_dir": "file"}, "not_a_folder", "file"),
        ({"export_dir": "a", "hparams": "train.varsexp=zzz"}, "no_trainable_variables", "zzz"),
        ({"init_from": "missing"}, "no_weights", "missing"),
        ({"use_tpu": "true"}, "no_tpu", "--use_tpu"),
    ],
)
def test_train(refusal, given, code, named):
    outcome = refusal("train", **given)
    assert outcome.refusal == code and named in outcome.error


@pytest.mark.parametrize(
    ("command", "given", "code"),
    [
        ("eval", {"model_dir": "empty"}, "no_run"),
        ("eval", {"model_dir": "run", "split": "test"}, "no_such_split"),
        ("eval", {"model_dir": "run", "checkpoint": 7}, "no_such_checkpoint"),
        ("eval", {"model_dir": "run", "data_dir": "other"}, "other_classes"),
        ("export", {"export_dir": "export"}, "missing_flag"),
        ("export", {"model_dir": "empty", "export_dir": "export"}, "no_run"),
        ("report", {"model_dir": "run", "output": "run/config.yaml"}, "bad_flag_value"),
    ],
)
def test_other_commands(refusal, command, given, code):
    assert refusal(command, **given).refusal == code


@pytest.mark.parametrize("command", ["eval", "report", "train"])
@pytest.mark.parametrize("names", ["abc", "abcd"])
def test_data_of_other_classes_is_blamed_and_no_flag(refusal, tmp_path, command, names):
    for name in names:
        (tmp_path / "images" / name).mkdir(parents=True)
        for shade in range(2):
            Image.new("L", (8, 8), ord(name) + 9 * shade).save(f"images/{name}/{shade}.png")
    assert tputrain("convert", input="images", data_dir="named", split="50/50").json
    outcome = refusal(command, model_dir="run", data_dir="named")
    assert outcome.refusal == "other_classes" and str(tmp_path / "named") in outcome.error
    assert set(re.findall(r"--\w+", outcome.error)) == {"--data_dir", "--model_dir", "--init_from"}


def test_class_names_are_blamed_where_they_were_given(shapes, tmp_path):
    (tmp_path / "names.txt").write_text("cat\ndog")
    given = flags(shapes, tmp_path / "run", class_names=tmp_path / "names.txt")
    outcome = tputrain("train", **given)
    assert outcome.refusal == "other_classes" and "--class_names" in outcome.error


@pytest.mark.both_stacks
@pytest.mark.skipif(HAS_ESTIMATOR, reason="needs a newer TensorFlow")
def test_estimator_on_a_newer_tensorflow(refusal):
    assert refusal("train", engine="estimator").refusal == "engine_unavailable"


def test_the_message_stands_alone(tmp_path):
    outcome = finish(start("train", data_dir=tmp_path / "missing", model_dir=tmp_path / "run"))
    assert outcome.error == outcome.err and len(outcome.err.splitlines()) == 1


@pytest.mark.both_stacks
def test_a_path_in_a_graphs_error_keeps_its_characters():
    text = '/données/猫\'s "x" \\n is damaged.'
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        tf.raw_ops.Assert(condition=False, data=[text.join(graph_tags("damaged_shard"))])
    error = from_graph(raised.value.message)
    assert (str(error), error.code) == (text, "damaged_shard")
