"""Translates commands for google/automl's EfficientNetV2 trainer ("upstream") into tputrain's.

That line has no command, only flags. No other module knows of it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hparams import overrides
from hparams.errors import UserError, unknown, warn
from tputrain.api.functions import COMMANDS

# For each --mode: the tputrain command, and those of upstream's defaults that differ.
_MODES = {
    "train": ("train", {"dataset_cfg": "imagenet", "use_tpu": "true"}),
    "eval": ("eval", {"use_tpu": "true", "watch": "true"}),
    "traineval": ("train", {"dataset_cfg": "imagenet", "use_tpu": "true", "engine": "strategy"}),
}
# Upstream gives its trainer and its evaluator the same flags, so its lines may have these.
_IDLE_FLAGS = {
    "train": ("export_to_tpu", "eval_name", "archive_ckpt"),
    "eval": ("export_to_tpu",),
}
_FLAGS_WITH_VALUES = ("mode", "sweeps", "hparam_str", "eval_name", "encoding")
# Upstream's config keys that we do not have, and why.
_IDLE_KEYS = {
    "data.resize": "google/automl's trainer never reads it either",
    "data.tfds_split": "google/automl's trainer never reads it either",
    "runtime.use_async_checkpointing": "google/automl's trainer never reads it either",
    "model.local_pooling": "both poolings compute the same mean",
    "runtime.strategy": "the device follows --use_tpu, the GPUs and TF_CONFIG",
}


def translate(argv: Sequence[str]) -> list[str]:
    """Our command and its flags."""
    values, words = _split(argv)
    mode = values["mode"][-1] if values["mode"] else "train"
    if mode not in _MODES:
        raise unknown("--mode", mode, _MODES)
    if len(set(values["mode"])) > 1:
        warn(f"--mode is given several times. The last, {mode}, is used.", code="repeated_flag")
    command, defaults = _MODES[mode]
    for name in ("eval_name", "encoding"):  # These were only taken out to be read.
        words += [f"--{name}={value}" for value in values[name]]
    encoding = values["encoding"][-1] if values["encoding"] else None

    kept = []
    for word in words:
        if any(_is_flag(word, name) for name in _IDLE_FLAGS[command]):
            warn(f"{word} has no effect here.", code="unused_flag")
        else:
            kept.append(word)
    for name, value in defaults.items():
        if not any(_is_flag(word, name) for word in kept):
            kept.append(f"--{name}={value}")
    for text in values["hparam_str"] + values["sweeps"]:  # Upstream applies --sweeps last.
        kept += [f"--hparam_str={each}" for each in _without_idle_keys(text, encoding)]
    return [command, *kept]


def _split(argv: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The values of the flags that need translating, by name, and the other words."""
    values: dict[str, list[str]] = {name: [] for name in _FLAGS_WITH_VALUES}
    others: list[str] = []
    words = iter(argv)
    for word in words:
        flag = re.fullmatch(r"--?(\w+)(?:=(.*))?", word, re.DOTALL)
        if flag and flag[1] in values:
            values[flag[1]].append(next(words, "") if flag[2] is None else flag[2])
            continue
        is_flags_value = bool(others) and re.fullmatch(r"-[^=]*_(dir|name)", others[-1])
        if word in COMMANDS and not is_flags_value:
            message = f"Put the command first: tputrain {word} --flag=value ..."
            raise UserError(message, code="bad_command_line")
        others.append(word)
    return values, others


def _is_flag(word: str, name: str) -> bool:
    return re.match(rf"--?(no)?{name}(=|$)", word) is not None


def _without_idle_keys(text: str, encoding: str | None) -> list[str]:
    """Values of --hparam_str that set what `text` sets, but for the keys that we do not have."""
    if overrides.is_yaml_file(text):
        from input_pipeline.text import read_text

        pairs = dict(_flattened(overrides.load_yaml(read_text(text, encoding), text)))
    else:
        pairs = overrides.split_pairs(text)
    idle = [name for name in pairs if name in _IDLE_KEYS]
    if not idle:
        return [text]
    for name in idle:
        warn(f"{name} has no effect: {_IDLE_KEYS[name]}.", code="unused_key")
    return [f"{name}={value}" for name, value in pairs.items() if name not in idle]


def _flattened(sections: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Nested sections, as dotted keys with values in the syntax of KEY=VALUE pairs."""
    for name, value in sections.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            yield f"{prefix}{name}", "|".join(map(str, value))
        else:
            yield f"{prefix}{name}", str(value)
