"""IDX files, as MNIST and its relatives come: train-images-idx3-ubyte.gz and so on."""

from __future__ import annotations

import gzip
import io
import math
import re
import struct

import numpy as np

from hparams.errors import UserError, abbreviate
from input_pipeline.split_names import split_named
from tputrain.data.convert import archives, inputs
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.readers import arrays
from tputrain.data.convert.readers.sources import DataSet
from tputrain.data.convert.table import Listing
from tputrain.data.files import File

_NAME = re.compile(r"(?:.*/)?([^/]*)(images|labels)[-._]idx\d[-._]ubyte(?:\.gz)?", re.IGNORECASE)


def read(source: DataSet) -> Listing | None:
    pairs: dict[str, dict[str, File]] = {}  # By the start of their names.
    for file in source.files:
        match = _NAME.fullmatch(file.name)
        if match:
            pairs.setdefault(match[1], {})[match[2].lower()] = file
    if not pairs:
        return None
    splits = [split_named(prefix) for prefix in pairs]
    if len(pairs) > 1 and (None in splits or len(set(splits)) < len(splits)):
        raise _several_sets(list(pairs))
    if source.request.transpose is None and any("emnist" in prefix.lower() for prefix in pairs):
        raise AmbiguousInput(
            "EMNIST is published with its images transposed.",
            Reading("To turn them upright", transpose=True),
            Reading("If these are upright already", transpose=False),
            code="transposed_images",
        )
    parts = []
    for (prefix, pair), split in zip(pairs.items(), splits, strict=True):
        for kind in {"images", "labels"} - pair.keys():
            raise UserError(
                f"The IDX file {prefix}{kind} is missing. Add it to --input.",
                code="incomplete_input",
            )
        images, labels = _load(pair["images"]), _load(pair["labels"])
        parts.append(arrays.rows(source, pair["images"], f"{prefix}images", split, images, labels))
    return arrays.listing(parts, ["Labels and splits: those of the IDX files"], None)


def _several_sets(prefixes: list[str]) -> AmbiguousInput:
    set_names = {prefix: re.sub("(?i)(train|test|t10k).?$", "", prefix) for prefix in prefixes}
    readings = []
    for name in sorted(set(set_names.values())):
        others = [f"{inputs.escaped(x)}*" for x in prefixes if set_names[x] != name]
        if others:
            readings.append(Reading(f"To take {name or 'the first'}", exclude=others))
    return AmbiguousInput(
        f"The input holds several IDX data sets ({abbreviate(prefixes)}). Leave out all but one "
        "set's training and test files.",
        *readings,
        code="several_data_sets",
    )


def _load(file: File) -> np.ndarray:
    content = file.read()
    raw = io.BytesIO(content)
    stream = gzip.GzipFile(fileobj=raw) if content.startswith(b"\x1f\x8b") else raw
    try:
        magic, rank = struct.unpack("3sB", stream.read(4))
        if magic != b"\0\0\x08":
            raise ValueError("its header is not that of unsigned bytes")
        shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
        archives.check_expansion(file, math.prod(shape))
        return np.frombuffer(stream.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except (*archives.DAMAGE, gzip.BadGzipFile, struct.error, ValueError) as error:
        raise UserError(
            f"{file.name} is not a whole IDX file ({error}). Fetch it again.", code="damaged_input"
        ) from None
