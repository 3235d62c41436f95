"""IDX files, as MNIST and its relatives come: train-images-idx3-ubyte.gz and so on."""

from __future__ import annotations

import glob
import gzip
import io
import math
import re
import struct

import numpy as np

from hparams.errors import UserError, abbreviate
from input_pipeline.split_names import split_named
from tputrain.data.convert import advice, archives, arrays
from tputrain.data.convert.listing import Examples, Listing
from tputrain.data.convert.source import Source
from tputrain.data.files import File

_NAME = re.compile(r"(?:.*/)?([^/]*)(images|labels)[-._]idx\d[-._]ubyte(?:\.gz)?", re.IGNORECASE)


def read(source: Source) -> Listing | None:
    sets: dict[str, dict[str, File]] = {}
    for file in source.files:
        if match := _NAME.fullmatch(file.name):
            sets.setdefault(match[1], {})[match[2].lower()] = file
    if not sets:
        return None
    splits = [split_named(prefix) for prefix in sets]
    if len(sets) > 1 and (None in splits or len(set(splits)) < len(splits)):
        first = re.split("(?i)train|test|t10k", min(sets))[0]
        kept = [p for p in sets if re.fullmatch(rf"(?i){re.escape(first)}(train|test|t10k).?", p)]
        raise advice.Mendable(
            f"The input holds several IDX data sets ({abbreviate(list(sets))}). Leave out all but "
            "one set's training and test files:",
            code="several_data_sets",
            exclude=[f"{glob.escape(prefix)}*" for prefix in sets if prefix not in kept],
        )
    examples = []
    for (prefix, pair), split in zip(sets.items(), splits, strict=True):
        if missing := {"images", "labels"} - pair.keys():
            raise UserError(
                f"The IDX file {prefix}{missing.pop()} is missing. Add it to --input.",
                code="incomplete_input",
            )
        images, labels = pair["images"], pair["labels"]
        examples += arrays.examples(images, f"{prefix}images", split, _load(images), _load(labels))
    if source.request.transpose is None and any("emnist" in prefix.lower() for prefix in sets):
        advice.doubt(
            "EMNIST stores its images transposed. To turn them upright:",
            code="transposed_images",
            transpose=True,
        )
    return Listing(Examples(examples), taken=["Labels and splits: those of the IDX files"])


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
