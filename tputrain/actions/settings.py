"""From a request to the config keys that it sets, and to the device that it asks for."""

import logging
from typing import TYPE_CHECKING, Any

from hparams import architectures, overrides
from hparams.resolve import Choices
from tpu_utils import devices, lazy, storage
from tputrain.api.requests import Evaluate, OnDevice, Recipe, Request

if TYPE_CHECKING:
    from tpu_utils.runtime import Device

_log = logging.getLogger(__name__)
_KEYS = {
    "data_dir": "data.data_dir",
    "model_name": "model.model_name",
    "init_from": "train.ft_init_ckpt",
    "split": "eval.split",
    "tta": "eval.tta",
    "epochs": "train.epochs",
    "batch_size": "train.batch_size",
    "image_size": "eval.isize",
    "whole_image": "data.whole_image",
    "encoding": "data.encoding",
}


def place(request: OnDevice) -> devices.Placement:
    """Call this first: it sets the environment that TensorFlow reads as it loads."""
    named = request.tpu, request.tpu_zone, request.gcp_project, request.tpu_job_name
    devices.prepare(placement := devices.find(request.engine, request.use_tpu, *named))
    return placement


def connect(placement: devices.Placement) -> "Device":
    lazy.import_tensorflow()
    from tpu_utils import runtime

    return runtime.connect(placement)


def user_overrides(request: Request) -> dict[str, Any]:
    """The config keys that the request sets, through whichever of the fields it has."""
    given = {name: value for name, value in request.given().items() if value != ""}
    keys = _KEYS | ({"batch_size": "eval.batch_size"} if isinstance(request, Evaluate) else {})
    user = {key: given[name] for name, key in keys.items() if name in given}
    user |= overrides.typed({key: x for key, x in user.items() if not isinstance(x, str)})
    if "image_size" in given and isinstance(request, Recipe) and not isinstance(request, Evaluate):
        user["train.isize"] = None
    if user.get("data.data_dir") == "null":
        user["data.ds_name"] = user.pop("data.data_dir")
    if "class_names" in given:
        from tputrain.data.class_names import read_class_names

        user["data.class_names"] = tuple(
            read_class_names(given["class_names"], given.get("encoding"))
        )
    for name in ("hparam_str", "sweeps"):
        user |= _read_overrides(given.get(name, ""), given.get("encoding"))
    for name, key in keys.items():
        if name in given and user.get(key, given[name]) != given[name]:
            _log.warning(
                "Ignoring --%s=%s: the override %s=%s counts.", name, given[name], key, user[key]
            )
    paths = ["data.data_dir", "train.ft_init_ckpt"]
    if architectures.family(user.get("model.model_name", "toy")) == "custom":
        paths.append("model.model_name")
    return user | {name: storage.absolute(user[name]) for name in paths if user.get(name)}


def _read_overrides(value: str, encoding: str | None) -> dict[str, Any]:
    if not overrides.is_yaml_file(value):
        return overrides.parse_pairs(value)
    from input_pipeline.text import read_text

    return overrides.parse_yaml(read_text(value, encoding), value)


def choices(request: Recipe) -> Choices:
    return Choices(request.dataset_cfg.lower(), user_overrides(request), peak_rate=request.lr)
