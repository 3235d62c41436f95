"""Defines the base classes of requests and results: frozen, keyword-only dataclasses."""

import dataclasses
import os
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, get_args, get_origin

from tputrain.api import tables
from tputrain.api.arguments import as_tuple

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):  # In `typing` from Python 3.11.
        return lambda cls: cls


StrPath = str | os.PathLike
# A flag of these types may be repeated, and its keyword argument takes a list.
StrPaths = str | os.PathLike | Sequence[StrPath]
Texts = str | Sequence[str]
# Config overrides: text, the path of a YAML file, a dictionary, or a list of those.
ConfigOverrides = str | os.PathLike | Mapping[str, Any] | Sequence[StrPath | Mapping[str, Any]]
OnMetrics = Callable[[dict[str, Any]], object]

AnyRequest = TypeVar("AnyRequest", bound="Request")
AnyResult = TypeVar("AnyResult", bound="Result")

_JSON_KEYS = {"class_id": "class"}  # `class` is reserved in Python.


@dataclass_transform(
    kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,)
)
class Frozen:
    """Makes each subclass a frozen dataclass whose fields are keyword arguments."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def fields(cls: Any) -> dict[str, dataclasses.Field]:
        return {field.name: field for field in dataclasses.fields(cls)}


def flag(
    default: Any,
    doc: str,
    *,
    group: str = "Other",
    key: str | None = None,
    choices: tuple[str, ...] = (),
    minimum: int = 1,
) -> Any:
    """Declares a flag, which is also a keyword argument.

    `group` is its heading in --help, `key` the config key that it sets, and `minimum` the lowest
    value of an integer.
    """
    metadata = {"doc": doc, "group": group, "key": key, "choices": choices, "minimum": minimum}
    return dataclasses.field(default=default, metadata=metadata)


def main_type(hint: Any) -> Any:
    """Returns the first type of a union, which decides how a flag's text is parsed."""
    return get_args(hint)[0] if isinstance(hint, types.UnionType) else hint


def is_repeatable(field: dataclasses.Field) -> bool:
    origins: list[Any] = [get_origin(hint) for hint in get_args(field.type)]
    return field.kw_only is True and Sequence in origins


def as_list(value: Any) -> list[str]:
    """Returns the values of a repeatable flag as a list, whether it has none, one or several."""
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if value else []


class Request(Frozen):
    """The arguments of a command. A subclass's docstring is the command's help."""

    example: ClassVar[str] = ""  # The command line that --help begins with.
    main_flags: ClassVar[list[str]] = []  # The few that most people need.

    verbose: bool = flag(False, "Show TensorFlow's logs, and the traceback of an error.")

    def __post_init__(self) -> None:
        """Normalises the values: None to the default, a path to text, a list of one to its item."""
        fields = self.fields()
        for name, value in vars(self).items():
            if is_repeatable(fields[name]) and value is not None:
                value = as_tuple(value) or None
                if value and len(value) == 1:
                    value = value[0]
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            if value is None:
                value = fields[name].default
            object.__setattr__(self, name, value)

    @classmethod
    def command(cls) -> str:
        """Returns the command's name on the command line."""
        return cls.__name__.lower()

    def given(self) -> dict[str, Any]:
        """Returns the fields whose values differ from their defaults, by name."""
        fields = self.fields()
        return {name: value for name, value in vars(self).items() if value != fields[name].default}

    def command_line(self) -> list[str]:
        """Returns the arguments that follow `tputrain` on an equivalent command line."""
        words = [self.command()]
        for name, value in sorted(self.given().items()):
            field = self.fields()[name]
            if not field.kw_only:
                words += as_list(value)
            elif isinstance(value, bool):
                words.append(f"--{name}" if value else f"--no{name}")
            elif is_repeatable(field):
                words += [f"--{name}={one}" for one in as_list(value)]
            else:
                words.append(f"--{name}={value}")
        return words

    def copy_as(self, request_type: type[AnyRequest], **changes: Any) -> AnyRequest:
        """Returns a request of another type, with the values of the flags that both types have."""
        fields = request_type.fields()
        shared = {name: value for name, value in vars(self).items() if name in fields}
        return request_type(**(shared | changes))


class Notice(Frozen):
    """A warning. Its `code` is stable, and its `message` may be reworded."""

    code: str
    message: str

    def __str__(self) -> str:
        return self.message


class Result(Frozen):
    """Holds a command's result, or a part of one, and converts to and from JSON."""

    warnings: list[Notice] | None = None  # Those of the command. A nested result has None.

    def to_json(self) -> dict[str, Any]:
        """Returns the result as `--json` prints it. Optional fields that are None are omitted."""
        values = {}
        for name, field in self.fields().items():
            value = getattr(self, name)
            is_unset = value is None and field.default is None
            if field.repr and not is_unset:
                values[_JSON_KEYS.get(name, name)] = _to_json(value)
        return values

    @classmethod
    def from_json(cls: type[AnyResult], values: Mapping[str, Any]) -> AnyResult:
        """Builds a result from JSON that a run or data set stored. A missing key gives None."""
        attributes = {}
        for name, field in cls.fields().items():
            attributes[name] = _from_json(values.get(_JSON_KEYS.get(name, name)), field.type)
        return cls(**attributes)

    def _repr_html_(self) -> str:
        return tables.as_html(self.to_json())


def _to_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, dict):
        return {key: _to_json(item) for key, item in value.items()}
    if isinstance(value, Notice):
        return dict(vars(value))
    return value.to_json() if isinstance(value, Result) else value


def _from_json(value: Any, hint: Any) -> Any:
    if not value:
        return value
    hint = main_type(hint)
    if get_origin(hint) is list:
        return [_from_json(item, get_args(hint)[0]) for item in value]
    if get_origin(hint) is dict:
        return {key: _from_json(item, get_args(hint)[1]) for key, item in value.items()}
    if hint is Notice:
        return Notice(**value)
    return hint.from_json(value) if hasattr(hint, "from_json") else value
