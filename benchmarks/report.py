"""The input and the result of a benchmark."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from benchmarks import turns


class Conditions(NamedTuple):
    """What every benchmark is given."""

    photos: str  # A folder of JPEG photos.
    cifar: str  # A folder of 32 x 32 JPEG files.
    timm_python: str | None  # A Python that has timm. None skips the comparisons with timm.
    rounds: int
    scratch: Path


class Measurement(NamedTuple):
    """One figure, with its target if it has one."""

    what: str
    value: float
    minimum: float | None = None
    maximum: float | None = None

    @property
    def is_missed(self) -> bool:
        too_low = self.minimum is not None and self.value < self.minimum
        too_high = self.maximum is not None and self.value > self.maximum
        return too_low or too_high

    def __str__(self) -> str:
        text = f"{self.what}: {turns.format_number(self.value)}"
        verdict = "MISSED" if self.is_missed else "met"
        if self.minimum is not None:
            text += f" (at least {turns.format_number(self.minimum)}: {verdict})"
        if self.maximum is not None:
            text += f" (at most {turns.format_number(self.maximum)}: {verdict})"
        return text


class Summary(NamedTuple):
    """A benchmark's result: the raw figures, and the measurements computed from them."""

    results: turns.Results
    measurements: list[Measurement]

    def __str__(self) -> str:
        bullets = [f"- {measurement}" for measurement in self.measurements]
        return "\n".join([turns.table(self.results), "", *bullets])
