"""Builds the text of --help from the requests' declarations."""

from __future__ import annotations

import dataclasses
import inspect
import textwrap

from tputrain.api.base import Request, is_repeatable
from tputrain.api.functions import COMMANDS

JSON_FLAG = "Print one JSON object."

_MAIN, _OTHER = "Main flags", "Other"
_NAME_WIDTH, _TEXT_WIDTH = 18, 76


def overview() -> str:
    rows = [
        f"  {name:<10} {_command_description(each).splitlines()[0]}"
        for name, each in COMMANDS.items()
    ]
    return "\n".join(
        [
            "From labelled images to a served classifier, on Cloud TPUs or a CPU.",
            "",
            "Usage: tputrain COMMAND --flag=value ...",
            "",
            *rows,
            "",
            "`tputrain COMMAND --help` lists its flags. `tputrain --version` gives the version.",
        ]
    )


def command_help(request_type: type[Request]) -> str:
    """Returns the --help text of one command."""
    usage = f"Usage: tputrain {request_type.command()} --flag=value ..."
    for field in request_type.fields().values():
        if not field.kw_only:
            usage += f" {field.metadata['usage']}"
    lines = [
        "Example:",
        f"  {request_type.example}",
        "",
        _command_description(request_type),
        "",
        usage,
    ]
    for heading, fields in flag_groups(request_type).items():
        lines += ["", f"{heading}:"]
        lines += [_row(field.name, flag_help(field)) for field in fields]
    lines.append(_row("json", JSON_FLAG))
    return "\n".join(lines)


def flag_groups(request_type: type[Request]) -> dict[str, list[dataclasses.Field]]:
    """Returns a command's flags by heading, with the main flags first and ungrouped flags last."""
    fields = request_type.fields()
    groups = {}
    if request_type.main_flags:
        groups[_MAIN] = [fields[name] for name in request_type.main_flags]
    for field in fields.values():
        if field.kw_only and field.name not in request_type.main_flags:
            groups.setdefault(field.metadata["group"], []).append(field)
    groups[_OTHER] = groups.pop(_OTHER)
    return groups


def flag_help(field: dataclasses.Field) -> str:
    text = field.metadata["doc"]
    if field.metadata["choices"]:
        text += f" One of: {', '.join(field.metadata['choices'])}."
    if is_repeatable(field):
        text += " May be repeated."
    if field.default:
        text += f" Default: {field.default}."
    return text


def _command_description(request_type: type[Request]) -> str:
    return inspect.cleandoc(request_type.__doc__ or "")


def _row(name: str, text: str) -> str:
    start = f"  --{name:<{_NAME_WIDTH}} "
    return start + ("\n" + " " * len(start)).join(textwrap.wrap(text, _TEXT_WIDTH))
