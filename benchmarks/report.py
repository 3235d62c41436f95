"""What a benchmark is given, and what it gives back."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from benchmarks import turns


class Conditions(NamedTuple):
    photos: str  # A folder of JPEG photos.
    cifar: str  # A folder of 32 x 32 JPEG files.
    timm_python: str | None
    rounds: int
    scratch: Path


class Measurement(NamedTuple):
    what: str
    value: float
    least: float | None = None
    most: float | None = None

    @property
    def is_missed(self) -> bool:
        too_low = self.least is not None and self.value < self.least
        return too_low or (self.most is not None and self.value > self.most)

    def __str__(self) -> str:
        text = f"{self.what}: {turns.shown(self.value)}"
        for words, limit in (("at least", self.least), ("at most", self.most)):
            if limit is not None:
                text += f" ({words} {turns.shown(limit)}: {'MISSED' if self.is_missed else 'met'})"
        return text


class Summary(NamedTuple):
    results: turns.Results
    findings: list[Measurement]

    def __str__(self) -> str:
        return "\n".join([turns.table(self.results), "", *(f"- {f}" for f in self.findings)])
