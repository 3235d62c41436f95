"""The progress line of a run, and its warning that the device is waiting for input."""

from __future__ import annotations

import collections
import time
from collections.abc import Mapping

from hparams import errors
from tpu_utils import progress

_WINDOW = 20  # Loops over which the speed and the wait are judged.
_ENOUGH_STEPS = 200  # Where loops are long, the wait is judged as soon as they span this many.


class Display:
    def __init__(self, step: int, last_step: int, batch_size: int, shown: bool) -> None:
        layout = "step {n}/{total} |{bar}|{postfix}"
        hidden = not shown or step >= last_step
        self._bar = progress.bar(
            "", last_step, "step", initial=step, bar_format=layout, disable=hidden
        )
        self._batch_size, self._last_step = batch_size, last_step
        self._marks: collections.deque[tuple[int, float]] = collections.deque(maxlen=_WINDOW)
        self._starved: collections.deque[tuple[int, float]] = collections.deque(maxlen=_WINDOW)
        self._step, self._has_warned = step, False

    def update(self, step: int, readings: Mapping[str, float]) -> None:
        self._marks.append((step, time.monotonic()))
        self._starved.append((step, readings["input/starved"]))
        words = [f"loss {readings['loss/xent']:.3f}"]
        (first, then), (_, now) = self._marks[0], self._marks[-1]
        if now > then:
            rate = (step - first) / (now - then)
            left = self._bar.format_interval((self._last_step - step) / rate)
            words += [f"{rate * self._batch_size:,.0f} images/s", f"{left} left"]
        if self._is_starved():
            words.append("waiting for input")
            self._warn()
        self._bar.set_postfix_str(", ".join(words), refresh=False)
        self._bar.update(step - self._step)
        self._step = step

    def _is_starved(self) -> bool:
        steps, flags = zip(*self._starved, strict=True)
        can_tell = len(steps) == _WINDOW or steps[-1] - steps[0] >= _ENOUGH_STEPS
        return can_tell and sum(flags) > 0.75 * len(flags)

    def _warn(self) -> None:
        if not self._has_warned:
            errors.warn(
                "Training is waiting for input. `tputrain benchmark` measures the pipeline, and "
                "`convert --max_side` makes large images cheaper to read.",
                code="input_bound",
            )
        self._has_warned = True

    def pause(self) -> None:
        """Keeps an evaluation's or a compilation's time out of the speed."""
        self._marks.clear()

    def close(self) -> None:
        self._bar.close()
