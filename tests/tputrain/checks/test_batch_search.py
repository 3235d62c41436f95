"""The searches for what fits, against compilers whose answers are known."""

from hypothesis import given
from hypothesis import strategies as st

from tputrain.checks.batch_search import BATCH_SIZES, BatchSearch
from tputrain.checks.compiler.client import Compiled

LIMIT = 16 * 2**30
FIXED = 2**30


def search_for(most_images, recomputes=False):
    """A core that holds `most_images`. One that recomputes nears the limit early."""
    calls = []

    def compile(batch, accum_steps):
        calls.append((batch, accum_steps))
        assert batch % accum_steps == 0
        needed = FIXED + int((LIMIT - FIXED) * (batch // accum_steps) / most_images)
        if recomputes and needed < LIMIT:
            needed = min(2 * needed, LIMIT - 1)
        return Compiled(batch // accum_steps <= most_images, needed, LIMIT)

    return BatchSearch(compile, FIXED, LIMIT), calls


@given(st.floats(0.3, 10_000), st.integers(1, 9000), st.integers(1, 3), st.booleans())
def test_the_search_finds_what_trying_every_batch_would(most, start, accum_steps, recomputes):
    search, calls = search_for(most, recomputes)
    found = search.largest_micro_batch(
        start, accum_steps, search.compile(start * accum_steps, accum_steps)
    )
    assert found == max((batch for batch in BATCH_SIZES if batch <= most), default=None)
    assert len(calls) <= 12


def test_a_linear_need_is_met_with_one_more_compilation():
    search, calls = search_for(300)
    found = search.suggest_accumulation(2048, 1, search.compile(2048, 1))
    assert found == (8, FIXED + (LIMIT - FIXED) * 256 // 300) and len(calls) == 2


@given(st.integers(1, 500), st.integers(501, 4096))
def test_the_accum_steps_divide_the_batch_and_fit(most, batch):
    search, _ = search_for(most)
    accum_steps, hbm_bytes = search.suggest_accumulation(batch, 1, search.compile(batch, 1))
    assert batch % accum_steps == 0 and batch // accum_steps <= most and hbm_bytes <= LIMIT


def test_a_suggestion_that_was_not_compiled_says_so():
    too_much = Compiled(False, LIMIT + 1, LIMIT)
    search = BatchSearch(lambda batch, accum_steps: too_much, FIXED, LIMIT)
    assert search.suggest_accumulation(64, 1, too_much) == (8, None)
    assert search.suggest_accumulation(4, 1, too_much) is None
