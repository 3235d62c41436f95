"""Reads a command line, and writes the help."""

from __future__ import annotations

import dataclasses
import inspect
import json
import logging
import re
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from absl import flags as absl_flags

from hparams import urls
from hparams.errors import UserError, unknown
from tpu_utils import installation
from tputrain.api.fields import is_repeatable, kind
from tputrain.api.requests import COMMANDS, Request

_log = logging.getLogger(__name__)
# Upstream's command line, `--mode=train`, comes with upstream's defaults.
_MODES = {
    "train": ("train", "--dataset_cfg=imagenet", "--use_tpu"),
    "eval": ("eval", "--use_tpu", "--watch"),
    "traineval": ("train", "--dataset_cfg=imagenet", "--use_tpu", "--engine=strategy"),
}
_HELP = {"-h", "--help", "--helpfull"}
_PARSERS = {
    bool: absl_flags.DEFINE_bool,
    int: absl_flags.DEFINE_integer,
    float: absl_flags.DEFINE_float,
}


class Call(NamedTuple):
    request: Request
    flags: absl_flags.FlagValues
    given: dict[str, list[Any]]  # Each flag's values, as often as the user gave it.

    def warn_of_repeats(self) -> None:
        for name, values in self.given.items():
            if dropped := [value for value in dict.fromkeys(values) if value != values[-1]]:
                lost = " and ".join(f"--{name}={value}" for value in dropped)
                message = f"Ignoring {lost}: only the last, --{name}={values[-1]}, counts."
                _log.warning("%s", urls.redact_text(message))


def parse(argv: Sequence[str]) -> Call | str:
    """The call that `argv` asks for, or the help or version that it asks for."""
    if not argv or argv[0] in {"help", *_HELP}:
        return parse([argv[1], "--help"]) if argv[1:] else _overview()
    if "--version" in argv:
        version = installation.version()
        return json.dumps({"version": version}) if "--json" in argv else f"tputrain {version}"
    if argv[0].startswith("-"):
        modes, rest = _from_upstream(argv)
        name, *defaults = _MODES[modes[-1]]
    else:
        (name, *rest), modes, defaults = argv, [], []
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    command, flags = COMMANDS[name], absl_flags.FlagValues()
    positional = next((field for field in command.fields().values() if not field.kw_only), None)
    for field in command.fields().values():
        if field.kw_only:
            define: Any = _PARSERS.get(kind(field.type), absl_flags.DEFINE_string)
            define(field.name, field.default, _doc(field), flag_values=flags)
    absl_flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=flags)
    if _HELP.intersection(rest):
        return _help(name, positional.metadata["usage"] if positional else "", flags)
    flags([name, *defaults])
    given = {"mode": modes} | {flag: _record_values(flags[flag]) for flag in flags}
    try:
        arguments = flags([name, *rest])[1:]
    except (absl_flags.Error, ValueError) as error:
        raise UserError(f"{error}\n`tputrain {name} --help` lists the flags.") from None
    values: dict[str, Any] = {flag: flags[flag].value for flag in flags if flag != "json"}
    for field in filter(is_repeatable, command.fields().values()):
        values[field.name] = given.pop(field.name)
    if positional:
        values[positional.name] = " ".join(arguments) if positional.type is str else arguments
    elif arguments:
        stray = urls.redact(arguments[0])
        raise UserError(f"`{name}` takes flags only, written --flag=value, not {stray!r}.")
    return Call(command(**values), flags, given)


def _doc(field: dataclasses.Field) -> str:
    rules = field.metadata
    choices = f" One of: {', '.join(rules['choices'])}." if "choices" in rules else ""
    return rules["doc"] + choices + " May be repeated." * is_repeatable(field)


def _record_values(flag: Any) -> list[Any]:
    """A list that gains each value that `flag` is given from now on. absl keeps only the last."""
    values, parse_value = [], flag.parse

    def record(argument: str) -> None:
        parse_value(argument)
        values.append(flag.value)

    flag.parse = record
    return values


def _from_upstream(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """The values of --mode, and the other words."""
    modes: list[str] = []
    rest: list[str] = []
    words = iter(argv)
    for word in words:
        if match := re.fullmatch(r"--?mode(?:=(.*))?", word):
            modes.append(match[1] or next(words, ""))
        elif word in COMMANDS and not (rest and re.fullmatch(r"-[^=]*_(dir|name)", rest[-1])):
            raise UserError(f"Put the command first: tputrain {word} --flag=value ...")
        else:
            rest.append(word)
    if modes and modes[-1] not in _MODES:
        raise unknown("--mode", modes[-1], _MODES)
    return modes or ["train"], rest


def _overview() -> str:
    rows = "\n".join(f"  {name:<10} {_about(name).splitlines()[0]}" for name in COMMANDS)
    return (
        "From labelled images to a served classifier, on Cloud TPUs or a CPU.\n\n"
        f"Usage: tputrain COMMAND --flag=value ...\n\n{rows}\n\n"
        "`tputrain COMMAND --help` lists a command's flags. `tputrain --version` gives the version."
    )


def _about(name: str) -> str:
    return inspect.cleandoc(COMMANDS[name].__doc__ or "")


def _help(name: str, arguments: str, flags: absl_flags.FlagValues) -> str:
    usage = f"Usage: tputrain {name} --flag=value ... {arguments}"
    lines = [_about(name), "", usage.rstrip(), ""]
    for flag in (flags[flag_name] for flag_name in flags):
        default = f" (default: {flag.default})" if flag.default else ""
        text = textwrap.wrap(flag.help + default, 76)
        lines.append(f"  --{flag.name:<18} " + ("\n" + " " * 23).join(text))
    return "\n".join(lines)
