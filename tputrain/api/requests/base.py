"""What every request is, and the flags that commands of all kinds share."""

import os
from typing import Any, TypeVar

from tputrain.api.arguments import several
from tputrain.api.fields import Frozen, StrPath, each, flag, is_repeatable

R = TypeVar("R", bound="Request")


class Request(Frozen):
    verbose: bool = flag(False, "Show TensorFlow's logs, and the traceback of an error.")

    def __post_init__(self) -> None:
        """None stands for the default, a path object for its text, and a list of one for that."""
        fields = self.fields()
        for name, value in vars(self).items():
            if is_repeatable(fields[name]) and value is not None:
                values = several(value)
                value = values if len(values) > 1 else values[0] if values else None
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            object.__setattr__(self, name, fields[name].default if value is None else value)

    @classmethod
    def command(cls) -> str:
        """Its name on the command line."""
        return cls.__name__.lower()

    def given(self) -> dict[str, Any]:
        """The values that are not the defaults."""
        return {k: value for k, value in vars(self).items() if value != self.fields()[k].default}

    def command_line(self) -> list[str]:
        """The words after `tputrain` that make this request."""
        words = [self.command()]
        for name, value in sorted(self.given().items()):
            if not self.fields()[name].kw_only:
                words += [value] if isinstance(value, str) else value
            elif isinstance(value, bool):
                words.append(f"--{name}" if value else f"--no{name}")
            elif is_repeatable(self.fields()[name]):
                words += [f"--{name}={one}" for one in each(value)]
            else:
                words.append(f"--{name}={value}")
        return words

    def narrowed(self, other: type[R], **changes: Any) -> R:
        """The request of another kind, with the values that the two share."""
        return other(**{k: v for k, v in vars(self).items() if k in other.fields()} | changes)


class ReadsText(Request):
    encoding: str | None = flag(None, "Of names and text that are not Unicode, such as shift_jis.")


class OnEngine(Request):
    engine: str = flag(
        "auto", "What runs the steps.", choices=("auto", "estimator", "strategy", "jax")
    )


class OfRun(Request):
    model_dir: StrPath = flag("", "The run's folder: its checkpoints, config and metrics.")


class OfCheckpoint(OfRun):
    checkpoint: str | int | None = flag(
        None, "last, best, or a step. Default: the best on validation, or else the last."
    )


class Augmentable(Request):
    tta: bool = flag(False, "Test-time augmentation: average over each image and its mirror image.")


class Exporting(Request):
    export_dir: StrPath = flag("", "Folder for exports; each gets a numbered folder in it.")
    export_format: str = flag(
        "saved_model", "The format.", choices=("saved_model", "onnx", "tflite", "keras")
    )
