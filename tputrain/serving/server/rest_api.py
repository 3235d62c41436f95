"""The paths and the JSON of TensorFlow Serving's REST API."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from input_pipeline.receiver import IMAGE_BYTES, IMAGES
from tputrain.serving.intake import Row
from tputrain.serving.server.errors import Refusal
from tputrain.serving.server.repository import Repository, Servable
from training.outputs import CLASSIFY

_MODEL = r"(?i)/v1/models/([^/:]+)(?:/versions/([0-9]{1,18})|/labels/([^/:]+))?"
_PATHS = {
    "POST": re.compile(_MODEL + ":(classify|regress|predict)"),
    "GET": re.compile(_MODEL + "(?:/(metadata))?"),
}
_DTYPES = {"bool": "DT_BOOL", "uint8": "DT_UINT8", "int64": "DT_INT64", "float32": "DT_FLOAT"}


class Address(NamedTuple):
    name: str
    version: int | None
    verb: str  # predict, metadata or status.


class PredictRequest(NamedTuple):
    signature: str  # Without the prefix of a twin for decoded images.
    images: list[bytes] | np.ndarray
    is_columnar: bool


def address(method: str, raw_path: str) -> Address:
    if not (match := method in _PATHS and _PATHS[method].fullmatch(raw_path)):
        if raw_path.lower() == "/v1/models" and method == "GET":
            raise Refusal("Missing model name in request.")
        raise Refusal(f"Malformed request: {method} {raw_path}")
    name, version, label, verb = match.groups()
    if label:
        raise Refusal(f"Unrecognized servable version label: {unquote(label)}")
    if (verb := (verb or "status").lower()) in ("classify", "regress"):
        raise Refusal(f"The model's signatures are for :predict, and not for :{verb}.")
    return Address(unquote(name), int(version) if version else None, verb)


def servable_at(repository: Repository, asked: Address) -> Servable:
    servable, (name, version, _) = repository.current, asked
    if name == repository.name and version in (None, servable.version.number):
        return servable
    wanted = f"Latest({name})" if version is None else f"Specific({name}, {version})"
    raise Refusal(f"Servable not found for request: {wanted}", 404)


def status(repository: Repository, asked: Address) -> dict[str, Any]:
    states, (name, version, _) = repository.states() if asked.name == repository.name else {}, asked
    found = [
        {
            "version": str(number),
            "state": state.name,
            "status": {
                "error_code": "UNKNOWN" if state.error else "OK",
                "error_message": state.error,
            },
        }
        for number, state in sorted(states.items(), reverse=True)
        if version in (None, number)
    ]
    if not found:
        wanted = "any versions" if version is None else f"version {version}"
        raise Refusal(f"Could not find {wanted} of model {name}", 404)
    return {"model_version_status": found}


def metadata(name: str, servable: Servable) -> dict[str, Any]:
    size = servable.runtime.description["image_size"]
    inputs = {
        "": {IMAGE_BYTES: np.empty(1, object)},
        f"{IMAGES}:": {IMAGES: np.empty((1, size, size, 3), np.uint8)},
    }
    signatures = {
        prefix + signature: {
            "inputs": _tensor_infos(samples),
            "outputs": _tensor_infos(outputs),
            "method_name": "tensorflow/serving/predict",
        }
        for prefix, samples in inputs.items()
        for signature, outputs in servable.sample_outputs.items()
    }
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(servable.version.number)},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }


def _tensor_infos(samples: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {
        name: {
            "dtype": _DTYPES.get(sample.dtype.name, "DT_STRING"),
            "tensor_shape": {
                "dim": [{"size": str(size), "name": ""} for size in (-1, *sample.shape[1:])],
                "unknown_rank": False,
            },
            "name": f"{name}:0",
        }
        for name, sample in samples.items()
    }


def predict_request(body: bytes, servable: Servable) -> PredictRequest:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        # As text: the error itself would form a cycle with this frame, and keep the body alive.
        reason = str(error) if body else "The document is empty"
        raise Refusal(f"JSON Parse error: {reason}. A plain file goes to /predict.") from None
    if not isinstance(document, dict):
        raise Refusal("The JSON value is not an object.")
    if not isinstance(name := document.get("signature_name", ""), str):
        raise Refusal("'signature_name' key must be a string value.")
    signature = name.removeprefix(f"{IMAGES}:") if name else CLASSIFY
    if signature not in servable.runtime.signatures:
        raise Refusal(f'Serving signature name: "{name}" not found in signature def')
    if name.startswith(f"{IMAGES}:"):
        size = servable.runtime.description["image_size"]
        return PredictRequest(
            signature, _pixels(_values(document, IMAGES), size), "inputs" in document
        )
    files = [_file(value) for value in _values(document, IMAGE_BYTES)]
    return PredictRequest(signature, files, "inputs" in document)


def predict_response(rows: Sequence[Row], is_columnar: bool) -> dict[str, Any]:
    """An only output goes without its name."""

    def named(values: dict[str, Any]) -> Any:
        return values if len(values) > 1 else next(iter(values.values()))

    if is_columnar:
        return {"outputs": named({name: [row[name] for row in rows] for name in rows[0]})}
    return {"predictions": [named(row) for row in rows]}


def _values(document: dict[str, Any], input_name: str) -> list[Any]:
    """The signature's one input, image by image, from either form."""
    if "instances" in document and "inputs" in document:
        raise Refusal("Expecting only one of 'inputs' or 'instances' keys to exist.")
    if "instances" not in document and "inputs" not in document:
        raise Refusal("Missing 'inputs' or 'instances' key")
    key = "inputs" if "inputs" in document else "instances"
    values = document[key]
    if key == "inputs" and _is_named(values):
        if input_name not in values:
            raise Refusal(f"Missing named input: {input_name} in 'inputs' object.")
        values = values[input_name]
    if not (isinstance(values, list) and values):
        raise Refusal(f"Expecting '{key}' to be a list, with a value for each image.")
    if key == "instances" and _is_named(values[0]):
        if not all(isinstance(row, dict) and row.keys() == {input_name} for row in values):
            raise Refusal(f"In the 'instances' list, keys must be equal to: {input_name}")
        return [row[input_name] for row in values]
    return values


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() != {"b64"}


def _file(value: Any) -> bytes:
    if not isinstance(value, dict) or _is_named(value) or not isinstance(value["b64"], str):
        raise Refusal(
            'Give each image as {"b64": "THE FILE IN BASE64"}. The server opens no path and '
            "fetches no URL."
        )
    try:  # Line breaks and missing padding are forgiven, as TensorFlow Serving forgives them.
        digits = value["b64"].encode().translate(None, b" \t\r\n")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise Refusal(
            "Unable to base64 decode. Use the standard alphabet, with no data: prefix."
        ) from None


def _pixels(values: list[Any], size: int) -> np.ndarray:
    try:
        # As objects, since one long string would make every element as wide as itself.
        array = np.array(values, object)
        if array.shape[1:] == (size, size, 3) and set(map(type, array.flat)) == {int}:
            return np.frombuffer(bytes(array.flat), np.uint8).reshape(array.shape)
    except ValueError:
        pass
    raise Refusal(f"'{IMAGES}' takes whole numbers from 0 to 255, as [batch, {size}, {size}, 3].")
