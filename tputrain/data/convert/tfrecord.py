"""Writes `tf.train.Example` records, in a TFRecord file.

Both formats are a few lines. Written here, they give the same bytes with every TensorFlow, which
lets an upload go on where it stopped, and avoid protobuf 3's slow pure-Python encoder.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Mapping

import google_crc32c

Feature = bytes | list[int] | float


def example(features: Mapping[str, Feature]) -> bytes:
    entries = (_field(1, key.encode()) + _field(2, _feature(v)) for key, v in features.items())
    return _field(1, b"".join(_field(1, entry) for entry in entries))


def _feature(value: Feature) -> bytes:
    if isinstance(value, bytes):
        return _field(1, _field(1, value))
    if isinstance(value, list):
        return _field(3, _field(1, b"".join(map(_varint, value))))
    return _field(2, _field(1, struct.pack("<f", value)))


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def write(path: str, records: Iterable[bytes]) -> None:
    with open(path, "wb") as file:
        for record in records:
            length = struct.pack("<Q", len(record))
            file.writelines((length, _masked_crc(length), record, _masked_crc(record)))
        file.flush()
        os.fsync(file.fileno())  # Or a power cut could leave the manifest, but not this.


def _masked_crc(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
