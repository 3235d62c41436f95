"""Writes `tf.train.Example` records, in a TFRecord file, and reads back what it wrote.

Both formats are a few lines. Written here, they give the same bytes with every TensorFlow, which
lets an upload go on where it stopped, and avoid protobuf 3's slow pure-Python encoder.
"""

from __future__ import annotations

import functools
import io
import os
import struct
from collections.abc import Iterator, Mapping

import google_crc32c

Feature = bytes | list[int] | float

_SHORT = 12  # Bytes. Longer values seldom recur.


def example(features: Mapping[str, Feature]) -> bytes:
    entries = []
    for key, value in features.items():
        if isinstance(value, bytes) and len(value) > _SHORT:
            entries.append(_entry(key, value))
        elif isinstance(value, list):
            entries.append(_recurring_entry(key, tuple(value)))
        else:  # A zero is not looked up, since -0.0 equals 0.0.
            entries.append((_recurring_entry if value else _entry)(key, value))
    return _field(1, b"".join(entries))


def _entry(key: str, value: bytes | tuple[int, ...] | float) -> bytes:
    return _field(1, _field(1, key.encode()) + _field(2, _feature(value)))


_recurring_entry = functools.lru_cache(4096)(_entry)


def _feature(value: bytes | tuple[int, ...] | float) -> bytes:
    if isinstance(value, bytes):
        return _field(1, _field(1, value))
    if isinstance(value, tuple):
        return _field(3, _field(1, b"".join(map(_varint, value))) if value else b"")
    return _field(2, _field(1, struct.pack("<f", value)))


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def framed(record: bytes) -> bytes:
    """As it stands in a file."""
    length = struct.pack("<Q", len(record))
    return b"".join((length, _masked_crc(length), record, _masked_crc(record)))


def read(content: bytes) -> Iterator[dict[str, Feature]]:
    """The examples of a file whose checksum has been checked."""
    stream = io.BytesIO(content)
    while header := stream.read(12):
        [(_, features)] = _fields(stream.read(int.from_bytes(header[:8], "little")))
        stream.seek(4, os.SEEK_CUR)
        entries = (dict(_fields(entry)) for _, entry in _fields(features))
        yield {entry[1].decode(): _value(entry[2]) for entry in entries}


def _value(feature: bytes) -> Feature:
    [(kind, values)] = _fields(feature)
    content = dict(_fields(values)).get(1, b"")
    if kind == 3:
        return list(_varints(io.BytesIO(content)))
    return content if kind == 1 else struct.unpack("<f", content)[0]


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    numbers = _varints(stream := io.BytesIO(message))
    for tag in numbers:
        yield tag >> 3, stream.read(next(numbers))


def _varints(stream: io.BytesIO) -> Iterator[int]:
    value = shift = 0
    while byte := stream.read(1):
        value, shift = value | (byte[0] & 127) << shift, shift + 7
        if byte[0] < 128:
            yield value
            value = shift = 0


def _masked_crc(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
