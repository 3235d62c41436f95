"""The benchmarks in which contenders take turns."""

from __future__ import annotations

import sys

from benchmarks import turns, workloads
from benchmarks.report import Conditions, Measurement, Summary
from benchmarks.turns import COST, SPEED, ratio

_MOST_OVER_FLOOR = {"cached": 1.3, "streamed": 2.0}


def input_cost(setting: Conditions) -> Summary:
    """The host's cost of a training image: our pipeline, the floor and timm's loader."""
    commands = {
        **{mode: _ours(setting, "pipeline", mode, setting.photos) for mode in _MOST_OVER_FLOOR},
        "floor": _ours(setting, "floor", setting.photos),
        **timms(setting, "timm", "loader", setting.photos),
    }
    results = turns.compete(commands, 2 * setting.rounds)
    sent = turns.median(results, "streamed", "bytes_per_image")
    findings = [Measurement("Bytes sent", sent, most=155_000)]
    for mode, most in _MOST_OVER_FLOOR.items():
        value = ratio(results, mode, "floor", COST)
        findings.append(Measurement(f"Our cost over the floor's, {mode}", value, most=most))
        if setting.timm_python:
            value = ratio(results, "timm", mode, COST)
            findings.append(Measurement(f"timm's cost over ours, {mode}", value, least=1.5))
    return Summary(results, findings)


def training(setting: Conditions) -> Summary:
    """Training steps on the CPU, against timm's in channels-last."""
    commands = {}
    for model in workloads.MODELS:
        commands[f"{model}, tputrain"] = _ours(setting, "training", model, setting.photos)
        commands |= timms(setting, f"{model}, timm", "training", model)
    results, findings = turns.compete(commands, setting.rounds), []
    for model in workloads.MODELS if setting.timm_python else ():
        value = ratio(results, f"{model}, tputrain", f"{model}, timm", SPEED)
        findings.append(Measurement(f"{model}, our speed over timm's", value, least=1.1))
    return Summary(results, findings)


def step_extras(setting: Conditions) -> Summary:
    """What input, and what mixing on the device, add to a CIFAR-10 step."""
    extras = ("bare", "input", "mixing")
    commands = {extra: _ours(setting, "cifar_step", extra, setting.cifar) for extra in extras}
    results = turns.compete(commands, 2 * setting.rounds)

    def added(extra: str, most: float | None) -> Measurement:
        percent = 100 * (ratio(results, extra, "bare", COST) - 1)
        return Measurement(f"Percent of CPU time that {extra} adds", percent, most=most)

    return Summary(results, [added("input", 10), added("mixing", None)])


def _ours(setting: Conditions, *words: str) -> list[str]:
    return [sys.executable, "-m", "benchmarks.our_side", *words, str(setting.scratch)]


def timms(setting: Conditions, name: str, *words: str) -> dict[str, list[str]]:
    python = setting.timm_python
    return {name: [python, "-m", "benchmarks.timm_side", *words]} if python else {}
