"""Overrides: flat dictionaries from dotted keys to values, read from text and laid over a config.

Text is read by the key's type, not by its looks. So `1e-3` is a number where one is due, a class
may be called `no` or `007`, and a regex keeps its vertical bars.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
import typing
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import yaml

from hparams.config import Config
from hparams.errors import UserError, unknown
from hparams.keys import Affects

Overrides = Mapping[str, Any]

# Of a YAML file, with each alias written out.
MAX_YAML_VALUES = 200_000
MAX_YAML_CHARACTERS = 10_000_000
MAX_YAML_DEPTH = 50

_NOTHING = ("none", "null", "~", "")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Key(NamedTuple):
    kind: type  # Of the value, or of each item of a list.
    is_list: bool
    optional: bool
    field: dataclasses.Field


def _walk(section: type, prefix: str) -> Iterator[tuple[str, Key]]:
    hints = typing.get_type_hints(section)
    for field in dataclasses.fields(section):
        hint = hints[field.name]
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            yield from _walk(hint, f"{prefix}{field.name}.")
            continue
        optional = type(None) in typing.get_args(hint)
        hint = typing.get_args(hint)[0] if optional else hint
        is_list = typing.get_origin(hint) is tuple
        kind = typing.get_args(hint)[0] if is_list else hint
        yield prefix + field.name, Key(kind, is_list, optional, field)


KEYS: Mapping[str, Key] = dict(_walk(Config, ""))


def keys_affecting(what: Affects) -> list[str]:
    """The names of the keys that are declared to affect any of `what`."""
    return [name for name, key in KEYS.items() if key.field.metadata["affects"] & what]


def get(config: Config, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), config)


def apply(config: Config, *layers: Overrides) -> Config:
    """A copy of `config` with the layers laid over it, the last on top."""
    for layer in layers:
        for name, value in typed(layer).items():
            config = _replace(config, name.split("."), value)
    return config


def _replace(section: Any, path: list[str], value: Any) -> Any:
    head, *rest = path
    inner = _replace(getattr(section, head), rest, value) if rest else value
    return dataclasses.replace(section, **{head: inner})


def typed(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested sections, checks each key, and gives each value its key's type."""
    result = {}
    for part, value in values.items():
        name = f"{prefix}{part}".strip()
        if name in KEYS:
            result[name] = _convert(name, value)
        elif isinstance(value, Mapping):
            result.update(typed(value, name + "."))
        elif not any(known.startswith(name + ".") for known in KEYS):
            raise _unknown_key(name)
        elif value not in (None, *_NOTHING):
            raise UserError(
                f"{name} is a section. Set one of its keys, as in {name}.KEY=VALUE.",
                code="key_is_section",
            )
    return result


def _unknown_key(name: str) -> UserError:
    elsewhere = [known for known in KEYS if known.endswith("." + name.rpartition(".")[2].lower())]
    if elsewhere:
        return UserError(
            f"Unknown config key {name!r}. Did you mean {' or '.join(elsewhere)}?",
            code="unknown_name",
        )
    return unknown("config key", name, KEYS)


def _convert(name: str, value: Any) -> Any:
    key = KEYS[name]
    if key.optional and (value is None or str(value).strip().lower() in _NOTHING):
        return None
    if not key.is_list:
        return _scalar(name, key, value)
    if isinstance(value, str):
        text = value.strip()
        items = text[1:-1].split(",") if text[:1] + text[-1:] in ("[]", "()") else text.split("|")
        value = [_unquote(item) for item in items]
    if not isinstance(value, list | tuple):
        raise UserError(
            f"{name} takes a list, such as a|b|c, not {value!r:.200}.", code="bad_config_value"
        )
    return tuple(_scalar(name, key, item) for item in value)


def _scalar(name: str, key: Key, value: Any) -> Any:
    try:
        result = _as_type(key.kind, value)
    except (KeyError, ValueError):
        raise UserError(
            f"{name} takes {_TYPE_NAMES[key.kind]}, not {value!r:.200}.", code="bad_config_value"
        ) from None
    choices, interval = key.field.metadata["choices"], key.field.metadata["within"]
    if choices and (result := result.lower()) not in choices:
        raise unknown(name, result, choices)
    if interval and not _within(result, interval):
        raise UserError(f"{name} is {value}, but must lie in {interval}.", code="bad_config_value")
    return result


def _as_type(kind: type, value: Any) -> Any:
    if value is None or isinstance(value, Mapping | list | tuple):
        raise ValueError(value)
    if kind is str:
        return str(value)
    if kind is bool:
        return _BOOLEANS[str(value).strip().lower()]
    number = float(str(value))
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError(value)
    return kind(number)


def _within(value: float, interval: str) -> bool:
    low, high = map(float, interval[1:-1].split(","))
    above = value >= low if interval[0] == "[" else value > low
    return above and (value <= high if interval[-1] == "]" else value < high)


def _unquote(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def is_yaml_file(text: str) -> bool:
    """Whether a value of --hparam_str names a file, and is not pairs."""
    return "=" not in text and text.lower().endswith((".yaml", ".yml"))


def parse_pairs(text: str) -> dict[str, Any]:
    return typed(split_pairs(text))


def split_pairs(text: str) -> dict[str, str]:
    """Reads `a.b=1,c.d=2`. Only a comma before `KEY=` separates, so values may hold commas."""
    pairs = {}
    for piece in re.split(r",(?=[\s,]*(?:[\w.-]+\s*=|$))", text):
        piece = piece.strip().strip(",")
        if not piece.strip():
            continue
        name, equals, value = piece.partition("=")
        if not equals:
            raise UserError(
                f"Cannot read the override {piece!r}. Write KEY=VALUE pairs separated by commas, "
                "or the path of a .yaml file.",
                code="bad_override",
            )
        stray = re.search(r",\s*((?:model|train|eval|data|runtime)\.\w+)\s*$", value)
        if stray:
            raise UserError(
                f"The override {stray[1]!r} has no value. Write {stray[1]}=VALUE.",
                code="bad_override",
            )
        pairs[name.strip()] = _unquote(value)
    return pairs


class _PastLimit(Exception):
    pass


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for `typed` to read, and checks a document before building it."""

    yaml_implicit_resolvers = {"<": [("tag:yaml.org,2002:merge", re.compile("^<<$"))]}

    def construct_document(self, node: yaml.Node) -> Any:
        """Follows every alias, as building would, but stops at a limit."""
        pending, values, characters = [(node, 1)], 1, 0
        while pending:
            each, depth = pending.pop()
            if depth > MAX_YAML_DEPTH:
                raise RecursionError
            if isinstance(each, yaml.ScalarNode):
                characters += len(each.value)
            else:
                children = each.value if isinstance(each, yaml.SequenceNode) else _entries(each)
                pending += [(child, depth + 1) for child in children]
                values += len(children)
            if values > MAX_YAML_VALUES or characters > MAX_YAML_CHARACTERS:
                raise _PastLimit
        return super().construct_document(node)


def _entries(mapping: yaml.Node) -> list[yaml.Node]:
    """The keys and values. Refuses a key that is given twice."""
    seen = set()
    for name, _ in mapping.value:
        if isinstance(name, yaml.ScalarNode):
            if name.value in seen:
                line = name.start_mark.line + 1
                raise yaml.YAMLError(f"line {line} repeats {name.value!r}; merge the two")
            seen.add(name.value)
    return list(itertools.chain(*mapping.value))


def parse_yaml(text: str, origin: str) -> dict[str, Any]:
    return typed(load_yaml(text, origin))


def load_yaml(text: str, origin: str) -> Mapping[str, Any]:
    """The file's sections, with every value as text. `origin` names the file in errors."""
    # YAML refuses most tabs, and takes the no-break spaces of a pasted text for letters.
    text = re.sub(r"(?m)(^|[:,-])\s+", lambda gap: gap[0].replace("\xa0", " "), text)
    try:
        if len(text) > MAX_YAML_CHARACTERS:
            raise _PastLimit
        documents = filter(None, yaml.load_all(text.expandtabs(4), _TextLoader))
        values, *more = [*itertools.islice(documents, 2)] or [{}]
    except _PastLimit:
        raise UserError(
            f"With each alias written out, {origin} is over the limit of {MAX_YAML_VALUES:,} keys "
            f"and values, or {MAX_YAML_CHARACTERS:,} characters. Shorten it, or use fewer aliases.",
            code="yaml_too_large",
        ) from None
    except RecursionError:  # Ours, or that of PyYAML's parser.
        raise UserError(
            f"{origin} is nested over the limit of {MAX_YAML_DEPTH} levels, or has an alias inside "
            "its own anchor. Write it as plain sections of `key: value` lines.",
            code="yaml_too_deep",
        ) from None
    except yaml.YAMLError as error:
        raise UserError(
            f"{origin} is not valid YAML: {' '.join(str(error).split())}", code="bad_yaml"
        ) from None
    if more:
        raise UserError(
            f"{origin} holds several documents. Remove the `---` lines between them.",
            code="bad_yaml",
        )
    if not isinstance(values, Mapping):
        raise UserError(
            f"{origin} must hold sections of `key: value` lines, such as `train:`.", code="bad_yaml"
        )
    return values
