import dataclasses

import numpy as np
import pytest

from hparams import make_config, overrides, validate
from hparams.errors import UserError
from hparams.facts import Facts
from hparams.resolve import Choices, resolve
from tests.conftest import raises
from tputrain import cli
from tputrain.commands.common import settings
from training import schedules, stages

IMAGENET = Facts(1_256_144, 400, tuple(map(str, range(1000))), device="tpu", replicas=32)
PHOTOS = Facts(800, 240, ("a", "b", "c"))


def resolved(text="", facts=PHOTOS):
    return resolve(Choices("auto", overrides.parse_pairs(text)), facts)


def test_upstreams_command_line_gives_upstreams_values():
    line = "--mode=train --model_name=efficientnetv2-s --dataset_cfg=Imagenet --model_dir=gs://b/m"
    flags = cli.parse(line.split()).request
    config = resolve(settings.choices(flags), IMAGENET)
    expected = overrides.parse_pairs(
        "train.epochs=350,train.batch_size=4096,train.optimizer=rmsprop,train.lr_base=0.016,"
        "train.lr_sched=exponential,train.lr_decay_epoch=2.4,train.lr_decay_factor=0.97,"
        "train.lr_warmup_epoch=5,train.weight_decay=1e-5,train.label_smoothing=0.1,"
        "train.ema_decay=0.9999,train.isize=300,train.stages=4,train.sched=true,eval.isize=384,"
        "model.dropout_rate=0.2,model.survival_prob=0.8,model.bn_momentum=0.9,model.act_fn=silu,"
        "model.bn_epsilon=0.001,data.ds_name=imagenet,data.augname=randaug,data.ram=10,"
        "data.mixup_alpha=0,data.cutmix_alpha=0,data.ibase=128,runtime.iterations_per_loop=1000"
    )
    assert {key: overrides.get(config, key) for key in expected} == expected
    assert flags.use_tpu and config.total_steps(IMAGENET.num_images) == 107_336
    assert cli.parse(["--mode", "eval"]).request.watch
    assert cli.parse(["--model_dir=x"]).request.dataset_cfg == "imagenet"


def test_later_layers_win():
    words = ["train", "--dataset_cfg=cifar10ft", "--model_name=efficientnetv2-m"]
    words += ["--hparam_str=train.epochs=2,train.lr_base=0.5", "--hparam_str=train.epochs=3"]
    config = resolve(settings.choices(cli.parse(words).request), PHOTOS)
    assert (config.eval.isize, config.data.augname) == (480, "ft")  # The model's, the recipe's.
    assert (config.train.lr_base, config.train.epochs) == (0.5, 3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.train.epochs = 4


def test_stages_are_upstreams():
    run_stages = stages.stages(make_config("efficientnetv2-m", "train.epochs=10"), 409_600)
    assert [(stage.end, stage.config.train_size) for stage in run_stages] == [
        (250, 192),
        (500, 256),
        (750, 320),
        (1000, 384),
    ]
    data = [stage.config.data for stage in run_stages]
    assert [d.ram for d in data] == pytest.approx([5, 8.33, 11.67, 15], abs=0.01)
    assert [d.cutmix_alpha for d in data] == pytest.approx([0, 0.067, 0.133, 0.2], abs=0.001)


@pytest.mark.parametrize("facts", [PHOTOS, IMAGENET, Facts(50_000, 32, ("a", "b"))])
@pytest.mark.parametrize("epochs", [1, 6, 200])
def test_auto_averages_forget_their_start_within_the_run(facts, epochs):
    config = resolved(f"train.epochs={epochs}", facts)
    steps = config.total_steps(facts.num_images)
    assert max(config.model.bn_momentum, config.train.ema_decay) ** steps < 1e-3
    assert config.train.lr_warmup_epoch < epochs / 2
    assert config.train.batch_size % facts.replicas == 0
    assert (config.model.model_name == "airbench") == (facts.image_side == 32)


@pytest.mark.parametrize(
    ("text", "optimizer", "peak", "warmup"),
    [
        ("", "muon", 0.06, 0),
        ("train.batch_size=25", "muon", 0.03, 0),
        ("train.batch_size=2000", "muon", 0.2, 0),
        ("train.epochs=40", "muon", 0.05, 0),
        ("train.optimizer=nesterov", "nesterov", 0.3 * 100 / 256, 2),
        ("model.model_name=resnet9", "nesterov", 0.3 * 100 / 256, 2),
    ],
)
def test_autos_optimizer_for_small_images(text, optimizer, peak, warmup):
    user = {"train.epochs": 10, "train.batch_size": 100} | overrides.parse_pairs(text)
    train = resolve(Choices("auto", user), Facts(16_000, 32, ("a", "b"))).train
    assert (train.optimizer, train.lr_warmup_epoch) == (optimizer, warmup)
    assert train.lr_base * train.batch_size / 256 == pytest.approx(peak, rel=0.005)


@pytest.mark.parametrize(
    ("num_images", "device", "text", "epochs", "widths"),
    [
        (50_000, "cpu", "", 16, (48, 192, 192)),
        (50_000, "cpu", "train.epochs=6", 6, (32, 128, 128)),
        (50_000, "cpu", "model.widths=8|8", 16, (8, 8)),
        (50_000, "tpu", "", 100, (64, 256, 256)),
        (40_000, "cpu", "", 20, (48, 192, 192)),
        (2_000, "cpu", "", 30, (32, 128, 128)),
    ],
)
def test_airbench_grows_with_the_images_that_it_sees(num_images, device, text, epochs, widths):
    config = resolved(text, Facts(num_images, 32, ("a", "b"), device=device))
    assert (config.train.epochs, config.model.widths) == (epochs, widths)


@pytest.mark.parametrize(
    ("text", "num_operations"),
    [
        ("train.epochs=15", 0),
        ("train.epochs=16", 1),
        ("train.epochs=30", 2),
        ("train.epochs=16,model.model_name=resnet9", 0),
    ],
)
def test_airbenchs_augmentation_grows_with_its_epochs(text, num_operations):
    data = resolved(text, Facts(50_000, 32, ("a", "b"))).data
    assert (data.ra_num_layers if data.augname == "randaug" else 0) == num_operations


def test_a_long_run_on_a_small_set_keeps_the_lower_rate():
    train = resolved("train.epochs=25,train.batch_size=20", Facts(2000, 32, ("a", "b"))).train
    assert train.lr_base * 20 / 256 == pytest.approx(2.4 / 2500**0.5, rel=0.005)


def test_the_evaluation_batch_is_rounded_up_to_the_cores():
    assert resolved("eval.batch_size=33", IMAGENET).eval.batch_size == 64


@pytest.mark.parametrize(
    ("text", "unused"),
    [
        ("train.seed=1,train.gclip=1", []),
        (
            "model.growth_rate=12,train.lr_decay_factor=0.5",
            ["model.growth_rate", "train.lr_decay_factor"],
        ),
        ("train.stages=2,data.ibase=500,train.sched=false", ["train.stages", "data.ibase"]),
        ("model.bn_type=gn,model.bn_momentum=0.5,model.gn_groups=2", ["model.bn_momentum"]),
        ("train.weight_decay=0,train.weight_decay_inc=1", ["train.weight_decay_inc"]),
        ("train.weight_decay=0,train.weight_decay_exclude=bias", ["train.weight_decay_exclude"]),
        ("train.weight_decay=0,train.weight_decay_exclude=bias,train.optimizer=lars", []),
        ("data.cache=false,data.cache_mb=5", ["data.cache_mb"]),
        ("train.probe=only,train.gclip=1,train.seed=1,data.label_key=label", ["train.gclip"]),
    ],
)
def test_a_key_without_effect_gets_a_warning(text, unused, logged, warned):
    resolved(text)
    assert warned == ["unused_key"] * len(unused)
    assert [message.split()[0] for message in logged] == unused


def test_a_probes_image_size_gets_no_warning(warned):
    flags = cli.parse(["train", "--dataset_cfg=probe", "--image_size=64", "--init_from=x"]).request
    assert resolve(settings.choices(flags), PHOTOS).eval.isize == 64
    assert warned == []


def test_autos_stages_grow():
    run_stages = stages.stages(resolved("train.stages=4"), PHOTOS.num_images)
    assert [stage.config.train_size for stage in run_stages] == [80, 96, 112, 128]


def test_auto_leaves_several_images_to_a_pass():
    assert resolved("train.grad_accum_steps=32").train.batch_size == 4 * 32


@pytest.mark.parametrize(
    ("recipe", "augname", "family"),
    [
        ("auto", "randaug", "timm"),
        ("auto", "effnetv1_", "legacy"),
        ("flowersft", None, "finetune"),
        ("imagenet", None, "timm"),
    ],
)
def test_a_family_that_is_asked_for_replaces_that_of_the_weights(recipe, augname, family):
    weights = {"model.model_name": "resnet18", "data.preprocessing": "timm"}
    request = Choices(recipe, {"data.augname": augname} if augname else {}, weights)
    assert resolve(request, PHOTOS).preprocessing == family


@pytest.mark.parametrize(
    ("recipe", "from_weights", "antialias"),
    [
        ("auto", None, True),
        ("auto", {}, True),  # As from upstream's checkpoint.
        ("auto", {"data.antialias": False}, True),  # As from an older run.
        ("probe", {"data.antialias": False}, True),
        ("convnext", None, True),
        ("imagenet", None, False),
        ("imagenet", {"data.antialias": True}, True),  # It takes the weights' preprocessing.
        ("flowersft", {"data.antialias": True}, False),
        ("resnet", {"data.antialias": True}, False),
    ],
)
def test_new_runs_antialias_and_upstreams_recipes_keep_their_own(recipe, from_weights, antialias):
    user = {} if from_weights is None else {"train.ft_init_ckpt": "weights"}
    assert resolve(Choices(recipe, user, from_weights or {}), IMAGENET).data.antialias is antialias


def test_antialiasing_can_be_turned_off():
    assert not resolved("data.antialias=false").data.antialias


@pytest.mark.parametrize(
    ("text", "code", "named"),
    [
        ("train.batch_size=1000,train.epochs=1", "no_full_batch", "--batch_size"),
        ("train.batch_size=10,train.grad_accum_steps=4", "batch_not_divisible", "4"),
        ("train.isize=0.01", "bad_config_value", "train.isize"),
        ("data.augname=randaugment", "unknown_name", "randaugment"),
        ("train.varsexp=(", "bad_config_value", "train.varsexp"),
        ("model.data_format=channels_first", "channels_first_on_cpu", "channels_last"),
        ("eval.best_metric=global_ap", "bad_config_value", "eval.best_metric"),
        ("train.isize=22400", "bad_config_value", "(0, 8192]"),
        ("train.isize=8000", "batch_too_large", "715,827,882"),
        ("eval.batch_size=1000000", "batch_too_large", "eval.batch_size"),
        ("model.width_coefficient=1e6", "bad_config_value", "model.width_coefficient"),
        ("model.model_name=resnet5", "unknown_name", "resnet50"),
    ],
)
def test_what_cannot_run_is_refused(text, code, named):
    with raises(code) as raised:
        resolved(text)
    assert named in str(raised.value)


@pytest.mark.parametrize(
    "text", ["data.augname=RandAugment", "train.varsexp=(", "train.lr_min=9", "train.isize=8"]
)
def test_make_config_refuses_what_the_commands_refuse(text):
    with pytest.raises(UserError) as by_command:
        resolved(text)
    with pytest.raises(UserError) as by_function:
        make_config("resnet18", text)
    assert by_function.value.code == by_command.value.code
    assert text.partition("=")[0] in str(by_function.value)


def test_make_config_warns_of_a_key_without_effect(warned):
    make_config("resnet18", "model.growth_rate=12")
    assert warned == ["unused_key"]


@pytest.mark.parametrize("side", [32, 240])
def test_autos_rate_is_continuous_and_a_named_recipes_is_unchanged(side):
    text = "model.model_name=resnet9,train.epochs=10,train.batch_size=8"
    config = resolved(text, Facts(800, side, ("a", "b")))
    rates = schedules.learning_rate(config, 800, np.arange(1001)).numpy()
    peak = config.train.lr_base * 8 / 256
    warmup = config.train.lr_warmup_epoch * 100
    assert rates.max() == pytest.approx(peak) and rates.argmax() == warmup
    assert np.abs(np.diff(rates)).max() <= 1.001 * peak / warmup and rates[-1] < 1e-6 * peak
    assert not make_config("resnet50", "", "imagenet21k").train.lr_decay_after_warmup


@pytest.mark.parametrize(
    ("epochs", "held_out", "count"), [(10, 200, 10), (5, 200, 6), (1, 200, 1), (10, 8000, 2)]
)
def test_auto_evaluates_ten_times_where_that_costs_under_a_tenth(epochs, held_out, count):
    config = resolved(f"train.epochs={epochs}", Facts(800, 32, ("a", "b")))
    assert len(stages.evaluation_steps(config, 800, held_out)) == count
    longer = overrides.apply(config, {"train.epochs": 1000})  # As a resume may make it.
    assert len(stages.evaluation_steps(longer, 800, held_out)) == 10


def test_a_run_keeps_its_pixel_range():
    facts = dataclasses.replace(PHOTOS, pixel_range=(0, 4095))
    config = resolved(facts=facts)
    assert (
        config.data.pixel_range
        == validate.checked(config, PHOTOS, {}).data.pixel_range
        == (0, 4095)
    )
    with raises("pixel_range_mismatch") as raised:
        validate.checked(config, dataclasses.replace(facts, pixel_range=(0, 16383)), {})
    assert "--pixel_range=0,4095" in str(raised.value)
