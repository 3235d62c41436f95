"""The searches for what fits, against compilers whose answers are known."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tputrain.checks.compiler.client import Compiled
from tputrain.checks.sizing import BATCHES, Sizer

pytestmark = pytest.mark.any_stack

LIMIT, FIXED = 16 << 30, 1 << 30


def sizer_for(most_images, recomputes=False):
    """A core that holds `most_images`. One that recomputes nears the limit early."""
    calls = []

    def compile(batch, passes):
        calls.append((batch, passes))
        assert batch % passes == 0
        needed = FIXED + int((LIMIT - FIXED) * (batch // passes) / most_images)
        if recomputes and needed < LIMIT:
            needed = min(2 * needed, LIMIT - 1)
        return Compiled(batch // passes <= most_images, needed, LIMIT)

    return Sizer(compile, FIXED, LIMIT), calls


@given(st.floats(0.3, 10_000), st.integers(1, 9000), st.integers(1, 3), st.booleans())
def test_the_search_finds_what_trying_every_batch_would(most, start, passes, recomputes):
    sizer, calls = sizer_for(most, recomputes)
    found = sizer.largest(start, passes, sizer.compile(start * passes, passes))
    assert found == max((batch for batch in BATCHES if batch <= most), default=None)
    assert len(calls) <= 12


def test_a_linear_need_is_met_with_one_more_compilation():
    sizer, calls = sizer_for(300)
    found = sizer.accumulation(2048, 1, sizer.compile(2048, 1))
    assert found == (8, FIXED + (LIMIT - FIXED) * 256 // 300) and len(calls) == 2


@given(st.integers(1, 500), st.integers(501, 4096))
def test_the_passes_divide_the_batch_and_fit(most, batch):
    sizer, _ = sizer_for(most)
    passes, hbm_bytes = sizer.accumulation(batch, 1, sizer.compile(batch, 1))
    assert batch % passes == 0 and batch // passes <= most and hbm_bytes <= LIMIT


def test_a_suggestion_that_was_not_compiled_says_so():
    too_much = Compiled(False, LIMIT + 1, LIMIT)
    sizer = Sizer(lambda batch, passes: too_much, FIXED, LIMIT)
    assert sizer.accumulation(64, 1, too_much) == (8, None)
    assert sizer.accumulation(4, 1, too_much) is None
