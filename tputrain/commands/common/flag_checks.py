"""Checks of a request's own values."""

import logging
import numbers
import re
from typing import Any, get_args, get_origin

from hparams import urls
from hparams.errors import UserError, unknown
from tpu_utils import storage
from tputrain.api.base import Request, is_repeatable, main_type
from tputrain.api.requests import Convert, Demo, Evaluate, Inspect, Job, Predict, Train
from tputrain.data import outputs

_log = logging.getLogger(__name__)
_ABSTRACT = {int: numbers.Integral, float: numbers.Real}  # NumPy's numbers count too.
# Paths that need not pass through TensorFlow, so may hold any bytes.
_ANY_BYTES = {Convert: ("input", "exclude"), Job: ("data_dir", "init_from", "model_name")}
_DOWNLOAD = re.compile(r"([a-z]+=)?https?://", re.IGNORECASE)  # With or without a split's name.
_OUTPUT_KINDS = {
    (Evaluate, "csv"): outputs.ANSWERS,
    (Predict, "csv"): outputs.PREDICTIONS,
    (Predict, "embeddings"): outputs.EMBEDDINGS,
    (Inspect, "preview"): outputs.PREVIEW_GRID,
}


def check_values(request: Request) -> None:
    for name, value in request.given().items():
        field = request.fields()[name]
        for one in value if isinstance(value, tuple | list) else [value]:
            _check_no_secret(request, name, one)
        if field.kw_only:
            for one in value if is_repeatable(field) and isinstance(value, tuple) else [value]:
                _check(request, name, one)
    _check_folders(request)


def _check_no_secret(request: Request, name: str, value: Any) -> None:
    """Only a download can use one. Any other value would be quoted in messages, and stored."""
    if not (isinstance(value, str) and urls.has_secret(value)):
        return
    if isinstance(request, Convert) and name == "input" and _DOWNLOAD.match(value):
        return
    raise UserError(
        f"{urls.redact(value)} is an address with a query or a password. Only the --input of "
        "`convert` takes one, starting with https://. Download the file, and give its path."
    )


def _check_folders(request: Request) -> None:
    """Those into which a command writes files whose names the user does not choose."""
    if isinstance(request, Train) and request.model_dir:
        # A bucket takes TensorFlow, which must not be loaded before the device is chosen.
        if not storage.is_remote(str(request.model_dir)):
            outputs.check_run_folder(request.model_dir)
    elif isinstance(request, Demo) and request.work_dir:
        outputs.check_demo_folder(request.work_dir)


def _check(request: Request, name: str, value: Any) -> None:
    field = request.fields()[name]
    rules = field.metadata
    allowed = [each for each in get_args(field.type) or (field.type,) if not get_origin(each)]
    if not isinstance(value, tuple(_ABSTRACT.get(each, each) for each in allowed)):
        raise UserError(f"{name} takes {main_type(field.type).__name__} values, not {value!r}.")
    if name not in _ANY_BYTES.get(type(request), ()):
        storage.check_utf8(str(value), f"--{name}=")
    if rules["choices"] and value not in rules["choices"]:
        raise unknown(f"--{name}", str(value), rules["choices"])
    if main_type(field.type) is int and value < rules["minimum"]:
        raise UserError(f"--{name}={value} must be at least {rules['minimum']}.")


def required(request: Request, name: str) -> str:
    if not (value := getattr(request, name)):
        raise UserError(f"--{name} is required: {request.fields()[name].metadata['doc']}")
    return value


def output_file(request: Request, name: str) -> str | None:
    """The path that a flag names, if any. A mistake in it should show before the work is done."""
    if not (given := getattr(request, name)):
        return None
    return outputs.file_to_write(given, _OUTPUT_KINDS[type(request), name], name)


def warn_unused(request: Request, *names: str) -> None:
    for name in filter(request.given().__contains__, names):
        _log.warning("--%s has no effect here.", name)
