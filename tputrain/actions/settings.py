"""From a request to the config keys that it sets, and to the device that it asks for."""

from typing import TYPE_CHECKING, Any

from hparams import architectures, overrides
from hparams.resolve import Choices
from tpu_utils import devices, storage
from tputrain.api.requests import OnDevice, Recipe, Request

if TYPE_CHECKING:
    from tpu_utils.runtime import Device

_KEYS = {
    "data_dir": "data.data_dir",
    "model_name": "model.model_name",
    "init_from": "train.ft_init_ckpt",
    "split": "eval.split",
}


def connect(request: OnDevice) -> "Device":
    """Call this first: it sets the environment that TensorFlow reads as it loads."""
    named = request.tpu, request.tpu_zone, request.gcp_project, request.tpu_job_name
    placement = devices.find(request.engine, request.use_tpu, *named)
    devices.prepare(placement)
    from tpu_utils import runtime

    return runtime.connect(placement)


def user_overrides(request: Request) -> dict[str, Any]:
    """The config keys that the request sets, through whichever of the fields it has."""
    given = {name: value for name, value in request.given().items() if value}
    user = {key: given[name] for name, key in _KEYS.items() if name in given}
    if user.get("data.data_dir") == "null":
        user["data.ds_name"] = user.pop("data.data_dir")
    if "class_names" in given:
        from tputrain.data.class_names import read_class_names

        user["data.class_names"] = tuple(
            read_class_names(given["class_names"], given.get("encoding"))
        )
    for name in ("hparam_str", "sweeps"):
        user |= _read_overrides(given.get(name, ""), given.get("encoding"))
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
    return Choices(request.dataset_cfg.lower(), user_overrides(request))
