"""Checks of a request's own values."""

import logging
import numbers
from typing import Any, get_args, get_origin

from hparams.errors import UserError, unknown
from tpu_utils import storage
from tputrain.api.fields import is_repeatable, kind
from tputrain.api.requests import Convert, Evaluate, Inspect, Job, Predict, Request
from tputrain.data import outputs

_log = logging.getLogger(__name__)
_ABSTRACT = {int: numbers.Integral, float: numbers.Real}  # NumPy's numbers count too.
# Paths that need not pass through TensorFlow, so may hold any bytes.
_ANY_BYTES = {Convert: ("input", "exclude"), Job: ("data_dir", "init_from", "model_name")}
_OUTPUT_KINDS = {
    (Evaluate, "csv"): outputs.ANSWERS,
    (Predict, "csv"): outputs.PREDICTIONS,
    (Predict, "embeddings"): outputs.EMBEDDINGS,
    (Inspect, "preview"): outputs.PREVIEW_GRID,
}


def check_values(request: Request) -> None:
    for name, value in request.given().items():
        field = request.fields()[name]
        if field.kw_only:
            for one in value if is_repeatable(field) and isinstance(value, tuple) else [value]:
                _check(request, name, one)


def _check(request: Request, name: str, value: Any) -> None:
    field = request.fields()[name]
    rules = field.metadata
    allowed = [each for each in get_args(field.type) or (field.type,) if not get_origin(each)]
    if not isinstance(value, tuple(_ABSTRACT.get(each, each) for each in allowed)):
        raise UserError(f"{name} takes {kind(field.type).__name__} values, not {value!r}.")
    if name not in _ANY_BYTES.get(type(request), ()):
        storage.check_utf8(str(value), f"--{name}=")
    if value not in rules.get("choices", [value]):
        raise unknown(f"--{name}", str(value), rules["choices"])
    if kind(field.type) is int and value < (least := rules.get("least", 1)):
        raise UserError(f"--{name}={value} must be at least {least}.")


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
