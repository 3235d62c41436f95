"""Reads a file that names the classes, in the order of their ids."""

from __future__ import annotations

import json
import logging
import re
import unicodedata
from typing import Any, NamedTuple

from hparams.errors import UserError
from input_pipeline.text import read_text

TITLE_ADVICE = (
    "If it is a title, delete that line. If it is a class, give the names as a JSON list."
)

_log = logging.getLogger(__name__)
_JSON_START = re.compile(r'\s*(\[\s*["\'\[]|\{\s*["\'])')
_TITLE = re.compile(r"((name|label|tag|target|synset|id)s?|class(es)?|categor(y|ies)|index)+")


class NameFile(NamedTuple):
    path: str
    names: list[str]
    is_text: bool  # Unlike JSON, text cannot tell a title from the first name.

    @property
    def seems_titled(self) -> bool:
        return self.is_text and bool(_TITLE.fullmatch(re.sub(r"[\W_]", "", self.names[0].lower())))


def read(path: str, encoding: str | None = None) -> NameFile:
    """Takes text with one name a line, a JSON list, or a JSON object between ids and names."""
    text = read_text(path, encoding)
    is_text = not (path.lower().endswith(".json") or _JSON_START.match(text))
    names = list(filter(str.strip, text.split("\n"))) if is_text else _from_json(text, path)
    if not names:
        raise UserError(f"{path} names no classes. Write one name a line, class 0 first.")
    return NameFile(path, [tidy(name) for name in names], is_text)


def read_class_names(path: str, encoding: str | None = None) -> list[str]:
    """For where no labels are at hand to tell whether the first line is a title."""
    file = read(path, encoding)
    if file.seems_titled:
        _log.warning("Class 0 is %r, the first line of %s. %s", file.names[0], path, TITLE_ADVICE)
    return file.names


def tidy(name: str) -> str:
    """One spelling for names that look alike: macOS stores an accent apart from its letter, and
    pasted text brings no-break spaces."""
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").strip()


def _from_json(text: str, path: str) -> list[str]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    if isinstance(value, dict):
        value = _in_order(value, path)
    if isinstance(value, list):
        # Keras's ImageNet index gives each class as [synset, name].
        names = [item[-1] if isinstance(item, list) and len(item) == 2 else item for item in value]
        if all(type(name) in (str, int) and str(name).strip() for name in names):
            return [str(name) for name in names]
    raise UserError(f'{path} must hold names, as ["cat", "dog"] or {{"0": "cat", "1": "dog"}}.')


def _in_order(mapping: dict[str, Any], path: str) -> list[Any]:
    if all(type(value) is int for value in mapping.values()):
        by_id = {str(class_id): name for name, class_id in mapping.items()}
    else:
        by_id = mapping
    for class_id in range(len(mapping)):
        if str(class_id) not in by_id:
            raise UserError(
                f"{path} has no name for class {class_id}. Number the classes from 0, without "
                'gaps, as {"0": "cat", "1": "dog"}.'
            )
    return [by_id[str(class_id)] for class_id in range(len(mapping))]
