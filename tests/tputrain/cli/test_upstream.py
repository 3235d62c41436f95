"""Upstream's command line is translated into ours, which takes none of its own flags and keys."""

import pytest

from tests.conftest import raises, tputrain
from tputrain import cli
from tputrain.api.requests import Evaluate, Train
from tputrain.commands.common import settings


def request_of(line):
    return cli.parse(line.split()).request


@pytest.mark.parametrize(
    "line, expected",
    [
        ("--model_dir=run", Train(model_dir="run", dataset_cfg="imagenet", use_tpu=True)),
        (
            "--mode=traineval --nouse_tpu --dataset_cfg=cifar10Ft",
            Train(dataset_cfg="cifar10Ft", use_tpu=False, engine="strategy"),
        ),
        (
            "--mode eval --eval_name=a --noarchive_ckpt",
            Evaluate(use_tpu=True, watch=True, eval_name="a", archive_ckpt=False),
        ),
    ],
)
def test_a_mode_is_a_command_with_upstreams_defaults(line, expected, warned):
    assert request_of(line) == expected and not warned


def test_sweeps_are_applied_last():
    request = request_of("--sweeps=train.epochs=3 --hparam_str train.epochs=2,train.seed=1")
    assert settings.user_overrides(request) == {"train.epochs": 3, "train.seed": 1}


@pytest.mark.parametrize("flag", ["--export_to_tpu", "--eval_name=a", "--noarchive_ckpt"])
def test_flags_without_effect_are_taken_only_there(flag, warned):
    assert request_of(f"--mode=train {flag}") == request_of("--mode=train")
    assert warned == ["unused_flag"]
    with raises("bad_command_line"):
        request_of(f"train {flag}")


@pytest.mark.parametrize("in_file", [False, True])
def test_keys_without_effect_are_taken_only_there(in_file, tmp_path, warned):
    text = "data.resize=a,data.class_names=cat|dog,runtime.strategy=tpu,train.varsexp=a|b"
    if in_file:
        text = tmp_path / "config.yaml"
        text.write_text(
            "data: {resize: a, class_names: [cat, dog]}\n"
            "runtime: {strategy: tpu}\n"
            "train: {varsexp: a|b}\n"
        )
    user = settings.user_overrides(request_of(f"--hparam_str={text}"))
    assert user == {"data.class_names": ("cat", "dog"), "train.varsexp": "a|b"}
    assert warned == ["unused_key", "unused_key"]
    with raises("unknown_name"):
        settings.user_overrides(request_of(f"train --hparam_str={text}"))


def test_traineval_trains_and_evaluates_under_a_strategy(shapes, tmp_path):
    given = {"data_dir": shapes / "data", "model_dir": tmp_path, "model_name": "toy"}
    given |= {"dataset_cfg": "auto", "use_tpu": False, "epochs": 1, "sweeps": "train.max_steps=2"}
    done = tputrain("--mode=traineval", **given).json
    assert (done["engine"], done["step"], done["eval"]["num_examples"]) == ("strategy", 2, 103)


@pytest.mark.slow
def test_the_readmes_training_and_evaluation_run(tmp_path):
    """Its line for ImageNet, with synthetic data, on a CPU, and cut short."""
    line = ["--model_name=efficientnetv2-s", "--dataset_cfg=Imagenet", "--nouse_tpu"]
    line += ["--data_dir=null", f"--model_dir={tmp_path}"]
    small = "train.batch_size=2,train.max_steps=1,train.stages=0,train.isize=32,eval.isize=32"
    trained = tputrain("--mode=train", *line, hparam_str=small, sweeps="eval.every_steps=0")
    assert trained.json["step"] == 1
    assert tputrain("--mode=eval", *line, "--eval_name=test").json["step"] == 1
