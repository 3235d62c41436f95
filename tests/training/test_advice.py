"""Hints and warnings at the start of a run."""

import types

import pytest

from tests.training.probe.test_probe import config_of, plan_of
from training import advice


@pytest.mark.parametrize(
    "text, count, is_advised",
    [
        ("", 800, False),
        ("train.ft_init_ckpt=None", 800, True),
        ("train.ft_init_ckpt=None", 50_000, False),
    ],
)
def test_few_images_without_weights_get_the_flag(text, count, is_advised, logged):
    advice.on_few_images(plan_of(config_of(text=text), count))
    assert any("--init_from=hf://facebook/dinov2-small" in line for line in logged) == is_advised


@pytest.mark.parametrize(
    "recipe, kind, seconds, is_slow",
    [
        ("auto", "cpu", 160, True),
        ("auto", "cpu", 6, False),
        ("auto", "gpu", 160, False),
        ("probe", "cpu", 160, False),
    ],
)
def test_slow_tuning_is_timed_once(recipe, kind, seconds, is_slow, logged, warned, monkeypatch):
    """A loop is 160 images. At one a second, 249 steps of 32 cost 3 x 7,968 seconds."""
    clock = iter(range(0, 10**6, seconds))
    monkeypatch.setattr(advice, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    plan = plan_of(config_of(recipe, "train.isize=None"))
    warned.clear()
    pace = advice.SpeedEstimator(plan, types.SimpleNamespace(kind=kind), "COMMAND")
    for _ in range(4):
        pace.after_loop(5)
    assert warned == (["slow_fine_tuning"] if is_slow else [])
    if is_slow:
        (message,) = logged
        assert "6.6 hours" in message and "13 min" in message and message.endswith("COMMAND")


def test_the_time_between_two_passes_is_not_taken_for_the_backbones(logged, monkeypatch):
    clock = iter([0, 1, 1000, 1004])
    monkeypatch.setattr(advice, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    plan = plan_of(config_of("auto", "train.isize=None,train.epochs=100"))
    pace = advice.SpeedEstimator(plan, types.SimpleNamespace(kind="cpu"), "COMMAND")
    for _ in range(2):
        pace.pause()
        pace.after_loop(5)
        pace.after_loop(5)
    (said,) = logged  # 320 images took 5 s, so 2,499 steps of 32 take 3 x 1,250 s.
    assert "62 min" in said
