"""Parses the command line, runs the command, and prints the result as text or JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from absl import flags as absl_flags

from hparams import errors, urls
from hparams.errors import Failure, GateFailed, Interrupted, UserError
from tpu_utils import guards, installation
from tputrain import cli_help, commands, console, upstream
from tputrain.api.base import Notice, Request, is_repeatable, main_type
from tputrain.api.functions import COMMANDS

_EXIT_CODES = {UserError: 2, GateFailed: 3, Interrupted: 75, Failure: 1}
_HELP_FLAGS = {"-h", "--help", "--helpfull"}
_DEFINE_FLAG = {
    bool: absl_flags.DEFINE_bool,
    int: absl_flags.DEFINE_integer,
    float: absl_flags.DEFINE_float,
}


class Call(NamedTuple):
    request: Request
    wants_json: bool


def main(argv: Sequence[str]) -> int:
    """Runs a command line, and returns its exit code."""
    # These stand in until the flags have been parsed, which may itself fail.
    verbose, wants_json = "--verbose" in argv, "--json" in argv
    console.set_up_logging()
    with console.collected_warnings() as warnings:
        try:
            text = _help_or_version(argv)
            if text is not None:
                print(text)
                return 0
            request, wants_json = parse(argv)
            verbose = request.verbose
            console.set_up(verbose)
            # Whatever a library or a user's model prints must not get into the result.
            with contextlib.redirect_stdout(sys.stderr):
                result = commands.run(request)
        except (errors.Error, KeyboardInterrupt) as error:
            if verbose:
                console.print_traceback()
            return _report_error(error, warnings, wants_json)
        except Exception as error:
            if not console.owns_process:
                raise
            console.print_traceback()
            if wants_json:
                _print_json_error("internal_error", f"{type(error).__name__}: {error}", warnings)
            return 1
    command = commands.module_for(request)
    result = dataclasses.replace(result, warnings=warnings)
    print(json.dumps(result.to_json()) if wants_json else command.describe(result))
    if hasattr(command, "exit_code"):
        return command.exit_code(request, result)
    return 0


def parse(argv: Sequence[str]) -> Call:
    if argv[0].startswith("-"):
        argv = upstream.translate(argv)
    name, *words = argv
    request_type = _request_type(name)
    flags = _flags_of(request_type)
    given = {flag: _recorded_values(flags[flag]) for flag in flags}
    try:
        arguments = flags([name, *words])[1:]
    except (absl_flags.Error, ValueError) as error:
        message = f"{error}\n`tputrain {name} --help` lists the flags."
        raise UserError(message, code="bad_command_line") from None

    values: dict[str, Any] = {}
    for field in request_type.fields().values():
        if not field.kw_only:
            values[field.name] = " ".join(arguments) if field.type is str else arguments
            arguments = []
        elif is_repeatable(field):
            values[field.name] = given[field.name]
        else:
            values[field.name] = flags[field.name].value
            _warn_of_dropped_values(field.name, given[field.name])
    if arguments:
        raise UserError(
            f"`{name}` takes only flags, written --flag=value, not {urls.redact(arguments[0])!r}.",
            code="bad_command_line",
        )
    return Call(request_type(**values), flags.json)


def _help_or_version(argv: Sequence[str]) -> str | None:
    if not argv or argv[0] == "help" or argv[0] in _HELP_FLAGS:
        return cli_help.command_help(_request_type(argv[1])) if argv[1:] else cli_help.overview()
    if "--version" in argv:
        version = installation.version()
        return json.dumps({"version": version}) if "--json" in argv else f"tputrain {version}"
    if _HELP_FLAGS.intersection(argv):
        name = upstream.translate(argv)[0] if argv[0].startswith("-") else argv[0]
        return cli_help.command_help(_request_type(name))
    return None


def _request_type(name: str) -> type[Request]:
    if name not in COMMANDS:
        raise errors.unknown("command", name, COMMANDS)
    return COMMANDS[name]


def _flags_of(request_type: type[Request]) -> absl_flags.FlagValues:
    flags = absl_flags.FlagValues()
    for field in request_type.fields().values():
        if field.kw_only:
            define: Any = _DEFINE_FLAG.get(main_type(field.type), absl_flags.DEFINE_string)
            define(field.name, field.default, field.metadata["doc"], flag_values=flags)
    absl_flags.DEFINE_bool("json", False, cli_help.JSON_FLAG, flag_values=flags)
    return flags


def _recorded_values(flag: Any) -> list[Any]:
    """Returns a list that collects every value given to `flag`. absl keeps only the last."""
    values, parse_value = [], flag.parse

    def record(argument: str) -> None:
        parse_value(argument)
        values.append(flag.value)

    flag.parse = record
    return values


def _warn_of_dropped_values(name: str, values: list[Any]) -> None:
    dropped = [f"--{name}={value}" for value in dict.fromkeys(values) if value != values[-1]]
    if dropped:
        errors.warn(
            f"Ignoring {' and '.join(dropped)}: only the last, --{name}={values[-1]}, is used.",
            code="repeated_flag",
        )


def _report_error(
    error: errors.Error | KeyboardInterrupt, warnings: list[Notice], wants_json: bool
) -> int:
    if isinstance(error, KeyboardInterrupt):
        error = Interrupted("Interrupted. Run the same command again to go on.", code="interrupted")
    message = urls.redact_text(str(error))
    print(message if isinstance(error, Interrupted) else f"Error: {message}", file=sys.stderr)
    guards.record_error(message)
    if wants_json:
        _print_json_error(error.code, message, warnings)
    return next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind))


def _print_json_error(code: str, message: str, warnings: list[Notice]) -> None:
    error = {"code": code, "message": urls.redact_text(message)}
    print(json.dumps({"error": error, "warnings": [vars(warning) for warning in warnings]}))
