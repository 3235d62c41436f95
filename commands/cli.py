"""Reads a command line, and writes the help."""

from __future__ import annotations

import importlib
import json
import logging
import re
import textwrap
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from absl import flags as absl_flags

from commands import Result, run_flags
from hparams.errors import OtherClasses, UserError, not_utf8, unknown
from tpu_utils import installation

_log = logging.getLogger(__name__)
COMMANDS = {
    "demo": "Draw a small image set, then convert, train, evaluate, export and predict",
    "convert": "Turn labelled images into sharded TFRecords",
    "inspect": "Count a data set, find its problems, preview what the model receives",
    "train": "Train a model, or go on with a run",
    "eval": "Score a checkpoint",
    "export": "Write a model for serving",
    "predict": "Classify image files with an export",
    "report": "Write an HTML page of a run: curves, classes and mistakes",
    "preflight": "Check, without a TPU, that a run will compile and fit on one",
    "benchmark": "Measure the input pipeline alone",
    "job": "Run training on a Cloud TPU VM: submit, status, logs, stop",
}
# Upstream's command line, `--mode=train`, comes with upstream's defaults.
_MODES = {
    "train": ("train", "--dataset_cfg=imagenet", "--use_tpu"),
    "eval": ("eval", "--use_tpu", "--watch"),
    "traineval": ("train", "--dataset_cfg=imagenet", "--use_tpu", "--engine=strategy"),
}
_SHARED_FLAGS = {
    "json": "Print one JSON object.",
    "verbose": "Show TensorFlow's logs, and the traceback of an error.",
}
# Paths that need not pass through TensorFlow, so may hold any bytes.
_READ_BY_PYTHON = {
    ("convert", "input"),
    ("job", "data_dir"),
    ("job", "init_from"),
    ("job", "model_name"),
}
_HELP = {"-h", "--help", "--helpfull"}


class Call(NamedTuple):
    command: ModuleType
    flags: absl_flags.FlagValues
    arguments: list[str]
    given: dict[str, list[Any]]  # Each flag's values, as often as the user gave it.

    def run(self) -> Result:
        for name, values in self.given.items():
            if dropped := [value for value in dict.fromkeys(values) if value != values[-1]]:
                lost = " and ".join(f"--{name}={value}" for value in dropped)
                _log.warning("Ignoring %s: only the last, --%s=%s, counts.", lost, name, values[-1])
        try:
            return self.command.run(self.flags, self.arguments)
        except OtherClasses as error:
            if run_flags.user_overrides(self.flags).get("data.class_names"):
                raise
            raise error.of_run() from error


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
    command = importlib.import_module(f"commands.{name}")
    flags = absl_flags.FlagValues()
    command.define(flags)
    for flag, text in _SHARED_FLAGS.items():
        absl_flags.DEFINE_bool(flag, False, text, flag_values=flags)
    if _HELP.intersection(rest):
        return _help(name, command, flags)
    flags([name, *defaults])
    given = {"mode": modes} | {flag: _record_values(flags[flag]) for flag in flags}
    try:
        arguments = flags([name, *rest])[1:]
    except (absl_flags.Error, ValueError) as error:
        raise UserError(f"{error}\n`tputrain {name} --help` lists the flags.") from None
    if arguments and not hasattr(command, "ARGUMENTS"):
        raise UserError(f"`{name}` takes flags only, written --flag=value, not {arguments[0]!r}.")
    _refuse_non_utf8(name, flags)
    return Call(command, flags, arguments, given)


def _record_values(flag: Any) -> list[Any]:
    """A list that gains each value that `flag` is given from now on. absl keeps only the last."""
    values, parse_value = [], flag.parse

    def record(argument: str) -> None:
        parse_value(argument)
        values.append(flag.value)

    flag.parse = record
    return values


def _refuse_non_utf8(command: str, flags: absl_flags.FlagValues) -> None:
    for name, value in flags.flag_values_dict().items():
        # Python has put a surrogate in place of each byte that it could not decode.
        if re.search("[\udc80-\udcff]", str(value)) and (command, name) not in _READ_BY_PYTHON:
            raise not_utf8(f"--{name}=", value)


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
    rows = "\n".join(f"  {name:<10} {text}" for name, text in COMMANDS.items())
    return (
        "From labelled images to a served classifier, on Cloud TPUs or a CPU.\n\n"
        f"Usage: tputrain COMMAND --flag=value ...\n\n{rows}\n\n"
        "`tputrain COMMAND --help` lists a command's flags. `tputrain --version` gives the version."
    )


def _help(name: str, command: ModuleType, flags: absl_flags.FlagValues) -> str:
    usage = f"Usage: tputrain {name} --flag=value ... {getattr(command, 'ARGUMENTS', '')}"
    lines = [(command.__doc__ or "").strip(), "", usage.rstrip(), ""]
    for flag in (flags[flag_name] for flag_name in flags):
        default = f" (default: {flag.default})" if flag.default else ""
        text = textwrap.wrap(flag.help + default, 76)
        lines.append(f"  --{flag.name:<18} " + ("\n" + " " * 23).join(text))
    return "\n".join(lines)
