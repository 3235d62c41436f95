"""The Python versions of CIFAR-10 and CIFAR-100, which are pickles."""

from __future__ import annotations

import io
import pickle
import posixpath
from typing import Any

import numpy as np

from hparams.errors import UserError
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.readers import arrays
from tputrain.data.convert.readers.sources import DataSet
from tputrain.data.convert.table import Listing
from tputrain.data.files import File

_CIFAR10 = {**{f"data_batch_{n}": "train" for n in range(1, 6)}, "test_batch": "test"}
_CIFAR100 = {"train": "train", "test": "test"}
_NAMES = (*_CIFAR10, *_CIFAR100, "meta")


def read(source: DataSet) -> Listing | None:
    coarse_labels, encoding = source.request.coarse_labels, source.request.encoding
    found = (file for file in source.files if file.name.endswith(_NAMES))
    by_name = {posixpath.basename(file.name): file for file in found}
    if "data_batch_1" in by_name and not coarse_labels:
        batches, meta, prefix = _CIFAR10, "batches.meta", ""
    elif {"train", "meta"} <= by_name.keys():
        batches, meta, prefix = _CIFAR100, "meta", "coarse_" if coarse_labels else "fine_"
    elif coarse_labels:
        raise AmbiguousInput(
            f"--coarse_labels is for CIFAR-100, which {source.path} is not.",
            Reading("Without it", coarse_labels=None),
            code="inapplicable_flag",
        )
    else:
        return None
    missing = [name for name in (*batches, meta) if name not in by_name]
    if missing:
        raise UserError(
            f"This copy of CIFAR lacks {', '.join(missing)}. Download it again.",
            code="incomplete_input",
        )
    parts = []
    for name, split in batches.items():
        data, labels = _load(by_name[name], "data", f"{prefix}labels")
        if data.shape[1:] != (3 * 32 * 32,):
            raise UserError(
                f"{name} has data of shape {data.shape}; CIFAR's rows have 3072 values.",
                code="bad_array_shape",
            )
        images = data.reshape(-1, 3, 32, 32)
        parts.append(arrays.rows(source, by_name[name], name, split, images, labels))
    taken = [f"Labels and splits: CIFAR's {prefix}labels and batches"]
    [names] = _load(by_name[meta], f"{prefix}label_names")
    return arrays.listing(parts, taken, arrays.strings(names, encoding))


def _load(file: File, *keys: str) -> list[np.ndarray]:
    try:
        loaded = _DataUnpickler(io.BytesIO(file.read()), encoding="bytes").load()
        values = {_text(key): value for key, value in loaded.items()}
        return [np.asarray(getattr(values[key], "array", values[key])) for key in keys]
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(
            f"{file.name} is not a CIFAR file ({type(error).__name__}: {error}). Download the "
            "Python version again.",
            code="damaged_input",
        ) from None


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


class _Dtype:
    def __init__(self, code: bytes | str, *_: Any) -> None:
        self.code = _text(code)

    def __setstate__(self, state: tuple) -> None:
        self.code = _text(state[1]) + self.code  # The byte order.


class _Array:
    def __init__(self, *_: Any) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, is_fortran, content = state
        self.array = _from_buffer(content, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(content: bytes, dtype: _Dtype, shape: tuple, order: Any) -> np.ndarray:
    return np.frombuffer(content, dtype.code).reshape(shape, order=order)


class _DataUnpickler(pickle.Unpickler):
    """Imports nothing. The few names that a pickled array needs lead to inert stand-ins."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 spells bytes.
            return lambda text, _: text.encode("latin-1")
        known = {
            "_reconstruct": _Array,
            "ndarray": _Array,
            "dtype": _Dtype,
            "_frombuffer": _from_buffer,
        }
        if module.partition(".")[0] != "numpy" or name not in known:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which was refused")
        return known[name]
