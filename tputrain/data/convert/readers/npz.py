"""NumPy's .npz files, whose arrays are told apart by their names."""

from __future__ import annotations

import collections
import io
import re
import zipfile

import numpy as np

from hparams.errors import UserError, abbreviate, warn
from input_pipeline.split_names import split_named
from tputrain.data.convert import archives
from tputrain.data.convert.readers import arrays
from tputrain.data.convert.readers.sources import DataSet
from tputrain.data.convert.table import Listing
from tputrain.data.files import File

_ROLES = {  # The first that fits, so `image_labels` are labels.
    "weights": {"w", "sw", "weight", "weights"},
    "labels": {"y", "label", "labels", "target", "targets"},
    "images": {"x", "image", "images", "img", "imgs", "data", "inputs", "features"},
}
_UNNAMED = {"arr_0": "x", "arr_1": "y"}
_ADVICE = "Name them x and y, or x_train, y_train, x_test and so on; weights are w or w_train."


def read(source: DataSet) -> Listing | None:
    if source.has_images or len(source.files) != 1:
        return None
    [file] = source.files
    if not file.name.lower().endswith(".npz"):
        return None
    content = _load(file)
    names_key = next((key for key in arrays.CLASS_NAME_KEYS if key in content), None)
    names = arrays.strings(content.pop(names_key), source.request.encoding) if names_key else None
    parts = []
    taken = []
    for split, keys in _keys_by_split(list(content), file.name).items():
        name = f"{file.name}/{keys['images']}"
        images, labels = content[keys["images"]], content[keys["labels"]]
        weights = content[keys["weights"]] if "weights" in keys else None
        parts.append(arrays.rows(source, file, name, split, images, labels, weights))
        used = ", ".join(f"{role} from {key}" for role, key in keys.items())
        taken.append(f"{(split or 'arrays').title()} of {file.name}: {used}")
    return arrays.listing(parts, taken, names)


def _load(file: File) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(io.BytesIO(file.read())) as archive:
            archives.check_expansion(file, sum(entry.file_size for entry in archive.infolist()))
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except (*archives.DAMAGE, ValueError, MemoryError) as error:
        raise UserError(
            f"Cannot load {file.name} ({error}). Save it with numpy.savez, as arrays of numbers "
            "or strings that fit in memory; arrays of Python objects are never loaded.",
            code="damaged_input",
        ) from None


def _keys_by_split(keys: list[str], file_name: str) -> dict[str | None, dict[str, str]]:
    splits: dict[str | None, dict[str, str]] = collections.defaultdict(dict)
    unused = []
    for key in keys:
        spaced = re.sub("(?<=[a-z])(?=[A-Z])", "_", _UNNAMED.get(key, key))  # As in trainX.
        words = set(re.findall("[a-z]+", spaced.lower()))
        role = next((role for role, names in _ROLES.items() if names & words), None)
        if not role or "names" in words or (role == "weights" and "class" in words):
            unused.append(key)
            continue
        first = splits[split_named(spaced)].setdefault(role, key)
        if first != key:
            raise UserError(
                f"In {file_name}, both {first} and {key} look like {role}. {_ADVICE}",
                code="ambiguous_arrays",
            )
    paired = all({"images", "labels"} <= roles.keys() for roles in splits.values())
    if not splits or not paired or (None in splits and "train" in splits):
        raise UserError(
            f"Cannot pair images with labels among the arrays of {file_name} "
            f"({abbreviate(keys, 12)}). {_ADVICE}",
            code="ambiguous_arrays",
        )
    if unused:
        warn(f"Not using these arrays of {file_name}: {abbreviate(unused)}.", code="unused_arrays")
    if None in splits and len(splits) > 1:
        splits["train"] = splits.pop(None)
    return splits
