"""--epochs, --batch_size, --image_size and --lr."""

import json
import shutil

import pytest

from hparams.facts import Facts
from hparams.resolve import resolve
from tests.conftest import raises, tputrain
from tputrain.api.requests import Evaluate, Export, Train
from tputrain.commands.common import settings
from training import schedules


def resolved(**keywords):
    return resolve(settings.choices(Train(**keywords)), Facts(8000, 240, ("a", "b")))


@pytest.mark.parametrize("recipe", ["auto", "resnet", "resnetlars"])
@pytest.mark.parametrize("batch_size", [None, 24])
def test_lr_is_the_peak_whatever_the_batch(recipe, batch_size):
    config = resolved(
        dataset_cfg=recipe, lr=0.003, batch_size=batch_size, epochs=40, image_size=200
    )
    warmup = int(config.train.lr_warmup_epoch * config.steps_per_epoch(8000))
    halfway = float(schedules.learning_rate(config, 8000, warmup // 2))
    assert halfway * warmup / (warmup // 2) == pytest.approx(0.003)
    assert (config.train.epochs, config.train_size, config.eval.isize) == (40, 200, 200)
    assert config.train.batch_size == batch_size or not batch_size


@pytest.mark.slow
def test_a_resume_takes_a_new_lr(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    constant = "train.lr_sched=constant,eval.every_steps=0"
    flags = {"epochs": 41, "lr": 0.002, "hparam_str": constant, "engine": "strategy"}
    assert tputrain("train", model_dir=run, **flags).json["step"] == 410
    assert json.loads((run / "metrics.json").read_text())["training"][-1]["learning_rate"] == 0.002


def test_without_training_they_are_evaluations():
    asked = Evaluate(batch_size=5, image_size=64)
    assert settings.user_overrides(asked) == {"eval.batch_size": 5, "eval.isize": 64}
    assert settings.user_overrides(Export(image_size=64)) == {"eval.isize": 64}


def test_a_setting_that_is_given_twice_is_not_dropped_in_silence(warned):
    assert resolved(epochs=2, hparam_str="train.epochs=3").train.epochs == 3
    assert warned == ["overridden_flag"]
    with raises("conflicting_flags"):
        resolved(lr=0.1, hparam_str="train.lr_base=0.1")


def test_later_overrides_win():
    train = resolved(hparam_str=["train.epochs=3,train.seed=4", "train.epochs=5"]).train
    assert (train.epochs, train.seed) == (5, 4)


@pytest.mark.parametrize(
    "keywords, code",
    [
        ({"lr": -1}, "bad_flag_value"),
        ({"lr": float("nan")}, "bad_flag_value"),
        ({"epochs": 0}, "bad_config_value"),
    ],
)
def test_a_value_out_of_range_is_refused(keywords, code):
    with raises(code):
        resolved(**keywords)
