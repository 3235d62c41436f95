"""Flags that several commands share, and what they ask for."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from absl import flags as absl_flags
from absl.flags import FlagValues

from hparams import architectures, overrides
from hparams.errors import UserError
from hparams.resolve import Request
from tpu_utils import devices, storage

if TYPE_CHECKING:
    from tpu_utils.runtime import Device

EXPORT_FORMATS = ("saved_model", "tflite", "keras")

_log = logging.getLogger(__name__)
_KEYS_OF_FLAGS = {
    "model_name": "model.model_name",
    "init_from": "train.ft_init_ckpt",
    "split": "eval.split",
}


def text(flags: FlagValues, name: str, doc: str, default: str | None = None) -> None:
    absl_flags.DEFINE_string(name, default, doc, flag_values=flags)


def switch(flags: FlagValues, name: str, doc: str, default: bool | None = False) -> None:
    absl_flags.DEFINE_bool(name, default, doc, flag_values=flags)


def number(flags: FlagValues, name: str, doc: str, default: int | None, least: int = 1) -> None:
    absl_flags.DEFINE_integer(name, default, doc, lower_bound=least, flag_values=flags)


def choice(flags: FlagValues, name: str, doc: str, options: tuple[str, ...]) -> None:
    """The first option is the default."""
    absl_flags.DEFINE_enum(name, options[0], options, doc, flag_values=flags)


def required(flags: FlagValues, name: str) -> str:
    if not (value := flags[name].value):
        raise UserError(f"--{name} is required: {flags[name].help}")
    return value


def define_encoding(flags: FlagValues) -> None:
    """For every command that reads a user's text."""
    text(flags, "encoding", "Of names and text files that are not Unicode, such as shift_jis.")


def define_recipe(flags: FlagValues) -> None:
    """The data, the model and the hyper-parameters."""
    text(flags, "data_dir", "Folder of TFRecords, from `convert` or elsewhere.")
    text(flags, "model_name", "Such as resnet50, or FILE.py; by default the recipe's choice.")
    text(flags, "dataset_cfg", "The recipe: auto, imagenet, cifar10ft, resnet, ...", "auto")
    text(flags, "hparam_str", "Overrides: a.b=1,c.d=2, or the path of a .yaml file.")
    text(flags, "sweeps", "More overrides, applied last.")
    text(flags, "init_from", "Weights to start from: a run, a checkpoint, a folder, hf://REPO.")
    text(flags, "class_names", "Text or JSON file that names the classes of others' records.")
    define_encoding(flags)


def define_checkpoint(flags: FlagValues) -> None:
    text(flags, "model_dir", "The run's folder.")
    text(flags, "checkpoint", "last, best, or a step.", "last")


def define_export(flags: FlagValues) -> None:
    text(flags, "export_dir", "Folder for exports; each gets a numbered folder in it.")
    choice(flags, "export_format", "saved_model, tflite or keras.", EXPORT_FORMATS)


def define_watch(flags: FlagValues) -> None:
    """Upstream gives its trainer and its evaluator the same flags, so both accept these."""
    text(flags, "eval_name", "With --watch: events go to MODEL_DIR/eval_NAME.")
    switch(flags, "archive_ckpt", "With --watch: keep the best checkpoint in archive/.", True)
    switch(flags, "export_to_tpu", "Accepted for upstream's sake; it has no effect there either.")


def define_engine(flags: FlagValues) -> None:
    choice(flags, "engine", "auto, estimator or strategy.", ("auto", "estimator", "strategy"))


def define_device(flags: FlagValues) -> None:
    define_engine(flags)
    switch(
        flags, "use_tpu", "Require a TPU, or forbid one; by default an attached one is used.", None
    )
    text(flags, "tpu", "A TPU's name or grpc:// address, or `local`.")
    text(flags, "tpu_zone", "The named TPU's zone.")
    text(flags, "gcp_project", "The named TPU's project.")
    text(flags, "tpu_job_name", "The TPU workers' job name, where it is not `worker`.")


def warn_unused(flags: FlagValues, *names: str) -> None:
    for name in names:
        if flags[name].value != flags[name].default:
            _log.warning("--%s has no effect here.", name)


def connect(flags: FlagValues) -> Device:
    """Call this first: it sets the environment that TensorFlow reads as it loads."""
    named = flags.tpu, flags.tpu_zone, flags.gcp_project, flags.tpu_job_name
    target = devices.find(flags.engine, flags.use_tpu, *named)
    from tpu_utils import runtime

    return runtime.connect(target)


def user_overrides(flags: FlagValues) -> dict[str, Any]:
    """The config keys that the command line sets, through whichever of the flags it has."""
    given = flags.flag_values_dict()
    user: dict[str, Any] = {}
    if given.get("data_dir") == "null":
        user["data.ds_name"] = "null"
    elif given.get("data_dir"):
        user["data.data_dir"] = given["data_dir"]
    user |= {key: given[flag] for flag, key in _KEYS_OF_FLAGS.items() if given.get(flag)}
    if given.get("class_names"):
        from input_pipeline.class_names import read_class_names

        names = read_class_names(given["class_names"], given.get("encoding"))
        user["data.class_names"] = tuple(names)
    for name in ("hparam_str", "sweeps"):
        user |= _read_overrides(given.get(name) or "", given.get("encoding"))
    paths = ["data.data_dir", "train.ft_init_ckpt"]
    if architectures.family(user.get("model.model_name", "toy")) == "custom":
        paths.append("model.model_name")
    return user | {name: storage.absolute(user[name]) for name in paths if user.get(name)}


def _read_overrides(value: str, encoding: str | None) -> dict[str, Any]:
    if "=" in value or not value.lower().endswith((".yaml", ".yml")):
        return overrides.parse_pairs(value)
    from input_pipeline.text import read_text

    return overrides.parse_yaml(read_text(value, encoding), value)


def request(flags: FlagValues) -> Request:
    return Request(flags.dataset_cfg.lower(), user_overrides(flags))
